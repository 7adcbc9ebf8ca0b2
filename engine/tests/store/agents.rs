//! Agents' traffic as a server sends it to the store, and which conversations give way to others.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use kvkeep_engine::eviction::Simulation;
use kvkeep_engine::{Checkpoint, CheckpointChain, Cursor, Key, Prefix, Store};

use crate::support::*;
use crate::traffic::{self, Trace};

const BLOCK_TOKENS: usize = 256;
const BATCH_TOKENS: usize = 4 * BLOCK_TOKENS;
const DRAFT_ROOT: Key = Key([7; 32]);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Pool,
    Folder,
}

/// A store with one tier, which has room for about so many blocks.
fn tier(dir: &Path, kind: Kind, blocks: u64) -> Store {
    let (disk, ram) = match kind {
        Kind::Pool => (0, blocks * (16 << 10)),
        Kind::Folder => ((blocks + 4) * (20 << 10), 0),
    };
    store(dir, |config| (config.disk, config.ram) = (Some(disk), Some(ram)))
}

/// Equal numbers stand for equal blocks.
fn request(blocks: &[u64]) -> Prefix {
    prefix(blocks.iter().flat_map(|number| [*number as i32 & i32::MAX; BLOCK_TOKENS]))
}

/// Offers a prefix's first rows, whose values do not matter here.
fn offer(store: &Store, prefix: &Prefix, len: usize) {
    store.save(prefix, 0..len.min(prefix.len()), &empty_cache(), &mut Vec::new(), |_, _| true);
}

fn blocks_held(store: &Store, prefix: &Prefix) -> usize {
    store.look_up(prefix, 0, &mut Cursor::default()).positions.end / BLOCK_TOKENS
}

/// Returns the blocks that were hit.
fn serve_at_once(store: &Store, prompt: &Prefix) -> usize {
    let hits = blocks_held(store, prompt);
    offer(store, prompt, prompt.len());
    hits
}

/// The same as a server does it: batch by batch behind the hit, under each of the roots.
fn serve_in_batches(store: &Store, prompts: &[Prefix]) -> usize {
    let hits = prompts.iter().map(|prompt| blocks_held(store, prompt)).min().unwrap();
    for start in (hits * BLOCK_TOKENS..=prompts[0].len()).step_by(BATCH_TOKENS) {
        for prompt in prompts {
            offer(store, prompt, start + BATCH_TOKENS);
            store.touch(prompt);
        }
    }
    hits
}

/// Two agents take a turn in each round, and five longer ones in every fifth. Each turn replaces
/// the conversation's last block.
fn quick_and_slow_agents() -> Trace {
    let mut random = Rng::with_seed(1);
    let mut prompts =
        [12, 12, 24, 24, 24, 24, 24].map(|len| traffic::blocks(&mut random, len..len + 1));
    let turn = |agent: usize| {
        *prompts[agent].last_mut().unwrap() = random.u64(..);
        prompts[agent].clone()
    };
    (0..50).flat_map(|round| [0, 1, 2 + round % 5]).map(turn).collect()
}

#[test]
fn the_batches_of_a_request_leave_a_pool_as_one_access_does() {
    let dir = tempfile::tempdir().unwrap();
    let [at_once, in_batches] = [(); 2].map(|()| tier(dir.path(), Kind::Pool, 120));
    for (number, blocks) in traffic::agents(&mut Rng::with_seed(1), 8, &[]).iter().enumerate() {
        let prompt = request(blocks);
        let hits = serve_at_once(&at_once, &prompt);
        assert_eq!(serve_in_batches(&in_batches, &[prompt]), hits, "request {number}");
    }
}

#[test]
fn a_server_with_a_draft_head_and_checkpoints_hits_as_a_replay_does() {
    const BLOCKS: usize = 40;
    let trace = quick_and_slow_agents();
    let replayed = traffic::hits(&trace, BLOCKS) as f64;
    assert!(replayed > 1.3 * traffic::lru_hits(&trace, BLOCKS) as f64);
    for kind in [Kind::Pool, Kind::Folder] {
        let dir = tempfile::tempdir().unwrap();
        // Two processes take turns on a folder. Two blocks' room is for the checkpoints.
        let processes = if matches!(kind, Kind::Folder) { 2 } else { 1 };
        let open = |_| tier(dir.path(), kind, 2 * BLOCKS as u64 + 2);
        let stores = Vec::from_iter((0..processes).map(open));
        let mut hits = 0;
        for (blocks, store) in trace.iter().zip(stores.iter().cycle()) {
            let prompt = request(blocks);
            let draft = prompt.under(DRAFT_ROOT, prompt.len());
            hits += serve_in_batches(store, &[prompt.clone(), draft]);
            let start = prompt.under(prompt.root(), 8 * BLOCK_TOKENS);
            store.save_checkpoint(&Checkpoint::new(
                start,
                vec![7; 99],
                &CheckpointChain::default(),
            ));
        }
        let share = hits as f64 / replayed;
        println!("{kind:?}: {share:.3}");
        assert!(share > 0.95, "{kind:?}: {share}");
    }
}

