//! The contracts of `Tier` and `RemoteTier`, which every implementation has to keep.

use std::time::{Duration, UNIX_EPOCH};

use kvkeep_engine::folder::Folder;
use kvkeep_engine::pool::{HostMemory, Pool};
use kvkeep_engine::remote_tier::RemoteTier;
use kvkeep_engine::tier::{Access, Block, Deadline, Put, Tier};
use kvkeep_engine::{BlockId, Key, PAGE_ROWS};
use kvkeep_tests::Valkey;

use crate::remote::{on_both_stores, settings};
use crate::support::prefix;

const ROWS: usize = 100;
const PAYLOAD_BYTES: usize = ROWS * 1000;

/// Runs a test on a single Valkey node, on Mooncake, and on a Valkey cluster.
fn on_every_remote_tier(test: impl Fn(&RemoteTier)) {
    let test = |url: &str| test(&RemoteTier::open(&settings(url), None).unwrap());
    on_both_stores(test);
    test(&Valkey::cluster(false)[0].url());
}

/// Runs a test on each kind of local tier, with room for three blocks.
fn on_every_tier(test: impl Fn(&dyn Tier)) {
    let budget = PAYLOAD_BYTES as u64 * 37 / 10;
    test(&Pool::new("ram", Box::new(HostMemory::new(budget as usize).unwrap())));
    let dir = tempfile::tempdir().unwrap();
    test(&Folder::open(dir.path(), budget).unwrap());
}

fn id(chain: i32, start: usize) -> BlockId {
    prefix(vec![chain; start + 1]).block_at(start)
}

fn access(second: u64) -> Access {
    Access::at(UNIX_EPOCH + Duration::from_secs(1_000_000 + second))
}

fn deadline() -> Deadline {
    Deadline::in_background(Duration::from_secs(60))
}

fn payload(seed: u8) -> Vec<u8> {
    (0..PAYLOAD_BYTES).map(|index| (index % 251) as u8 ^ seed).collect()
}

fn with_block<T>(id: BlockId, seed: u8, work: impl FnOnce(&Block) -> T) -> T {
    let tokens = &[seed.into(); ROWS];
    let payload = &payload(seed);
    work(&Block { root: prefix([]).root(), id, parent_link: Default::default(), tokens, payload })
}

fn put(tier: &dyn Tier, id: BlockId, seed: u8, access: &Access) -> Put {
    with_block(id, seed, |block| tier.put(block, access).unwrap())
}

fn put_remote(tier: &RemoteTier, id: BlockId, seed: u8) -> bool {
    with_block(id, seed, |block| tier.put(block, &deadline()).unwrap())
}

fn holds<const N: usize>(tier: &dyn Tier, ids: [BlockId; N]) -> [bool; N] {
    ids.map(|id| tier.open(id).is_some())
}

#[test]
fn a_block_comes_back_whole_and_page_by_page() {
    on_every_tier(|tier| {
        assert_eq!(put(tier, id(1, 0), 7, &access(0)), Put::Stored);
        let block = tier.open(id(1, 0)).unwrap();
        assert_eq!(block.tokens(), [7; ROWS]);
        assert_eq!(block.read(0..2, &mut Vec::new()), Some(&payload(7)[..]));
        assert_eq!(block.read(1..2, &mut Vec::new()), Some(&payload(7)[PAGE_ROWS * 1000..]));
        assert!(tier.open(id(2, 0)).is_none());
    });
}

#[test]
fn the_first_block_of_a_name_stays() {
    on_every_tier(|tier| {
        put(tier, id(1, 0), 7, &access(0));
        assert_eq!(put(tier, id(1, 0), 8, &access(1)), Put::Taken);
        assert_eq!(tier.open(id(1, 0)).unwrap().tokens(), [7; ROWS]);
    });
}

#[test]
fn the_block_used_longest_ago_goes_first() {
    on_every_tier(|tier| {
        let ids = [id(0, 0), id(1, 0), id(2, 0), id(3, 0)];
        for (second, &id) in (0..).zip(&ids[..3]) {
            put(tier, id, 0, &access(second));
        }
        tier.touch(ids[0], &access(3));
        put(tier, ids[3], 0, &access(4));
        assert_eq!(holds(tier, ids), [true, false, true, true]);
    });
}

#[test]
fn a_child_goes_before_its_parent() {
    on_every_tier(|tier| {
        let chain = [id(1, 0), id(1, 100), id(1, 200)];
        let first = access(0);
        for id in chain.iter() {
            put(tier, *id, 0, &first);
        }
        put(tier, id(2, 0), 0, &access(1));
        assert_eq!(holds(tier, chain), [true, true, false]);
        put(tier, id(3, 0), 0, &access(2));
        assert_eq!(holds(tier, chain), [true, false, false]);
    });
}

#[test]
fn a_parent_stays_longer_although_its_last_use_was_by_an_earlier_clock() {
    on_every_tier(|tier| {
        let chain = [id(1, 0), id(1, 100), id(1, 200)];
        let first = access(3600);
        for id in chain.iter() {
            put(tier, *id, 0, &first);
        }
        tier.touch(chain[0], &access(0));
        put(tier, id(2, 0), 0, &access(1));
        assert_eq!(holds(tier, chain), [true, true, false]);
    });
}

#[test]
fn a_block_never_displaces_its_own_path() {
    on_every_tier(|tier| {
        let chain = [id(1, 0), id(1, 100), id(1, 200)];
        let access = access(0);
        for id in chain.iter() {
            put(tier, *id, 0, &access);
        }
        assert_eq!(put(tier, id(1, 300), 0, &access), Put::Full);
        assert_eq!(holds(tier, chain), [true; 3]);
    });
}

