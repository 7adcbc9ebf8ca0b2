//! What a workload is made of.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::filler::Filler;
use crate::input::bodies::Body;
use crate::input::sharegpt::Message;

/// More than any chat template puts around a message, and before the first.
const TEMPLATE_TOKENS: (usize, usize) = (32, 256);
/// Agents allow replies far longer than they get, so a recorded one has room for no more than this.
const RECORDED_REPLY_TOKENS: u32 = 4096;

/// One request. It depends on no reply, so every server can be sent the same ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// When it is due, from the first request on.
    pub arrival: Duration,
    /// What it asks.
    pub prompt: Prompt,
    /// The most tokens that its reply may have.
    pub output_tokens: u32,
    /// Whether the reply must have all of those, even if the model would stop.
    pub ignore_eos: bool,
    /// A number that the turns of one chat have in common. Any other request has its own.
    pub conversation: u64,
    /// How many requests of that conversation came before.
    pub turn: u32,
}

/// A request's content.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// Meaningless tokens, as many as were asked for.
    Filler(Filler),
    /// Text to complete.
    Text(Arc<str>),
    /// A chat that ends with a user's turn.
    Chat(Vec<Message>),
    /// A whole request, as a client has sent it.
    Recorded(Arc<Body>),
}

impl Request {
    /// A request that is a conversation of its own, and due at once.
    pub(super) fn single(index: u64, prompt: Prompt, output_tokens: u32) -> Self {
        let arrival = Duration::ZERO;
        let conversation = index;
        Self { arrival, prompt, output_tokens, ignore_eos: true, conversation, turn: 0 }
    }

    /// The context that it needs. For text that is an upper bound: a token for each byte.
    /// Recorded requests are too long for that, so `count` is asked for the tokens of their JSON.
    pub(super) fn context(&self, count: impl Fn(&str) -> Result<usize>) -> Result<u32> {
        let mut reply = self.output_tokens;
        let (around_each, before_all) = TEMPLATE_TOKENS;
        let prompt = match &self.prompt {
            Prompt::Filler(filler) => filler.len() as usize,
            Prompt::Text(text) => text.len() + around_each,
            Prompt::Chat(messages) => {
                before_all + messages.iter().map(|it| it.content.len() + around_each).sum::<usize>()
            }
            Prompt::Recorded(body) => {
                reply = reply.min(RECORDED_REPLY_TOKENS);
                // A template writes the tools with more spaces, and explains how to call them.
                4 * before_all + count(&body.json)? * 5 / 4 + body.messages.len() * around_each
            }
        };
        Ok(u32::try_from(prompt).unwrap_or(u32::MAX).saturating_add(reply))
    }

    /// The request as `--dry-run` shows it.
    pub(super) fn to_json(&self) -> Value {
        let mut json = json!({
            "arrival_ms": self.arrival.as_micros() as f64 / 1e3,
            "conversation": self.conversation,
            "turn": self.turn,
            "max_tokens": self.output_tokens,
            "ignore_eos": self.ignore_eos,
        });
        match &self.prompt {
            Prompt::Filler(filler) => {
                json["prompt_tokens"] = filler.len().into();
                json["prompt"] = filler.text().into();
            }
            Prompt::Text(text) => json["prompt"] = (**text).into(),
            Prompt::Chat(messages) => json["messages"] = json!(messages),
            Prompt::Recorded(body) => {
                let text = body.with(&body.limited_to(self.output_tokens));
                json["max_tokens"] = Some(self.output_tokens).filter(|it| *it < u32::MAX).into();
                json["path"] = format!("/v1{}", body.api.path()).into();
                json["body"] = text.parse().unwrap_or_default();
            }
        }
        json
    }
}