/// Two slots generate side by side, so each block that one saves comes between two of the other's.
#[test]
fn requests_that_overlap_count_once_each() {
    let dir = tempfile::tempdir().unwrap();
    let store = tier(dir.path(), Kind::Folder, 40);
    let pause_code =
        |reply: &Prefix| block_file(dir.path(), reply, 0).metadata().unwrap().mtime_nsec() % 100;
    let mut replies = [request(&[1; 15]), request(&[2; 15])];
    let codes = Vec::from_iter((1..=15).map(|blocks| {
        for reply in &replies {
            offer(&store, reply, blocks * BLOCK_TOKENS);
        }
        replies.each_ref().map(pause_code)
    }));
    assert_eq!(codes, [codes[0]; 15]);

    replies[0].renew();
    store.touch(&replies[0]);
    assert_ne!(pause_code(&replies[0]), codes[0][0]);
}

const SLOW: [u64; 10] = [1; 10];

/// [`SLOW`] is evicted by two conversations that fill a tier of 40 blocks, and take quick turns.
fn crowd_out(mut serve: impl FnMut(&[u64])) {
    serve(&SLOW);
    for turn in 0..12 {
        for agent in [2, 3] {
            serve(&[&[agent; 19][..], &[agent * 100 + turn]].concat());
        }
    }
}

fn on_every_crowded_tier(test: impl Fn(&Store)) {
    for kind in [Kind::Pool, Kind::Folder] {
        let dir = tempfile::tempdir().unwrap();
        let store = tier(dir.path(), kind, 40);
        crowd_out(|blocks| _ = serve_at_once(&store, &request(blocks)));
        test(&store);
    }
}

/// Serves a new request, and returns whether all of it is kept.
fn is_kept(store: &Store, blocks: &[u64]) -> bool {
    let prompt = request(blocks);
    serve_in_batches(store, std::slice::from_ref(&prompt));
    store.save_checkpoint(&Checkpoint::new(prompt.clone(), vec![7; 9000], &Default::default()));
    let has_rows = blocks_held(store, &prompt) == blocks.len();
    let end = prompt.len();
    assert_eq!(store.find_checkpoint(&prompt, end..=end).is_some(), has_rows);
    has_rows
}

#[test]
fn a_slow_conversation_gives_way_to_busy_ones_with_its_checkpoint_but_not_twice_in_a_row() {
    on_every_crowded_tier(|store| {
        assert_eq!([(); 2].map(|()| is_kept(store, &SLOW)), [false, true]);
    });
}

#[test]
fn new_text_never_gives_way_even_if_it_begins_as_evicted_text_did() {
    on_every_crowded_tier(|store| assert!(is_kept(store, &[4; 10])));
    on_every_crowded_tier(|store| {
        let prompt = prefix((1..).take(10 * BLOCK_TOKENS));
        serve_at_once(store, &prompt);
        assert_eq!(blocks_held(store, &prompt), 10);
    });
}

#[test]
fn a_pinned_or_guarded_conversation_never_gives_way() {
    on_every_crowded_tier(|store| {
        pin(store, &request(&SLOW)).unwrap();
        assert!(is_kept(store, &SLOW));
    });
    on_every_crowded_tier(|store| {
        let _guard = store.eviction_guards().guard(request(&SLOW));
        assert!(is_kept(store, &SLOW));
    });
}

#[test]
fn nothing_gives_way_to_conversations_from_before_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let store = tier(dir.path(), Kind::Folder, 40);
    crowd_out(|blocks| _ = serve_at_once(&store, &request(blocks)));
    assert!(is_kept(&tier(dir.path(), Kind::Folder, 40), &SLOW));
}

#[test]
fn todays_conversations_hit_in_a_folder_full_of_old_ones_with_a_restart_before_each_turn() {
    let dir = tempfile::tempdir().unwrap();
    let store = tier(dir.path(), Kind::Folder, 40);
    for turn in 100..200 {
        serve_at_once(&store, &request(&[&[turn % 5; 7][..], &[turn]].concat()));
    }
    for len in 8..12 {
        for today in [6, 7] {
            let store = tier(dir.path(), Kind::Folder, 40);
            let hits = serve_in_batches(&store, &[request(&vec![today; len])]);
            assert_eq!(hits, if len == 8 { 0 } else { len - 1 });
        }
    }
}

#[test]
fn nothing_gives_way_to_conversations_that_are_at_rest() {
    let is_kept_after = |minutes| {
        let mut tier = Simulation::new(40);
        crowd_out(|blocks| _ = tier.request(blocks));
        tier.wait(Duration::from_mins(minutes));
        tier.request(&SLOW);
        tier.request(&SLOW) == SLOW.len()
    };
    assert_eq!([9, 11].map(is_kept_after), [false, true]);
}
