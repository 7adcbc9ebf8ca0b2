//! The host decodes a batch: we restore what the cache has of it, and the host computes the rest.

use crate::batch::{Batch, DecodeMode, Edit, Entry, Position, Positions};
use crate::cache::Cache;
use crate::checkpoints::deferral;
use crate::error::{Error, Result};
use crate::host::Original;
use crate::manager::CacheManager;
use crate::outputs::Outputs;
use crate::pending::Pending;
use crate::{defrag, reservation, sharing, shifting, tracking};

impl CacheManager {
    /// Gives a batch its rows. `original` has the host decode that very batch.
    pub fn decode(&mut self, batch: Batch, original: Option<Original<'_>>) -> Result<()> {
        self.forget_outputs();
        let wanted =
            (0..).zip(&batch.entries).filter(|(_, it)| it.output).map(|(index, _)| index).collect();
        prepare(self, &batch)?;
        let mut pending = Pending::new(batch, original);
        let result = if self.layout.state.is_some() {
            let prompts = deferral::wait_for_peers(self, &pending.batch);
            deferral::decode(self, &mut pending, &prompts)
        } else {
            decode_paged(self, &mut pending)
        };
        let now = self.host.now();
        self.arrivals.decoded = Some(now);
        self.cache.ask(|cache| {
            for lease in cache.leases.held.values_mut() {
                lease.decoded.get_or_insert(now);
            }
        });
        result.map(|()| self.outputs = Outputs::new(wanted, pending.indices))
    }

    /// Corrects positions that were counted on from what the host's memory holds, so that they go on
    /// from what the host has sent.
    pub fn add_deferred_positions(&self, entries: &mut [Entry]) {
        for entries in entries.chunk_by_mut(|a, b| a.seq == b.seq) {
            let seq = entries[0].seq;
            let lag =
                self.deferred.get(seq).map_or(0, |it| it.end().0 - self.host.next_position(seq).0);
            for entry in entries {
                entry.position.0 += lag;
            }
        }
    }

    /// Computes an output that was deferred. Any call of the host's but a decode has to begin with
    /// this, as it may read that output, or change what it comes from.
    pub fn produce_output(&mut self) {
        if !self.outputs.is_deferred {
            return;
        }
        let wanted = std::mem::take(&mut self.outputs).wanted;
        let Some(seq) = self.deferred.sequences().pop_first() else { return };
        let Some(whole) = self.deferred.get(seq).cloned() else { return };
        let last = whole.len() - 1;
        let mut entries = whole.entries(seq, last..whole.len());
        entries[0].output = true;
        self.deferred.truncate(seq, last);
        let mut pending =
            Pending::new(Batch { entries, mode: whole.mode(), ..Batch::default() }, None);
        if deferral::decode(self, &mut pending, &[]).is_ok() {
            self.outputs = Outputs::new(wanted.clone(), Some(wanted));
        } else {
            log::warn!("a batch that was deferred cannot be computed, so it has no output");
            self.deferred.insert(seq, whole);
        }
    }
}

/// A decode on a model without checkpoints.
fn decode_paged(manager: &mut CacheManager, pending: &mut Pending<'_>) -> Result<()> {
    let plans = shifting::restore_moved_runs(manager, pending).and_then(|()| {
        let prompts = sharing::wait_for_peers(manager, &pending.batch, sharing::paged_prompt);
        sharing::compute_common_rows(manager, pending, prompts)
    });
    let prefilled = pending.starts.clone();
    plans.and_then(|plans| reservation::decode(manager, pending, plans)).inspect_err(|_| {
        // The host is going to retry from where it was, and will find these rows in the cache.
        for (seq, position) in prefilled {
            let edit = Edit::Remove(seq, Positions(position.0, -1));
            manager.cache.ask(|cache| tracking::follow_edit(cache, edit));
            manager.host.remove_from(seq, position);
        }
    })
}

/// All that comes before the first lookup.
fn prepare(manager: &mut CacheManager, batch: &Batch) -> Result<()> {
    if !manager.options.on_request {
        manager.cache.ask(|cache| apply_privacy(cache, batch));
    }
    if let Some(mode) = batch.mode {
        let entries =
            manager.cache.ask(|cache| remove_unverified(cache, batch, mode)).unwrap_or_default();
        // They take the cells that were just freed, so this is no failure that a retry mends.
        reservation::decode_own(manager, &entries, mode).map_err(|_| Error::fatal())?;
    }
    defrag::step_if_due(manager, &batch.entries);
    // On request, the program says when rows are to be stored.
    if !manager.options.on_request {
        manager.cache.ask(|cache| manager.arrivals.note(cache, batch, &manager.deferred));
    }
    Ok(())
}

/// By the first batch of a request that may be cached, a sequence holds nothing but the start of that
/// request, which is no secret any more.
fn apply_privacy(cache: &mut Cache<'_>, batch: &Batch) {
    for entries in batch.entries.chunk_by(|a, b| a.seq == b.seq) {
        let sequence = cache.sequence(entries[0].seq);
        sequence.is_private = batch.private.contains(&entries[0].seq);
        if !sequence.is_private {
            sequence.unreleased.rows = 0;
        }
    }
}

/// If a batch begins a prompt on top of just a few unverified rows, removes those, and returns the
/// entries that must be decoded in their place first.
fn remove_unverified(cache: &mut Cache<'_>, batch: &Batch, mode: DecodeMode) -> Vec<Entry> {
    let host = cache.host;
    let mut replacements = Vec::new();
    // Cells that are shared would not come free, and the new rows might not fit.
    for seq in cache.those(|_, it| !it.unverified.tokens.is_empty() && it.shared_rows.is_none()) {
        let unverified = &mut cache.sequence(seq).unverified;
        let end = Position::of_row(unverified.tokens.len());
        let first = batch.entries.iter().find(|entry| entry.seq == seq);
        if first.is_some_and(|entry| entry.position == end && !entry.output)
            && host.next_position(seq) == end
            && mode == DecodeMode::causal(unverified.adapters)
            && replacements.len() + unverified.tokens.len() <= host.limits().batch
        {
            host.remove_from(seq, Position::FIRST);
            replacements.extend(Entry::consecutive(seq, Position::FIRST, &unverified.tokens));
            unverified.tokens.clear();
        }
    }
    replacements
}
