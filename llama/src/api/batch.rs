//! A batch as plain data, with llama.cpp's defaults filled in.

use std::collections::BTreeMap;
use std::slice;

use kvkeep_engine::Token;

use super::{Context, SeqId};
use crate::sys::bindings::llama_batch;

/// One token of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub token: Token,
    pub position: i32,
    pub seq: SeqId,
    /// Whether the host wants its logits.
    pub output: bool,
}

/// What the host asks a context to decode.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// In the host's order. A token of several sequences has an entry for each.
    pub(crate) entries: Vec<Entry>,
    /// Whether it has embeddings in the place of tokens, as an image does.
    pub(crate) has_embeddings: bool,
    /// Whether a token belongs to several sequences.
    pub(crate) shares_tokens: bool,
}

impl Batch {
    /// Copies a `llama_batch`. One that llama.cpp is going to refuse may come back empty.
    ///
    /// # Safety
    ///
    /// Each of its arrays is null or has `n_tokens` elements, as `llama_decode` demands.
    pub unsafe fn from_raw(raw: &llama_batch, context: Context) -> Self {
        let len = usize::try_from(raw.n_tokens).unwrap_or(0);
        // SAFETY: the caller vouches for the lengths.
        let (tokens, positions, seq_counts, seq_lists, outputs) = unsafe {
            let (counts, lists) = (array(raw.n_seq_id, len), array(raw.seq_id, len));
            (array(raw.token, len), array(raw.pos, len), counts, lists, array(raw.logits, len))
        };
        let has_embeddings = !raw.embd.is_null() || tokens.is_none();
        let mut batch =
            Self { entries: Vec::with_capacity(len), has_embeddings, ..Self::default() };
        let mut next_positions = BTreeMap::new();
        for index in 0..len {
            let count = seq_counts.map_or(1, |counts| usize::try_from(counts[index]).unwrap_or(0));
            // SAFETY: a token's list has as many elements as its count says.
            let seqs =
                seq_lists.map_or(Some(&[0][..]), |lists| unsafe { array(lists[index], count) });
            let Some(seqs @ [first, ..]) = seqs else { return Self::default() };
            let position = match positions {
                Some(positions) => positions[index],
                None if !context.sequences().any(|seq| seq.0 == *first) => return Self::default(),
                None => *next_positions
                    .entry(*first)
                    .and_modify(|position| *position += 1)
                    .or_insert_with(|| context.next_position(SeqId(*first))),
            };
            let token = tokens.map_or(-1, |tokens| tokens[index]);
            let output = outputs.map_or(index + 1 == len, |outputs| outputs[index] != 0);
            batch.shares_tokens |= seqs.len() > 1;
            batch.entries.extend(seqs.iter().map(|&id| Entry {
                token,
                position,
                seq: SeqId(id),
                output,
            }));
        }
        batch
    }
}

impl Entry {
    /// Entries for consecutive tokens that want no output.
    pub fn silent(seq: SeqId, start: usize, tokens: &[Token]) -> Vec<Self> {
        let entry = |(position, &token)| Self { token, position, seq, output: false };
        (start as i32..).zip(tokens).map(entry).collect()
    }
}

/// # Safety
///
/// `start` is null, or has `len` elements that live for `'a`.
unsafe fn array<'a, T>(start: *const T, len: usize) -> Option<&'a [T]> {
    // SAFETY: the caller vouches for a pointer that is not null.
    (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, len) })
}
