//! What one host has saved, another finds and fetches.

use std::time::Duration;

use kvkeep_engine::{Key, Mark, Prefix};
use kvkeep_tests::{Proxy, Valkey};

use super::{Host, checkpoint, on_both_stores, settings};
use crate::support::{
    TOKEN_BYTES, empty_cache, prefix, restore, restore_plan, save, save_from, store,
};

fn first(whole: &Prefix, len: usize) -> Prefix {
    let mut prefix = whole.clone();
    prefix.truncate(len);
    prefix
}

#[test]
fn another_host_matches_to_the_token_and_from_any_position() {
    on_both_stores(|url| {
        Host::on(url).share(&prefix(0..1000));
        let host = Host::on(url);
        for shared in [0, 1, 63, 64, 255, 256, 257, 700, 1000] {
            let prompt = prefix((0..shared).chain(5000..5100));
            assert_eq!(host.fetch(&prompt), shared as usize);
            for from in [10, 256, 300, 690, 1050].into_iter().filter(|from| *from < prompt.len()) {
                let end = restore_plan(&host, &prompt, &host.find(&prompt, from));
                assert_eq!(end, from.max(shared as usize));
            }
        }
    });
}

#[test]
fn hosts_with_any_block_size_and_any_local_tiers_build_one_tree() {
    on_both_stores(|url| {
        let mut random = fastrand::Rng::with_seed(1);
        let kinds = [
            (1 << 30, 0, 256),
            (1 << 30, 0, 100),
            (0, 1 << 20, 4096),
            (0, 0, 256),
            (30_000, 0, 16),
        ];
        let hosts = kinds.map(|(disk, ram, block_size)| {
            Host::with(settings(url), |config| {
                config.disk = Some(disk);
                config.ram = Some(ram);
                config.block_size = block_size;
            })
        });
        let mut prompts = vec![prefix(0..600)];
        for turn in 1..40 {
            let before = random.choice(&prompts).unwrap();
            let mut prompt = first(before, random.usize(before.len() / 2..=before.len()));
            let saved = prompt.len();
            prompt.extend(&vec![turn; random.usize(1..400)]);
            let host = random.choice(&hosts).unwrap();
            // As a server does: the prompt, and later the rest of its reply.
            let prompt_end = random.usize(saved..prompt.len());
            host.share(&first(&prompt, prompt_end));
            save_from(host, &prompt, prompt_end);
            assert!(host.flush_remote());
            prompts.push(prompt);
        }
        let reader = Host::on(url);
        for prompt in prompts[1..].iter() {
            assert_eq!(reader.fetch(prompt), prompt.len());
        }
    });
}

#[test]
fn salts_and_marks_keep_rows_apart() {
    let valkey = Valkey::start("");
    let made = |salt: u8, mark: u8| {
        let mut prefix = Prefix::salted(prefix([]).root(), Key([salt; 32]));
        let marks =
            [70, 134, 198, 300].map(|row| Mark { row, key: Key([mark * u8::from(row > 150); 32]) });
        prefix.extend_marked(&Vec::from_iter(0..400), &marks);
        prefix
    };
    Host::on(&valkey.url()).share(&made(1, 1));
    let host = Host::on(&valkey.url());
    let prompts = [made(1, 1), made(1, 2), made(2, 1), prefix(0..400)];
    assert_eq!(prompts.map(|prompt| host.fetch(&prompt)), [400, 198, 0, 0]);
}

#[test]
fn a_long_conversation_is_looked_up_in_three_round_trips_and_its_checkpoint_in_three_more() {
    let valkey = Valkey::start("");
    let writer = Host::on(&valkey.url());
    let whole = prefix(0..9000);
    for turn in 1..=150 {
        writer.share(&first(&whole, 60 * turn));
    }
    writer.save_checkpoint(&checkpoint(&whole, 1234, 1000));
    assert!(writer.flush_remote() && valkey.keys("kv").len() > 170);

    let proxy = Proxy::to(valkey.address());
    let host = Host::on(&proxy.url());
    let cold = prefix(1..20_000);
    host.find(&prefix([7]), 0);
    assert_eq!(proxy.round_trips(|| assert_eq!(host.find(&cold, 0).positions, 0..0)), 1);
    // The proxy takes a large request for two if its client is held up half-way.
    let rows = proxy.round_trips(|| assert_eq!(host.find(&whole, 0).positions, 0..9000));
    let search = || assert_eq!(host.find_checkpoint(&whole, 1..=9000).unwrap().position, 1234);
    assert!([rows, proxy.round_trips(search)].iter().all(|count| (3..=4).contains(count)));
    assert_eq!(host.fetch(&whole), 9000);
}

