//! Has the host defragment its cells while the writer is kept away from them, and follows the moves.

use crate::batch::Entry;
use crate::host::DefragRequest;
use crate::manager::CacheManager;

/// Makes one step, if cells were freed since the last look and a pass is due or under way.
pub fn step_if_due(manager: &mut CacheManager, incoming: &[Entry]) {
    let threshold = manager.options.defrag_thold;
    if threshold >= 0.0 && manager.cache.ask(|cache| cache.may_have_new_holes) == Some(true) {
        step(manager, threshold, incoming);
    }
}

/// Returns how many cells one step has moved.
pub fn step(manager: &mut CacheManager, threshold: f64, incoming: &[Entry]) -> usize {
    let mut held = manager.deferred.sequences();
    let moved = manager.cache.with(|cache| {
        // A bad row would leave a second cell behind that spoils attention.
        if cache.is_closed
            || cache.sequences.values().any(|it| it.is_moving || it.bad_row.is_some())
        {
            return Ok(0);
        }
        // The results of a private request are to be repeatable.
        held.extend(cache.those(|_, sequence| sequence.is_private && sequence.len() > 0));
        cache.wait_until_no_cell_is_read();
        let step = cache.host.defragment(DefragRequest { threshold, incoming, held: &held })?;
        // Sequences are held only for now, and one with deferred tokens may give cells back at any time.
        cache.may_have_new_holes = step.is_unfinished || !held.is_empty();
        if step.moves.is_empty() {
            return Ok(0);
        }
        for cell in cache.sequences.values_mut().flat_map(|it| &mut it.cells) {
            if let Ok(index) = step.moves.binary_search_by_key(cell, |one| one.from) {
                *cell = step.moves[index].to;
            }
        }
        Ok(step.moves.len())
    });
    moved.unwrap_or(0)
}
