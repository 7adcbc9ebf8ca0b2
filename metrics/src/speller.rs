//! Spells the tokens around a prompt's first difference, for as long as its model is loaded.

use std::sync::Arc;
use std::time::Duration;

use kvkeep_engine::folder::Excerpt;
use kvkeep_engine::{Prefix, Store, Token};
use parking_lot::Mutex;

use crate::inbox;
use crate::journal::Difference;

/// The most text on either side of a difference, and the most tokens for that.
const MAX_BYTES: usize = 128;
pub(crate) const MAX_TOKENS: usize = 128;
/// An excerpt names its blocks, so with small ones it has fewer tokens.
const MAX_BLOCKS: usize = 6;
/// How long a model waits for its last misses to be spelled, should the disk hang.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

type Spell = Box<dyn Fn(Token) -> Option<Vec<u8>> + Send>;

/// A model's vocabulary, as the thread that explains misses may use it.
#[derive(Clone)]
pub struct Speller(Arc<Mutex<Option<Spell>>>);

impl Speller {
    /// `spell` gives a token's text, if it has any. It is not called after [`Self::close`].
    pub fn new(spell: impl Fn(Token) -> Option<Vec<u8>> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(spell)))))
    }

    /// To be called before the model is freed.
    pub fn close(&self) {
        if Arc::strong_count(&self.0) > 1 {
            inbox::catch_up(CLOSE_TIMEOUT);
        }
        *self.0.lock() = None;
    }

    /// The text of two prompts around the row at which they first differ.
    pub(crate) fn difference(
        &self,
        store: &Store,
        [old, new]: [&Prefix; 2],
        row: usize,
    ) -> Option<Difference<Excerpt>> {
        let reach = MAX_TOKENS.min(MAX_BLOCKS * store.block_size());
        let pieces = self.pieces(new.tokens()[..row].iter().rev().take(reach))?;
        let start = row - pieces.len();
        let before = Vec::from_iter(pieces.into_iter().rev().flatten());
        let before = &before[before.len().saturating_sub(MAX_BYTES)..];
        let excerpt = |prefix: &Prefix| {
            let pieces = self.pieces(prefix.tokens()[row..].iter().take(reach))?;
            let rows = start..row + pieces.len();
            let after = pieces.into_iter().flatten().take(MAX_BYTES);
            store.excerpt(prefix, rows, &Vec::from_iter(before.iter().copied().chain(after)))
        };
        Some(Difference { offset: before.len(), old: excerpt(old), new: excerpt(new) })
    }

    /// The texts of as many tokens as make enough text.
    fn pieces<'a>(&self, tokens: impl Iterator<Item = &'a Token>) -> Option<Vec<Vec<u8>>> {
        let spell = self.0.lock();
        let spell = spell.as_ref()?;
        let piece = |token: Token| match token {
            ..0 => "<media>".into(),
            _ => spell(token).unwrap_or_else(|| format!("<{token}>").into()),
        };
        let pieces = tokens.scan(0, |bytes, token| {
            (*bytes < MAX_BYTES).then(|| piece(*token)).inspect(|piece| *bytes += piece.len())
        });
        Some(pieces.collect())
    }
}
