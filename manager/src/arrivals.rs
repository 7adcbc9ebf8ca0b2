//! Tells when a client has sent a prompt. After `kvkeep clear`, a sequence is saved again only from
//! its next prompt on: not for the rest of a prompt or a reply that was under way.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::batch::{Batch, Entry, Position, SeqId};
use crate::cache::Cache;
use crate::deferred::Deferred;
use crate::sequence::{Sequence, Shape};

/// A host does not pause for this long within a prompt, except to encode an image.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Arrivals {
    /// The last position of each prompt that has not asked for output yet.
    open: BTreeMap<SeqId, Position>,
    /// For each prompt that has not ended, the latest user's message at which a batch of it began.
    pub messages: BTreeMap<SeqId, usize>,
    /// When the host's last decode ended.
    pub decoded: Option<Instant>,
}

impl Arrivals {
    /// To be called with each batch of the host's, before any of it is restored.
    pub fn note(&mut self, cache: &mut Cache<'_>, batch: &Batch, deferred: &Deferred) {
        let has_paused = self.decoded.is_some_and(|time| cache.host.now() > time + PAUSE);
        if has_paused && !batch.has_embeddings() {
            self.open.clear();
        }
        for (seq, entries) in batch.by_sequence() {
            let (Some(first), Some(last)) = (entries.first(), entries.last()) else { continue };
            let goes_on = self.open.remove(&seq).is_some_and(|end| end <= first.position);
            if entries.iter().all(|entry| !entry.output) {
                self.open.insert(seq, last.position);
            }
            if !goes_on && is_prompt(cache.sequence(seq), &entries, deferred.has(seq)) {
                renew(cache, seq);
            }
        }
    }
}

/// Records that a client has sent all that a sequence holds. If that was cleared, it is unsaved.
pub fn renew(cache: &mut Cache<'_>, seq: SeqId) {
    let store = cache.store;
    let is_cleared = cache.unlocked(|| store.cleared());
    // A prompt must not count on a checkpoint that is not going to be written.
    cache.checkpoints.retain(|checkpoint| !is_cleared(checkpoint.prefix()));
    let sequence = cache.sequence(seq);
    if is_cleared(sequence.prefix()) {
        sequence.saved = sequence.lossy;
    }
    sequence.transcript.prefix.renew();
}

/// Whether a sequence's next entries belong to a prompt, and not to a reply.
fn is_prompt(sequence: &Sequence, entries: &[Entry], has_deferred: bool) -> bool {
    let shape = Shape::of(entries);
    // Behind a context shift, nothing tells a reply's token from a prompt's last.
    let is_followed = has_deferred || entries[0].position == sequence.end();
    match shape.outputs {
        0 => !sequence.activity.is_draft_step(shape),
        outputs => sequence.activity.ends_prompt(shape) && (outputs < shape.tokens || is_followed),
    }
}
