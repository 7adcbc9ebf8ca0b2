//! A sequence that can be computed again from nothing: tokens and pictures, all under the same
//! adapters. On a model with checkpoints, no other kind is followed.

use std::ops::Range;

use kvkeep_engine::{Key, Prefix};

use super::origins::{Origins, Setting};
use super::pictures::Picture;
use super::sequence::Sequence;
use crate::api::{EMBEDDED, Entry, Position, SeqId};

#[derive(Clone)]
pub struct Text {
    pub prefix: Prefix,
    pub adapters: Option<Key>,
    pub(super) origins: Origins,
}

/// Entries that can be decoded together: a picture, or the tokens between two.
pub struct Piece {
    /// At least one.
    pub entries: Vec<Entry>,
    pub causal: bool,
}

impl Text {
    pub(super) fn new(root: Key, adapters: Option<Key>) -> Self {
        Self { prefix: Prefix::new(root), adapters, origins: Origins::default() }
    }

    pub fn len(&self) -> usize {
        self.prefix.len()
    }

    pub fn end(&self) -> Position {
        self.origins.end()
    }

    pub fn rows_before(&self, position: Position) -> usize {
        self.origins.rows_before(position)
    }

    /// What its tokens are decoded under.
    pub fn setting(&self) -> Setting {
        Setting { adapters: self.adapters, causal: true }
    }

    /// Whether the last of its first `len` rows has its position in common with the one before.
    pub fn shares_position_at(&self, len: usize) -> bool {
        matches!(self.origins.positions()[..len], [.., before, last] if before == last)
    }

    /// Whether removing all from a position on would leave a part of a picture.
    pub fn is_picture_split_at(&self, position: Position) -> bool {
        self.origins.picture_split_at(position).is_some()
    }

    /// The first place for a checkpoint from `row` on. That is behind a token, since more of its
    /// image may follow an embedding.
    pub(super) fn stop_from(&self, row: usize) -> Option<usize> {
        (row.max(1)..=self.len()).find(|len| self.prefix.tokens()[len - 1] != EMBEDDED)
    }

    /// Whether entries that are decoded under `setting` make more of this text.
    pub fn is_continued_by(&self, entries: &[&Entry], setting: Setting, has_window: bool) -> bool {
        setting.adapters == self.adapters
            && continues(&self.prefix, &self.origins, entries, setting, has_window)
    }

    /// Appends entries that continue it.
    pub fn extend(&mut self, entries: &[Entry], causal: bool) {
        if let Some(marks) = self.origins.marks(entries, Setting { causal, ..self.setting() }) {
            self.origins.pictures.extend(Picture::of(self.len(), entries, causal));
            self.origins.extend(entries, &marks, self.adapters);
            self.prefix.extend_marked(&Vec::from_iter(entries.iter().map(|e| e.token)), &marks);
        }
    }

    /// Keeps at most `len` rows. That must not split a picture.
    pub fn truncate(&mut self, len: usize) {
        self.prefix.truncate(len);
        self.origins.truncate(len);
    }

    /// What computes some of its rows.
    pub fn pieces(&self, seq: SeqId, rows: Range<usize>) -> Vec<Piece> {
        let tokens = |rows: Range<usize>| {
            let entry =
                |row| Entry::new(seq, self.origins.position_of(row), self.prefix.tokens()[row]);
            Piece { entries: rows.map(entry).collect(), causal: true }
        };
        let (mut pieces, mut row) = (Vec::new(), rows.start);
        for picture in self.origins.pictures.within(rows.clone()) {
            let entries = picture.entries.iter().map(|entry| Entry { seq, ..entry.clone() });
            pieces.push(tokens(row..picture.start));
            pieces.push(Piece { entries: entries.collect(), causal: picture.causal });
            row = picture.end();
        }
        pieces.push(tokens(row..rows.end));
        pieces.retain(|piece| !piece.entries.is_empty());
        pieces
    }

