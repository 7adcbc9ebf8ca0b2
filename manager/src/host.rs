//! All that the manager asks of the program that it runs in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kvkeep_engine::Token;
use kvkeep_engine::anchors::SegmentBackend;
use kvkeep_engine::kernels::{Cell, Move};
use kvkeep_os::ForkWatch;
use parking_lot::RwLock;

use crate::batch::{DecodeMode, Entry, Position, SeqId};
use crate::error::Result;

/// The host's threads hold this shared while they are inside one of our hooks. A writer that has to
/// call the host holds it alone. It is one for the process, since contexts share their devices.
pub static HOST_LOCK: RwLock<()> = RwLock::new(());

/// Starts with the process's first store. A fork has no writer, but any lock that a writer held or
/// waited for stays that way, so none of those may be touched there.
pub static FORK_WATCH: ForkWatch = ForkWatch::new();

/// The host's own call to decode its batch, which returns a status.
pub type Original<'a> = Box<dyn FnOnce() -> i32 + 'a>;

/// One context of an inference engine. The caller holds [`HOST_LOCK`], shared or alone.
///
/// Copies between streams and shifts are deferred: the host carries them out when its next decode
/// begins.
pub trait Host: Send + Sync {
    /// The sizes that it was made with.
    fn limits(&self) -> Limits;

    /// Its model's tokens, if they stand for text.
    fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        None
    }

    /// The position behind a sequence's last one.
    fn next_position(&self, seq: SeqId) -> Position;

    /// The first position that all parts of the memory have of a sequence, or -1.
    fn first_position(&self, seq: SeqId) -> Position;

    /// Computes entries, through `original` if that is given. After a failure the memory has none of
    /// their rows, and no other rows at their positions.
    fn decode(&self, entries: &[Entry], original: Option<Original<'_>>) -> Result<Trace>;

    /// Gives cells to entries that continue one sequence, without computing them. That spoils its
    /// unpaged state. With `needs_decode` it begins as a decode does, which also shows whether the
    /// context has begun to export hidden states. After a failure the caller has to remove what was
    /// reserved.
    fn reserve(&self, entries: &[Entry], needs_decode: bool) -> Result<Vec<Cell>>;

    /// Removes a sequence's rows from a position on. Recurrent state refuses to go back.
    fn remove_from(&self, seq: SeqId, position: Position);

    /// Replaces the content of `state` by a sequence's unpaged state, unless its window lacks rows.
    fn save_state(&self, seq: SeqId, state: &mut Vec<u8>) -> Option<()>;

    /// Gives a sequence a state that was saved. If that fails, its old one may be gone too.
    fn load_state(&self, seq: SeqId, state: &[u8]) -> Option<()>;

    /// A copy of the logits at an index of the last batch, if it has any there.
    fn logits(&self, index: i32) -> Option<Vec<f32>>;

    /// What tokens would be computed under now, if their rows can be cached.
    fn mode(&self) -> Option<DecodeMode>;

    /// Goes back to an earlier mode, or on to one that it was in before. False if it cannot.
    fn switch_mode(&self, mode: DecodeMode) -> bool;

    /// Waits until all that was decoded is computed.
    fn synchronize(&self);

    /// Whether the weights are no longer those that the root of the keys stands for. This needs no lock.
    fn has_changed_weights(&self) -> bool;

    /// Moves some cells down, if that is due. An error means that cells are not where we have them.
    fn defragment(&self, request: DefragRequest<'_>) -> Result<DefragStep>;

    /// The kernels for anchors, if those work on this context. Before rows are placed, the caller
    /// names an empty sequence, in which the host may test that they can be moved.
    fn anchor_backend(&self, _empty: Option<SeqId>) -> Result<Option<Arc<SegmentBackend>>> {
        Ok(None)
    }

    /// The time, by which sequences count as idle.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

impl dyn Host {
    pub(crate) fn sequences(&self) -> impl Iterator<Item = SeqId> + use<> {
        (0..self.limits().sequences as i32).map(SeqId)
    }

    pub(crate) fn has(&self, seq: SeqId) -> bool {
        usize::try_from(seq.0).is_ok_and(|seq| seq < self.limits().sequences)
    }

    /// Whether it has this sequence, and `end` is the position behind that one's last.
    pub(crate) fn ends_at(&self, seq: SeqId, end: Position) -> bool {
        self.has(seq) && self.next_position(seq) == end
    }
}

/// What tokens stand for. This only ever decides where checkpoints are taken, and explains misses.
pub trait Vocabulary {
    /// Whether a token is markup, as of a chat template.
    fn is_special(&self, token: Token) -> bool;

    /// Appends a token's text, if it has any.
    fn spell(&self, token: Token, text: &mut Vec<u8>) -> Option<()>;
}

/// The sizes of a context.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many sequences it has.
    pub sequences: usize,
    /// The most tokens that it holds, in all sequences together.
    pub cells: usize,
    /// The most tokens that one decode takes.
    pub batch: usize,
    /// The most tokens that are computed together.
    pub micro_batch: usize,
    /// The size of its model's vocabulary.
    pub words: i32,
}

/// What a decode has done.
#[derive(Debug, Default)]
pub struct Trace {
    /// The paged cell of each entry, by sequence. It is empty if the host could not tell.
    pub cells: BTreeMap<SeqId, Vec<Cell>>,
    /// The sequences that were computed without their whole window, so that their rows are wrong.
    pub short_windows: BTreeSet<SeqId>,
    /// Whether all earlier decodes are known to be computed.
    pub has_finished_earlier: bool,
}

/// What a look at the cells is for.
#[derive(Clone, Copy)]
pub struct DefragRequest<'a> {
    /// A pass starts if a greater share of a stream's span is holes.
    pub threshold: f64,
    /// What is about to be decoded, and fills holes by itself.
    pub incoming: &'a [Entry],
    /// The sequences that must stay where they are.
    pub held: &'a BTreeSet<SeqId>,
}

/// What has come of that look.
#[derive(Debug, Default)]
pub struct DefragStep {
    /// In ascending order of their sources.
    pub moves: Vec<Move>,
    /// Whether another look may gain something, even if no cell is freed until then.
    pub is_unfinished: bool,
}