#[test]
fn only_what_is_missing_moves_in_either_direction() {
    let valkey = Valkey::start("");
    let moved = |direction: &str, work: &dyn Fn()| {
        let total = || valkey.figure(&format!("total_net_{direction}_bytes")) as usize;
        let before = total();
        work();
        total() - before
    };
    let long = prefix(0..8192);
    let half = 4096 * TOKEN_BYTES;
    Host::on(&valkey.url()).share(&first(&long, 4096));
    for disk in [1 << 30, 0] {
        let host = Host::with(settings(&valkey.url()), |config| config.disk = Some(disk));
        let sent = moved("input", &|| host.share(&long));
        assert!(if disk > 0 { (half..half * 5 / 4).contains(&sent) } else { sent < half / 8 });
    }
    let host = Host::on(&valkey.url());
    let received = moved("output", &|| _ = restore_plan(&host, &long, &host.find(&long, 4096)));
    assert!((half..half * 5 / 4).contains(&received), "{received}");
}

#[test]
fn checkpoints_travel_and_one_that_is_superseded_goes_everywhere() {
    on_both_stores(|url| {
        let prompt = prefix(0..700);
        let diskless = Host::with(settings(url), |config| config.disk = Some(0));
        let writer = Host::on(url);
        diskless.save_checkpoint(&checkpoint(&prompt, 100, 999));
        writer.save_checkpoint(&checkpoint(&prompt, 600, 999));
        assert!(diskless.flush_remote() && writer.flush_remote());
        assert_eq!(writer.latest(&prompt), Some((600, "disk")));
        assert_eq!(diskless.latest(&prompt), Some((600, "remote")));
        assert_eq!(writer.latest(&prefix((0..599).chain(0..100))), Some((100, "remote")));
        writer.remove_checkpoint(prompt.checkpoint_at(600));
        assert!(writer.flush_remote());
        assert_eq!(diskless.latest(&prompt), Some((100, "remote")));
    });
}

#[test]
fn a_prefetch_brings_the_missing_rows_and_the_latest_checkpoint_into_the_folder() {
    on_both_stores(|url| {
        let prompt = prefix(0..1000);
        let writer = Host::on(url);
        writer.save_checkpoint(&checkpoint(&prompt, 900, 999));
        writer.share(&prompt);
        let host = Host::with(settings(url), |config| config.block_size = 100);
        save(&host, &first(&prompt, 130));
        host.prefetch_remote(&prompt, &empty_cache(), true);
        assert!(host.flush_remote());
        assert_eq!((restore(&host, &prompt), host.latest(&prompt)), (1000, Some((900, "disk"))));
    });
}

#[test]
fn every_value_expires_and_a_use_renews_it() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..600);
    let hours_left = || {
        let keys = valkey.ask::<Vec<String>>("KEYS *").into_iter();
        Vec::from_iter(keys.map(|key| (valkey.ask::<i64>(&format!("TTL {key}")) + 1800) / 3600))
    };
    let brief = |config: &mut kvkeep_engine::config::Config| {
        config.expire = Some(Duration::from_secs(2 * 3600));
    };
    for (host, hours) in
        [(Host::with(settings(&valkey.url()), brief), 2), (Host::on(&valkey.url()), 168)]
    {
        host.save_checkpoint(&checkpoint(&prompt, 500, 17 << 20));
        host.share(&prompt);
        assert_eq!(hours_left(), [hours; 5]);
    }
}

#[test]
fn checkpoints_are_not_delayed_where_another_host_may_need_them_or_no_disk_wears() {
    let valkey = Valkey::start("");
    assert!(!Host::on(&valkey.url()).may_delay_checkpoints());
    let dir = tempfile::tempdir().unwrap();
    let alone = |disk| store(dir.path(), |config| config.disk = Some(disk)).may_delay_checkpoints();
    assert_eq!([alone(1 << 20), alone(0)], [true, false]);
}
