//! What we know of one sequence, and when its rows are due to be saved.

use std::time::{Duration, Instant};

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Cursor, Key, Prefix, Token};

/// Shorter sequences are left alone: llama.cpp's programs decode two tokens to test a context.
pub const MIN_TOKENS: usize = 3;
/// There is no call for the end of a request. A sequence that rests this long has reached it.
pub const IDLE: Duration = Duration::from_millis(100);
/// Removing no more than this from behind a prompt is taken for rejecting a draft.
const MAX_DRAFT_TOKENS: usize = 64;
/// A draft model rests during each step of its target, with guesses that are not worth keeping.
const DRAFT_IDLE: Duration = Duration::from_secs(10);
/// The most doubted rows that are computed again.
pub const MAX_DOUBTED: usize = 64;

/// One sequence of a context.
#[derive(Clone)]
pub struct Sequence {
    /// The rows at these positions are exactly those of these tokens. The sequence may go on with
    /// rows that are not, and then grows no further here until the host removes those.
    pub prefix: Prefix,
    /// The cell of each of those positions.
    pub cells: Vec<Cell>,
    /// While the prefix is empty: the tokens that the host takes its first rows for, although we
    /// cannot vouch for those. A server keeps at least a slot's first token from prompt to prompt,
    /// so without these the slot would never be cached again.
    pub doubted: Vec<Token>,
    /// Rows up to here are computed. A GPU may still be at work on the others.
    pub computed: usize,
    /// Rows up to here have been offered to the tiers.
    pub saved: usize,
    /// Whether llama.cpp is going to rewrite its rows when the next decode begins.
    pub moving: bool,
    /// Whether another sequence may have some of its cells.
    pub shares_cells: bool,
    /// Whether it is in the batch that is being decoded.
    pub busy: bool,
    pub cursor: Cursor,
    /// Where the latest prompt ends, so far.
    prompt_end: usize,
    /// Whether that prompt has had its output.
    generating: bool,
    /// Where the latest batch ends that had tokens both with and without output. That is how a
    /// request's prompt ends, and unlike any step of speculative decoding.
    answered: usize,
    /// Where the latest batch began.
    batch_start: usize,
    /// How often guesses were cut off together with the whole batch before them, since the last
    /// prompt. A draft model does so in every round, and its target never.
    draft_rounds: usize,
    grown: Instant,
}

impl Sequence {
    pub fn new(root: Key) -> Self {
        Self::loaded(Prefix::new(root), Vec::new())
    }

    /// A sequence that the host loaded from a state, whose rows were saved when it was live.
    pub fn loaded(prefix: Prefix, cells: Vec<Cell>) -> Self {
        Self {
            computed: prefix.len(),
            saved: prefix.len(),
            prompt_end: prefix.len(),
            prefix,
            cells,
            moving: false,
            shares_cells: false,
            busy: false,
            cursor: Cursor::default(),
            generating: false,
            answered: 0,
            batch_start: 0,
            draft_rounds: 0,
            doubted: Vec::new(),
            grown: Instant::now(),
        }
    }

    pub fn len(&self) -> usize {
        self.prefix.len()
    }

    /// Appends decoded tokens, of which `outputs` wanted output. True if they are part of a prompt.
    pub fn append(&mut self, tokens: &[Token], cells: &[Cell], outputs: usize) -> bool {
        self.batch_start = self.len();
        self.prefix.extend(tokens);
        self.cells.extend_from_slice(cells);
        self.grown = Instant::now();
        if is_prompt_like(tokens.len(), outputs) {
            self.draft_rounds = 0;
        }
        if self.drafts() || self.generating && outputs == tokens.len() {
            return false;
        }
        (self.prompt_end, self.generating) = (self.len(), outputs > 0);
        if (1..tokens.len()).contains(&outputs) {
            self.answered = self.len();
        }
        true
    }

    /// Forgets all from position `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.doubted.truncate(len);
        if len >= self.len() {
            return;
        }
        let rounds = self.draft_rounds + usize::from(len <= self.batch_start);
        self.draft_rounds = if self.is_draft_from(len) { rounds } else { 0 };
        self.prefix.truncate(len);
        self.cells.truncate(len);
        self.generating &= len > self.prompt_end;
        for mark in [&mut self.computed, &mut self.saved, &mut self.prompt_end, &mut self.answered]
        {
            *mark = len.min(*mark);
        }
    }

    /// Whether cutting at `len` only drops the guesses of speculative decoding.
    pub fn is_draft_from(&self, len: usize) -> bool {
        len >= self.answered.max(1) && self.len() - len <= MAX_DRAFT_TOKENS
    }

    /// Whether a batch with this many tokens and outputs is one more step of a draft model.
    pub fn is_draft_step(&self, tokens: usize, outputs: usize) -> bool {
        self.drafts() && !is_prompt_like(tokens, outputs)
    }

    /// A client may cut a reply short once or twice, too.
    fn drafts(&self) -> bool {
        self.draft_rounds >= 3
    }

    /// Stops vouching for any row, but remembers what the first ones stand for.
    pub fn doubt(&mut self) {
        if !self.prefix.is_empty() {
            let doubted = self.prefix.tokens()[..self.len().min(MAX_DOUBTED)].into();
            self.truncate(0);
            self.doubted = doubted;
        }
    }

    pub fn has_unsaved_rows(&self) -> bool {
        self.saved < self.len() && self.len() >= MIN_TOKENS && !self.moving
    }

    pub fn is_idle(&self) -> bool {
        !self.busy && self.grown.elapsed() >= if self.drafts() { DRAFT_IDLE } else { IDLE }
    }

    /// The position up to which rows should be saved now, if that is further than they are.
    pub fn due(&self, block_size: usize, flushing: bool) -> Option<usize> {
        let whole_blocks = self.computed / block_size * block_size;
        // A prompt does not wait for its last block to fill, as the next agent may need it now.
        let urgent = self.answered.min(self.computed);
        let end = if flushing || self.is_idle() { self.computed } else { whole_blocks.max(urgent) };
        (self.has_unsaved_rows() && end > self.saved).then_some(end)
    }

    /// The first position that the next save offers. A prompt offers all its rows, which refills a
    /// tier that has dropped some. Generation does not: two sequences that do not fit a tier
    /// together would otherwise rewrite it for every block.
    pub fn offered_from(&self) -> usize {
        if self.saved < self.prompt_end { 0 } else { self.saved }
    }
}

/// A step of speculative decoding is short, and wants output for all its tokens or for none.
fn is_prompt_like(tokens: usize, outputs: usize) -> bool {
    tokens > MAX_DRAFT_TOKENS || (1..tokens).contains(&outputs)
}
