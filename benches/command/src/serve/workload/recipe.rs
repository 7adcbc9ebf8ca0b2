//! A workload with every choice made: contents, and their arrivals.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::Lazy;
use super::arrivals::Arrivals;
use super::chats::Chats;
use super::filler::Filler;
use super::lengths::Lengths;
use super::recording;
use super::request::{Prompt, Request};
use super::trace::Trace;

/// All that the requests depend on.
pub struct Recipe {
    pub seed: u64,
    /// A trace may end before.
    pub requests: u64,
    pub contents: Contents,
    pub arrivals: Arrivals,
    /// The most tokens of any reply.
    pub max_tokens: Option<u32>,
}

/// Where prompts and the lengths of their replies come from.
pub enum Contents {
    /// Fillers of drawn lengths, of which `share` is common to all.
    Drawn { lengths: Lengths, share: f64 },
    /// A trace's rows in order. They share what its blocks say, or without those `share`.
    Replayed { trace: Trace, share: f64 },
    /// A data set's conversations.
    Chats { chats: Chats, reply: Reply },
    /// A file's request bodies.
    Recorded { path: PathBuf },
    /// One text, again and again.
    Text { path: PathBuf, text: Arc<str>, reply: Reply },
}

/// How long a reply to real text is.
#[derive(Clone, Copy)]
pub struct Reply {
    pub tokens: u32,
    /// Otherwise the model may stop earlier.
    pub is_exact: bool,
}

impl Recipe {
    /// Whether the requests have an order and no times.
    pub fn is_sequential(&self) -> bool {
        matches!((&self.contents, &self.arrivals), (Contents::Recorded { .. }, Arrivals::Static))
    }

    pub fn requests(&self) -> Result<Lazy<Request>> {
        let max_tokens = self.max_tokens.unwrap_or(u32::MAX);
        let pairs = self.contents.draw(self.seed)?.zip(self.arrivals.draw(self.seed)?);
        Ok(Box::new(pairs.take(self.requests as usize).map(move |(request, arrival)| {
            let request = request?;
            let output_tokens = request.output_tokens.min(max_tokens);
            Ok(Request { arrival: arrival?, output_tokens, ..request })
        })))
    }
}

impl Contents {
    fn draw(&self, seed: u64) -> Result<Lazy<Request>> {
        Ok(match *self {
            Self::Drawn { ref lengths, share } => {
                Box::new((0..).zip(lengths.draw(seed)?).map(move |(index, length)| {
                    let filler = Filler::sharing(seed, index, length.prompt, share);
                    Ok(Request::single(index, Prompt::Filler(filler), length.output))
                }))
            }
            Self::Replayed { ref trace, share } => {
                Box::new((0..).zip(trace.rows()?).map(move |(index, row)| {
                    let row = row?;
                    let filler = match row.blocks {
                        Some(blocks) => Filler::of_blocks(seed, index, row.length.prompt, blocks),
                        None => Filler::sharing(seed, index, row.length.prompt, share),
                    };
                    Ok(Request::single(index, Prompt::Filler(filler), row.length.output))
                }))
            }
            Self::Chats { ref chats, reply } => Box::new(chats.turns(seed)?.map(move |turn| {
                let turn = turn?;
                let request = reply.to(turn.conversation, Prompt::Chat(turn.messages));
                Ok(Request { turn: turn.number, ..request })
            })),
            Self::Recorded { ref path } => recording::requests(path)?,
            Self::Text { ref text, reply, .. } => {
                let text = Arc::clone(text);
                Box::new((0..).map(move |index| Ok(reply.to(index, Prompt::Text(text.clone())))))
            }
        })
    }
}

impl Reply {
    fn to(self, conversation: u64, prompt: Prompt) -> Request {
        Request { ignore_eos: self.is_exact, ..Request::single(conversation, prompt, self.tokens) }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.contents {
            Contents::Drawn { lengths, .. } => write!(f, "{lengths}"),
            Contents::Replayed { trace, .. } => write!(f, "{trace}"),
            Contents::Chats { chats, .. } => write!(f, "{chats}"),
            Contents::Recorded { path } => write!(f, "the requests of {}", path.display()),
            Contents::Text { path, .. } => write!(f, "the text of {}", path.display()),
        }?;
        if let Contents::Drawn { share, .. } | Contents::Replayed { share, .. } = self.contents
            && share > 0.0
        {
            write!(f, ", a common prefix of {share} of each prompt")?;
        }
        if let Some(tokens) = self.max_tokens {
            write!(f, ", replies of at most {tokens} tokens")?;
        }
        match self.is_sequential() {
            true => write!(f, ", in order"),
            false => write!(f, ", {}", self.arrivals),
        }
    }
}
