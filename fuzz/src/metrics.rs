//! What a process says of itself and of its misses, and what a client asks of its metrics.

use std::time::{Duration, UNIX_EPOCH};

use kvkeep_engine::config::Config;
use kvkeep_engine::counters::{Counter, Counts, Reason};
use kvkeep_engine::folder::MissWriter;
use kvkeep_engine::gauges::Fill;
use kvkeep_engine::tier::{Access, Block, Tier};
use kvkeep_engine::{Key, Prefix, Store};
use kvkeep_metrics::scrape::{self, HttpRequest};
use kvkeep_metrics::{
    Difference, FolderBudget, Miss, MissRecord, Request, Snapshot, recent_misses,
};
use tempfile::TempDir;

use crate::{Parser, scratch, texts};

pub const PARSERS: &[Parser] = &[
    Parser { name: "snapshot", seeds: || vec![snapshot().encode(usize::MAX)], run: read_snapshot },
    Parser { name: "misses", seeds: || vec![miss_record().repeat(2)], run: read_misses },
    Parser {
        name: "scrape",
        seeds: || texts(&["GET /metrics?a HTTP/1.1\r\nHost: b\r\n\r\n", "HEAD / HTTP/1.0\n\n"]),
        run: |input| matches!(scrape::parse(input), Some(HttpRequest::Page { .. })),
    },
];

fn snapshot() -> Snapshot {
    let request = Request {
        ended: UNIX_EPOCH,
        model: "a.gguf".into(),
        tokens: 1000,
        restored: 600,
        shifted: 300,
        computed: 100,
        tier: Some("disk"),
        restore_time: Duration::from_millis(1),
        miss: Some(Miss::at(600, Reason::OtherSettings).with("model")),
    };
    Snapshot {
        pid: 1,
        models: vec![request.model.clone()],
        counts: [(Counter::Requests, 1), (Counter::Hits("disk"), 1)].into_iter().collect(),
        fills: vec![Fill { tier: "ram", used: 1, span: 2, budget: 3 }],
        folders: vec![FolderBudget { dir: "/cache".into(), budget: 4 }],
        remote_is_up: Some(true),
        requests: vec![request],
    }
}

fn read_snapshot(input: &[u8]) -> bool {
    let Some(snapshot) = Snapshot::decode(input) else { return false };
    let mut sum = Counts::default();
    for _ in 0..2 {
        sum += &snapshot.counts;
    }
    assert!((0.0..=1.0).contains(&Fill::of("ram", &snapshot.fills).fragmentation()));
    let again = Snapshot::decode(&snapshot.encode(usize::MAX)).unwrap();
    assert_eq!((again.counts, again.folders), (snapshot.counts, snapshot.folders));
    true
}

const TEXT: &[u8] = b"Today is Monday";

thread_local!(static STORED: (TempDir, Store, Prefix) = stored());

/// A folder with a prefix in two blocks.
fn stored() -> (TempDir, Store, Prefix) {
    let dir = scratch();
    let store = Store::open(&Config::new(dir.path().into())).unwrap();
    let mut prefix = Prefix::new(Key([1; 32]));
    prefix.extend(&[1, 2, 3, 4, 5, 6]);
    for start in [0, 3] {
        let (root, id, tokens) =
            (prefix.root(), prefix.block_at(start), &prefix.tokens()[start..][..3]);
        let block = Block { root, id, parent_link: Default::default(), tokens, payload: &[0; 6] };
        store.folder().put(&block, &Access::at(UNIX_EPOCH)).unwrap();
    }
    (dir, store, prefix)
}

fn miss_record() -> Vec<u8> {
    let old = STORED.with(|(_, store, prefix)| store.excerpt(prefix, 1..5, TEXT));
    let record = MissRecord {
        request: snapshot().requests.remove(0),
        compute_time: Duration::from_secs(1),
        needed_bytes: Some(1),
        difference: Difference { offset: 9, old, new: None },
    };
    record.encode()
}

/// The input is the records of a note. It is accepted if one of them gives the text.
fn read_misses(input: &[u8]) -> bool {
    let records = MissRecord::decode_all(input);
    let again = Vec::from_iter(records.iter().flat_map(MissRecord::encode));
    assert_eq!(MissRecord::decode_all(&again).len(), records.len());
    STORED.with(|(dir, store, prefix)| {
        for note in std::fs::read_dir(dir.path().join("notes")).unwrap() {
            std::fs::remove_file(note.unwrap().path()).unwrap();
        }
        MissWriter::default().add(store.folder(), prefix.root(), [input.into()].into_iter());
        let read = recent_misses(dir.path()).unwrap();
        read.iter().any(|record| record.difference.old.as_deref() == Some(TEXT))
    })
}