    /// The entries of all those pieces.
    pub fn entries(&self, seq: SeqId, rows: Range<usize>) -> Vec<Entry> {
        self.pieces(seq, rows).into_iter().flat_map(|piece| piece.entries).collect()
    }
}

impl Sequence {
    /// Its prefix, which has to be a text. If that is empty, it takes `adapters`.
    pub fn text(&self, adapters: Option<Key>) -> Text {
        let (prefix, origins) = (self.prefix.clone(), self.origins.clone());
        Text { prefix, adapters: self.adapters_or(adapters), origins }
    }

    /// Whether its prefix is still a text with these entries, if they are decoded under `setting`.
    pub fn is_text_with(&self, entries: &[&Entry], setting: Setting, has_window: bool) -> bool {
        setting.adapters == self.adapters_or(setting.adapters)
            && continues(&self.prefix, &self.origins, entries, setting, has_window)
    }

    fn adapters_or(&self, adapters: Option<Key>) -> Option<Key> {
        if self.len() == 0 { adapters } else { self.origins.adapters_at(0) }
    }
}

/// Whether entries are the next tokens of a text, or its next picture.
fn continues(
    prefix: &Prefix,
    origins: &Origins,
    entries: &[&Entry],
    setting: Setting,
    has_window: bool,
) -> bool {
    let Some(first) = entries.first() else { return false };
    // M-RoPE's positions stand still in an image and jump behind it. A window is reckoned in rows.
    let begins_well =
        first.position == origins.end() || !has_window && prefix.tokens().last() == Some(&EMBEDDED);
    let is_consecutive = entries.windows(2).all(|pair| pair[0].position.next() == pair[1].position);
    let is_tokens = || {
        setting.causal
            && is_consecutive
            && first.position >= origins.end()
            && entries.iter().all(|entry| entry.token >= 0)
    };
    // A picture is only ever decoded whole, which leaves no place to stop before an output.
    let is_picture = || {
        (is_consecutive || !has_window)
            && entries.iter().all(|entry| entry.is_embedding() && !entry.output)
            && origins.can_follow(entries, setting)
            && origins.pictures.has_room_for(entries)
    };
    begins_well && if first.is_embedding() { is_picture() } else { is_tokens() }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::api::Embedding;

    pub const ROOT: Key = Key([1; 32]);

    /// Rows of `width` values at one position.
    fn image(position: i32, rows: i32, width: usize) -> Vec<Entry> {
        let values = std::sync::Arc::<[f32]>::from(vec![0.5; width]);
        let entry = |row| Entry {
            embedding: Some(Embedding { values: values.clone(), coordinates: [0, row, 0] }.into()),
            ..Entry::new(SeqId(0), Position(position), EMBEDDED)
        };
        (0..rows).map(entry).collect()
    }

    /// 100 tokens, an image of 80 rows, and 100 tokens.
    pub fn illustrated(adapters: Option<Key>, causal: bool) -> Text {
        let mut text = Text::new(ROOT, adapters);
        text.extend(&Entry::silent(SeqId(0), Position::FIRST, &[5; 100]), true);
        text.extend(&image(100, 80, 3), causal);
        text.extend(&Entry::silent(SeqId(0), Position(110), &[6; 100]), true);
        text
    }

    #[test]
    fn a_checkpoint_lies_neither_in_a_picture_nor_at_its_end() {
        let stops = [100, 101, 180, 280, 281].map(|row| illustrated(None, true).stop_from(row));
        assert_eq!(stops, [Some(100), Some(181), Some(181), Some(280), None]);
    }

    #[test]
    fn a_text_takes_no_picture_beyond_its_memory_and_none_at_one_position_into_a_window() {
        let text = illustrated(None, true);
        let takes = |width, has_window| {
            let image = image(210, 1024, width);
            text.is_continued_by(&Vec::from_iter(&image), text.setting(), has_window)
        };
        assert_eq!([takes(3, false), takes(3, true), takes(1 << 16, false)], [true, false, false]);
    }
}