#[test]
fn an_open_block_outlives_its_eviction() {
    on_every_tier(|tier| {
        put(tier, id(0, 0), 7, &access(0));
        let block = tier.open(id(0, 0)).unwrap();
        for chain in 1..4 {
            put(tier, id(chain, 0), 0, &access(1));
        }
        assert!(tier.open(id(0, 0)).is_none());
        assert_eq!(block.read(0..2, &mut Vec::new()), Some(&payload(7)[..]));
    });
}

#[test]
fn a_block_that_is_removed_leaves_its_room_to_the_next() {
    on_every_tier(|tier| {
        let ids = [id(0, 0), id(1, 0), id(2, 0), id(3, 0)];
        for (second, &id) in (0..).zip(&ids[..3]) {
            put(tier, id, 0, &access(second));
        }
        for id in [ids[2], ids[3]] {
            tier.remove(id).unwrap();
        }
        put(tier, ids[3], 0, &access(3));
        assert_eq!(holds(tier, ids), [true, true, false, true]);
    });
}

#[test]
fn an_open_block_outlives_its_removal_and_its_name_comes_free() {
    on_every_tier(|tier| {
        put(tier, id(0, 0), 7, &access(0));
        let block = tier.open(id(0, 0)).unwrap();
        tier.remove(id(0, 0)).unwrap();
        assert_eq!(put(tier, id(0, 0), 8, &access(1)), Put::Stored);
        assert_eq!(block.read(0..2, &mut Vec::new()), Some(&payload(7)[..]));
    });
}

#[test]
fn the_first_remote_block_of_a_name_stays_until_it_is_removed() {
    on_every_remote_tier(|tier| {
        let read = || {
            let block = tier.stream(id(1, 0), None, &deadline())?;
            Some((block.tokens().to_vec(), block.read(0..2, &mut Vec::new())?.to_vec()))
        };
        assert_eq!([7, 8].map(|seed| put_remote(tier, id(1, 0), seed)), [true, false]);
        assert_eq!(read(), Some((vec![7; ROWS], payload(7))));
        tier.remove(id(1, 0), &deadline()).unwrap();
        tier.remove(id(2, 0), &deadline()).unwrap();
        assert_eq!(read(), None);
        assert!(put_remote(tier, id(1, 0), 8));
        assert_eq!(read(), Some((vec![8; ROWS], payload(8))));
    });
}

#[test]
fn several_remote_blocks_are_looked_up_and_touched_at_once() {
    on_every_remote_tier(|tier| {
        let ids = [id(1, 0), id(2, 0), id(1, 100)];
        let deadline = deadline();
        put_remote(tier, ids[0], 7);
        put_remote(tier, ids[2], 8);
        let tokens = tier.tokens_of_all(&ids, &deadline).unwrap();
        assert_eq!(tokens, [Some(vec![7; ROWS]), None, Some(vec![8; ROWS])]);
        assert_eq!(tier.touch_all(&ids, &deadline).unwrap(), [true, false, true]);
    });
}

#[test]
fn a_remote_block_is_streamed_whole_or_in_part_and_may_be_left_unread() {
    on_every_remote_tier(|tier| {
        put_remote(tier, id(1, 0), 7);
        let payload = payload(7);
        let page = PAGE_ROWS * 1000;
        for bytes in [None, Some(0..page), Some(page..4 * page), None] {
            let block = tier.stream(id(1, 0), bytes.clone(), &deadline()).unwrap();
            let (pages, expected) = match bytes.filter(|bytes| bytes.start == 0) {
                Some(first) => (0..1, &payload[first]),
                None => (1..2, &payload[page..]),
            };
            assert_eq!(block.read(pages, &mut Vec::new()), Some(expected));
            drop(tier.stream(id(1, 0), None, &deadline()).unwrap());
        }
        assert!(tier.stream(id(2, 0), None, &deadline()).is_none());
    });
}

#[test]
fn remote_rows_and_checkpoints_come_back_although_they_are_larger_than_any_buffer() {
    let mut payload = vec![0; ROWS * 400_000];
    fastrand::Rng::with_seed(1).fill(&mut payload);
    on_every_remote_tier(|tier| {
        for (id, rows) in [(id(1, 0), ROWS), (prefix([1]).checkpoint_at(1), 1)] {
            with_block(id, 7, |block| {
                let block = Block { tokens: &block.tokens[..rows], payload: &payload, ..*block };
                assert!(tier.put(&block, &deadline()).unwrap());
            });
            let block = tier.stream(id, None, &deadline()).unwrap();
            assert!(block.read(0..block.shape().pages(), &mut Vec::new()) == Some(&payload));
        }
        let last_page = PAGE_ROWS * 400_000..payload.len();
        let block = tier.stream(id(1, 0), Some(last_page.clone()), &deadline()).unwrap();
        assert!(block.read(1..2, &mut Vec::new()) == Some(&payload[last_page]));
    });
}

#[test]
fn thousands_of_notes_are_written_replaced_and_cut_short() {
    let names = Vec::from_iter((0..3000).map(|token| prefix([token]).key(1)));
    let long = vec![9; 5 << 20];
    on_every_remote_tier(|tier| {
        let notes = Vec::from_iter(names.iter().map(|name| (*name, &name.0[..])));
        tier.put_notes(&notes, &deadline()).unwrap();
        tier.put_notes(&[(names[0], &long)], &deadline()).unwrap();
        let mut expected = Vec::from_iter(names.iter().map(|name| Some(name.0.to_vec())));
        expected[0] = Some(long[..40].to_vec());
        assert!(tier.notes(&names, 40, &deadline()).unwrap() == expected);
        let found = tier.notes(&[Key([0; 32]), names[0]], long.len(), &deadline()).unwrap();
        assert!(found == [None, Some(long.clone())]);
    });
}
