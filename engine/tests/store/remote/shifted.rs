//! Runs that another host has computed at another position.

use kvkeep_engine::{Key, Prefix, RunCursor, RunLimits};
use kvkeep_tests::Valkey;

use super::{Host, on_both_stores};
use crate::support::{prefix, restore_run};

fn shifting(url: &str) -> Host {
    let host = Host::on(url);
    host.track_texts();
    host
}

/// The first row, the shift and the restored length of each run that a new host finds.
fn runs(url: &str, prompt: &Prefix) -> Vec<(usize, i32, usize)> {
    let host = shifting(url);
    let limits = RunLimits { head: 8, shortest: 24 };
    let runs = host.find_runs(prompt, 0, limits, &mut RunCursor::default());
    assert!(runs.iter().all(|run| run.tiers() == ["remote"]));
    runs.iter().map(|run| (run.rows.start, run.shift, restore_run(&host, run))).collect()
}

#[test]
fn a_host_finds_the_texts_that_its_prompt_quotes_but_none_of_another_salt() {
    on_both_stores(|url| {
        let writer = shifting(url);
        for text in [0..1000, 5000..5700] {
            writer.share(&prefix(text));
        }
        let prompt = prefix((9000..9010).chain(5300..5700).chain(100..900));
        assert_eq!(runs(url, &prompt), [(18, -290, 392), (418, 310, 792)]);

        let mut salted = Prefix::salted(prompt.root(), Key([1; 32]));
        salted.extend(prompt.tokens());
        assert_eq!(runs(url, &salted), []);
    });
}

#[test]
fn a_note_that_is_damaged_or_has_outlived_its_rows_finds_nothing() {
    let valkey = Valkey::start("");
    let text = prefix(0..1000);
    let prompt = prefix(100..900);
    shifting(&valkey.url()).share(&text);
    valkey.ask::<()>(&format!("DEL {}", valkey.keys("kv")[2]));
    assert_eq!(runs(&valkey.url(), &prompt), [(8, -100, 404)]);
    valkey.ask::<()>(&format!("SETRANGE kvkeep:1:{}.note 2000 x", text.key(1000)));
    assert_eq!(runs(&valkey.url(), &prompt), []);
}
