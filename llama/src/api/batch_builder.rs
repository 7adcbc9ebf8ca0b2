//! Newer versions of llama.cpp build an opaque `llama_batch_ext` call by call. This is its shadow.

use kvkeep_engine::Token;

use super::{Batch, Entry, SeqId};

/// What the calls on one `llama_batch_ext` have put into it. The methods take llama.cpp's index.
#[derive(Clone, Debug, Default)]
pub struct BatchBuilder {
    batch: Batch,
    /// Tokens' further sequences.
    also_in: Vec<(usize, SeqId)>,
}

impl BatchBuilder {
    /// Records an attempt to add a token, or with `None` an embedding.
    pub fn add(&mut self, index: i32, seq: SeqId, token: Option<Token>) {
        /// llama.cpp keeps an entry without content when it returns this.
        const INVALID_CONTENT: i32 = -2;
        if index >= 0 || index == INVALID_CONTENT {
            let in_step = usize::try_from(index) == Ok(self.batch.entries.len());
            self.batch.has_embeddings |= token.is_none() || !in_step;
            let token = token.unwrap_or(-1);
            self.batch.entries.push(Entry { token, position: 0, seq, output: false });
        }
    }

    /// Records that a token belongs to another sequence too.
    pub fn add_sequence(&mut self, index: i32, seq: SeqId) {
        if self.entry(index).is_some_and(|entry| entry.seq != seq) {
            self.also_in.push((index as usize, seq));
        }
    }

    /// Records that a token was given an embedding.
    pub fn set_embedding(&mut self) {
        self.batch.has_embeddings = true;
    }

    /// Records a token's position.
    pub fn set_position(&mut self, index: i32, position: i32) {
        if let Some(entry) = self.entry(index) {
            entry.position = position;
        }
    }

    /// Records whether a token wants output.
    pub fn set_output(&mut self, index: i32, output: bool) {
        if let Some(entry) = self.entry(index) {
            entry.output = output;
        }
    }

    /// The batch as it stands.
    pub fn batch(&self) -> Batch {
        let mut batch = Batch { shares_tokens: !self.also_in.is_empty(), ..self.batch.clone() };
        let further = |&(index, seq): &(usize, SeqId)| Entry { seq, ..self.batch.entries[index] };
        batch.entries.extend(self.also_in.iter().map(further));
        batch
    }

    fn entry(&mut self, index: i32) -> Option<&mut Entry> {
        self.batch.entries.get_mut(usize::try_from(index).ok()?)
    }
}
