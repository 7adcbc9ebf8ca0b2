//! Counts what a cache without bounds would still have to compute.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::filler::{Filler, Vocabulary};
use super::request::Prompt;

/// All prompts so far. They are sorted, so the one that shares most with another is next to it.
pub struct Ideal {
    choices: usize,
    fillers: BTreeSet<Drawn>,
    texts: BTreeSet<Vec<u8>>,
}

/// A filler that is ordered by its tokens.
struct Drawn {
    filler: Filler,
    choices: usize,
}

impl Ideal {
    /// An empty cache, for fillers that are sent as these tokens, or else as text.
    pub fn new(vocabulary: Option<&Vocabulary>) -> Self {
        let choices = Vocabulary::choices(vocabulary);
        Self { choices, fillers: BTreeSet::new(), texts: BTreeSet::new() }
    }

    /// Takes a prompt of `tokens` tokens, and tells how many of them no earlier prompt supplies.
    ///
    /// The last is always computed, for its logits. Text is counted in proportion to its bytes.
    pub fn add(&mut self, prompt: &Prompt, tokens: u64) -> u64 {
        let (common, length) = match prompt {
            Prompt::Filler(filler) => {
                let drawn = Drawn { filler: filler.clone(), choices: self.choices };
                (insert(&mut self.fillers, drawn, |a, b| a.compare(b).0), filler.len() as usize)
            }
            Prompt::Text(text) => self.add_text(text.as_bytes().into()),
            Prompt::Chat(messages) => {
                let parts = messages.iter().flat_map(|it| [it.role.name(), "\n", &it.content]);
                self.add_text(parts.collect::<String>().into())
            }
            Prompt::Recorded(body) => {
                self.add_text([&*body.preamble, &body.messages.concat()].concat().into())
            }
        };
        let cached = u128::from(tokens) * common as u128 / length.max(1) as u128;
        (tokens - cached as u64).max(1)
    }

    fn add_text(&mut self, text: Vec<u8>) -> (usize, usize) {
        let length = text.len();
        let common = |a: &Vec<u8>, b: &Vec<u8>| a.iter().zip(b).take_while(|(a, b)| a == b).count();
        (insert(&mut self.texts, text, common), length)
    }
}

/// Returns the most that `new` has in common with any of `set`.
fn insert<T: Ord>(set: &mut BTreeSet<T>, new: T, common: impl Fn(&T, &T) -> usize) -> usize {
    let neighbours = set.range(..&new).next_back().into_iter().chain(set.range(&new..).next());
    let most = neighbours.map(|neighbour| common(neighbour, &new)).max();
    set.insert(new);
    most.unwrap_or(0)
}

impl Drawn {
    /// The length of the common prefix, and the order of what follows.
    fn compare(&self, other: &Self) -> (usize, Ordering) {
        let (first, mut common) = self.filler.common_segments(&other.filler);
        let [mut ours, mut theirs] = [self, other].map(|it| it.filler.draws(first, it.choices));
        loop {
            match (ours.next(), theirs.next()) {
                (Some(a), Some(b)) if a == b => common += 1,
                (a, b) => return (common, a.cmp(&b)),
            }
        }
    }
}

impl Ord for Drawn {
    fn cmp(&self, other: &Self) -> Ordering {
        self.compare(other).1
    }
}

impl PartialOrd for Drawn {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Drawn {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Drawn {}
