//! Takes recorded requests in their order, and finds the conversations among them.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::Lazy;
use super::request::{Prompt, Request};
use crate::input::bodies::{self, Body};

/// A conversation's number, and that of a turn in it.
type Place = (u64, u32);

/// The conversations so far.
#[derive(Default)]
struct Conversations {
    count: u64,
    /// The latest turn of each, by a hash of its messages.
    latest: HashMap<u64, Vec<Place>>,
}

/// The requests of a file.
pub fn requests(path: &Path) -> Result<Lazy<Request>> {
    let mut conversations = Conversations::default();
    Ok(Box::new(bodies::bodies(path)?.map(move |body| {
        let body = body?;
        let (conversation, turn) = conversations.place(&body);
        let output_tokens = body.max_tokens.unwrap_or(u32::MAX);
        let request =
            Request::single(conversation, Prompt::Recorded(Arc::new(body)), output_tokens);
        Ok(Request { turn, ignore_eos: false, ..request })
    })))
}

/// Whether one of a file's first objects is a request with tools. An agent may ask for a title first.
pub fn has_tools(path: &Path) -> bool {
    let bodies = bodies::bodies(path).into_iter().flatten().take(64);
    bodies.flatten().any(|body| body.has_tools)
}

impl Conversations {
    /// A request is the next turn of one whose messages it repeats and adds to.
    fn place(&mut self, body: &Body) -> Place {
        let mut hasher = DefaultHasher::new();
        let mut starts = Vec::new();
        for message in &body.messages {
            starts.push(hasher.finish());
            message.hash(&mut hasher);
        }
        let previous = starts.iter().rev().find_map(|start| self.latest.get_mut(start)?.pop());
        let place = previous.map_or((self.count, 0), |(number, turn)| (number, turn + 1));
        self.count += u64::from(previous.is_none());
        self.latest.entry(hasher.finish()).or_default().push(place);
        place
    }
}
