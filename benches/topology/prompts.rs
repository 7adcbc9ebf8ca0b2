//! Builds the agents' prompts from fixed text and placeholders, in the model's chat template.

use std::ops::Range;

use kvkeep_api::Segment;
use llama_cpp_2::model::{LlamaChatMessage, LlamaModel};
use llama_cpp_2::token::LlamaToken;

use crate::graph::Turn;

pub type Tokens = Vec<LlamaToken>;

/// Stands for a message while a chat template is applied.
const GAP: &str = "@message@";

/// What surrounds the two messages if the model has no template, or one without a system role.
const PLAIN: [&str; 3] = ["System: ", "\n\nUser: ", "\n\nAssistant:"];

/// Tokens in segments.
#[derive(Default)]
pub struct Text {
    pub tokens: Tokens,
    /// Each segment's tokens, and the name of its placeholder.
    parts: Vec<(Range<usize>, Option<String>)>,
}

impl Text {
    fn fixed(&mut self, tokens: &[LlamaToken]) {
        let start = self.parts.pop_if(|(_, name)| name.is_none()).map(|(rows, _)| rows.start);
        let start = start.unwrap_or(self.tokens.len());
        self.tokens.extend(tokens);
        self.parts.push((start..self.tokens.len(), None));
    }

    fn placeholder(&mut self, name: String, tokens: &[LlamaToken]) {
        let start = self.tokens.len();
        self.tokens.extend(tokens);
        self.parts.push((start..self.tokens.len(), Some(name)));
    }

    pub fn segments(&self) -> Vec<Segment> {
        let segments = self.parts.iter().map(|(rows, name)| match name {
            Some(name) => Segment::placeholder(name, rows.clone()),
            None => Segment::fixed(rows.clone()),
        });
        segments.collect()
    }

    pub fn last_segment(&self) -> Range<usize> {
        self.parts.last().map_or(0..0, |(rows, _)| rows.clone())
    }
}

/// The fixed text of all agents.
pub struct Templates<'a> {
    model: &'a LlamaModel,
    turns: &'a [Turn],
    /// What comes before the system prompt, before the question, and before the reply.
    frame: [Tokens; 3],
    systems: Vec<Tokens>,
}

pub fn tokenize(model: &LlamaModel, text: &str) -> Tokens {
    model.vocab().tokenize(text.as_bytes(), false, false)
}

impl<'a> Templates<'a> {
    /// Takes each agent's system prompt, and the text before a question.
    pub fn new(
        model: &'a LlamaModel,
        turns: &'a [Turn],
        systems: Vec<Tokens>,
        prefix: &str,
    ) -> Self {
        let [open, middle, close] = chat_frame(model).unwrap_or(PLAIN.map(String::from));
        let markup =
            |text: String, is_first| model.vocab().tokenize(text.as_bytes(), is_first, true);
        let middle = [markup(middle, false), tokenize(model, prefix)].concat();
        Self { model, turns, frame: [markup(open, true), middle, markup(close, false)], systems }
    }

    /// A turn's prompt, given the replies of the turns before it.
    pub fn prompt(&self, turn: &Turn, question: &[LlamaToken], replies: &[Tokens]) -> Text {
        let mut text = self.opening(&self.systems[turn.agent], question);
        for &read in &turn.reads {
            let agent = self.turns[read].agent + 1;
            text.fixed(&tokenize(self.model, &format!("\n\nAgent {agent} has replied:\n\n")));
            text.placeholder(format!("reply of agent {agent}"), &replies[read]);
        }
        text.fixed(&self.frame[2]);
        text
    }

    /// A question behind a short header.
    pub fn alone(&self, question: &[LlamaToken]) -> Text {
        self.opening(&[], question)
    }

    /// The most tokens that a prompt and its reply have together.
    pub fn longest(&self, question: usize, reply: usize) -> usize {
        let replies = vec![Tokens::new(); self.turns.len()];
        let length = |turn: &Turn| {
            let fixed = self.prompt(turn, &[], &replies).tokens.len();
            fixed + question + (turn.reads.len() + 1) * reply
        };
        self.turns.iter().map(length).max().unwrap_or(0)
    }

    fn opening(&self, system: &[LlamaToken], question: &[LlamaToken]) -> Text {
        let mut text = Text::default();
        text.fixed(&[&self.frame[0], system, &self.frame[1]].concat());
        text.placeholder("question".into(), question);
        text
    }
}

fn chat_frame(model: &LlamaModel) -> Option<[String; 3]> {
    let message = |role: &str| LlamaChatMessage::new(role.into(), GAP.into()).ok();
    let chat = [message("system")?, message("user")?];
    let text = model.apply_chat_template(&model.chat_template(None).ok()?, &chat, true).ok()?;
    let frame: [String; 3] = Vec::from_iter(text.split(GAP).map(String::from)).try_into().ok()?;
    frame.iter().all(|part| !part.is_empty()).then_some(frame)
}
