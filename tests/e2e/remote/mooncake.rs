//! Servers that share through a real Mooncake, each with a bridge beside it.

use std::fs;
use std::process::Command;

use kvkeep_tests::{
    Cache, Launch, Mooncake, Signal, dependency, library_dir, model, preload, then, wait_until,
    words,
};

use super::{assert_resumes, assert_shares, sharing};

fn launch(model: &str) -> Launch {
    Launch::new(model).env("PATH", Mooncake::path())
}

#[test]
fn rows_and_checkpoints_outlive_their_host_where_another_process_holds_them() {
    let mooncake = Mooncake::start();
    let options = sharing(&mooncake.url(), "--mooncake-memory 0");
    assert_shares(&launch("plain"), [&options; 2], &Cache::default()).stop();
    assert_resumes(
        &launch("hybrid").args("-b 256 -fa off"),
        &options,
        &[(); 2].map(|()| Cache::default()),
    );
    wait_until("end its bridge", || mooncake.bridges().is_empty());
}

#[test]
fn by_default_hosts_hold_the_values_and_one_that_is_killed_leaves_nothing_behind() {
    let mooncake = Mooncake::master("--client_ttl=3600");
    let caches = [(); 2].map(|()| Cache::default());
    let shared = words(1, 700);
    let first = launch("plain").cached_with(&caches[0], &sharing(&mooncake.url(), ""));
    first.complete(&shared);
    wait_until("share", || mooncake.keys("kv").len() >= 3);

    // This one is preloaded without the command, in a folder with modules that must not be imported.
    for module in ["mooncake", "socket"] {
        fs::write(caches[1].scratch().join(format!("{module}.py")), "raise SystemExit").unwrap();
    }
    let library = library_dir().join("libkvkeep.so");
    let preloaded = Launch::bare(&model("plain"))
        .env("PATH", Mooncake::path())
        .preload(&library)
        .preload(&preload("count"));
    let second = preloaded.start(|server| {
        let mut command = Command::new(server);
        command.current_dir(caches[1].scratch()).env("KVKEEP_DIR", caches[1].dir());
        command.env("KVKEEP_REMOTE", mooncake.url()).env("KVKEEP_REMOTE_DEADLINE", "10m");
        command
    });
    assert_eq!((second.complete(&then(&shared, 2, 9)).computed, second.logged("warning")), (9, 0));
    let maps = |pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let bridges = Vec::from_iter(mooncake.bridges().iter().map(|pid| maps(pid.as_raw_pid())));
    assert!(bridges.len() == 2 && bridges.iter().all(|maps| !maps.contains("libkvkeep")));

    mooncake.signal_bridges(Signal::STOP);
    drop([first, second]);
    wait_until("end its bridge", || mooncake.bridges().is_empty());
    assert_eq!(mooncake.keys("kv").len(), 0);
}

#[test]
fn a_missing_wheel_or_a_master_that_is_down_frozen_or_without_memory_gets_one_warning() {
    let [mut down, frozen, empty] = [(); 3].map(|()| Mooncake::master(""));
    down.kill();
    frozen.signal_master(Signal::STOP);
    let without_wheel = Launch::new("plain").env("PATH", dependency("venv/bin"));
    for (launch, options, why) in [
        (without_wheel, sharing(&down.url(), ""), "pip install --upgrade mooncake-transfer-engine"),
        (launch("plain"), sharing(&down.url(), ""), "refused"),
        (launch("plain"), format!("--remote {}", frozen.url()), "missed the deadline"),
        (launch("plain"), sharing(&empty.url(), "--mooncake-memory 0"), "it is full"),
    ] {
        let warnings = super::faults::warnings_of(&launch, &options);
        assert!(matches!(&warnings[..], [only] if only.contains(why)), "{warnings:?}");
    }
    wait_until("end its bridge", || {
        [&down, &frozen, &empty].iter().all(|it| it.bridges().is_empty())
    });
}
