//! A sequence that can be computed again from nothing: tokens at consecutive positions, all under
//! the same adapters. On a model with checkpoints, no other kind is followed.

use std::ops::Range;

use kvkeep_engine::{Key, Prefix, Token, seal, unseal};

use super::origins::{Origins, Setting};
use super::sequence::Sequence;
use crate::api::{Entry, Position, SeqId};

/// Begins a voucher. No state of llama.cpp's does.
const VOUCHER_MAGIC: &[u8] = b"kvkeep\0v";
const NO_ADAPTERS: Key = Key([0; 32]);

#[derive(Clone)]
pub struct Text {
    pub prefix: Prefix,
    pub adapters: Option<Key>,
}

impl Text {
    pub fn len(&self) -> usize {
        self.prefix.len()
    }

    pub fn end(&self) -> Position {
        Position::of_row(self.len())
    }

    pub fn setting(&self) -> Setting {
        Setting { adapters: self.adapters, causal: true }
    }

    /// Whether entries that are decoded under `setting` make more of this text.
    pub fn is_continued_by<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
        setting: Setting,
    ) -> bool {
        setting == self.setting() && follow(self.len(), entries)
    }

    pub fn extend(&mut self, tokens: &[Token]) {
        let first = Entry::silent(SeqId(0), Position::FIRST, &tokens[..tokens.len().min(1)]);
        let marks = Origins::default().marks(&first, self.setting());
        self.prefix.extend_marked(tokens, &marks.unwrap_or_default());
    }

    /// Entries that compute some of its rows.
    pub fn entries(&self, seq: SeqId, rows: Range<usize>) -> Vec<Entry> {
        Entry::silent(seq, Position::of_row(rows.start), &self.prefix.tokens()[rows])
    }

    /// What the host gets in the place of a state that has not been computed.
    pub fn to_voucher(&self) -> Vec<u8> {
        let adapters = self.adapters.unwrap_or(NO_ADAPTERS);
        seal(&[VOUCHER_MAGIC, &adapters.0, bytemuck::cast_slice(self.prefix.tokens())].concat())
    }

    pub fn from_voucher(state: &[u8], root: Key) -> Option<Self> {
        let record = unseal(state.starts_with(VOUCHER_MAGIC).then_some(state)?)?;
        let (adapters, tokens) = record.strip_prefix(VOUCHER_MAGIC)?.split_first_chunk()?;
        let adapters = Some(Key(*adapters)).filter(|key| *key != NO_ADAPTERS);
        let mut text = Self { prefix: Prefix::new(root), adapters };
        text.extend(&Vec::from_iter(
            tokens.as_chunks().0.iter().copied().map(Token::from_ne_bytes),
        ));
        Some(text)
    }
}

impl Sequence {
    /// Its prefix, which has to be a text. If that is empty, it takes `adapters`.
    pub fn text(&self, adapters: Option<Key>) -> Text {
        Text { prefix: self.prefix.clone(), adapters: self.adapters_or(adapters) }
    }

    /// Whether its prefix is still a text with these entries, if they are decoded under `setting`.
    pub fn is_text_with<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
        setting: Setting,
    ) -> bool {
        setting.causal
            && setting.adapters == self.adapters_or(setting.adapters)
            && follow(self.len(), entries)
    }

    fn adapters_or(&self, adapters: Option<Key>) -> Option<Key> {
        if self.len() == 0 { adapters } else { self.origins.adapters_at(0) }
    }
}

/// Whether entries are tokens at the positions from `start` on.
fn follow<'a>(start: usize, entries: impl Iterator<Item = &'a Entry>) -> bool {
    (start..)
        .zip(entries)
        .all(|(row, entry)| entry.token >= 0 && entry.position == Position::of_row(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: Key = Key([1; 32]);

    fn text(adapters: Option<Key>) -> Text {
        let mut text = Text { prefix: Prefix::new(ROOT), adapters };
        (0..3).for_each(|_| text.extend(&[5; 100]));
        text
    }

    #[test]
    fn a_voucher_gives_back_the_text_with_its_adapters() {
        let keys = [None, Some(Key([2; 32]))].map(|adapters| {
            let back = Text::from_voucher(&text(adapters).to_voucher(), ROOT).unwrap();
            assert_eq!(
                (back.adapters, back.prefix.key(300)),
                (adapters, text(adapters).prefix.key(300))
            );
            back.prefix.key(300)
        });
        assert_ne!(keys[0], keys[1]);
    }

    #[test]
    fn a_damaged_voucher_is_none() {
        let mut voucher = text(None).to_voucher();
        voucher[100] ^= 1;
        assert!(Text::from_voucher(&voucher, ROOT).is_none());
    }
}
