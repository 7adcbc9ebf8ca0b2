//! The CUDA back end under llama-server, on the stand-in driver. This shows nothing about speed.

use std::fs;

use kvkeep_tests::{Cache, Launch, preload, words};
use serde_json::json;

use crate::assert_restores_like_a_warm_slot;

/// A server whose KV cache seems to be on a GPU.
pub fn on_a_gpu(model: &str) -> Launch {
    on_the_stand_in(Launch::new(model))
}

pub fn on_the_stand_in(launch: Launch) -> Launch {
    let launch = launch.preload(kvkeep_stand_in::shim());
    launch.env("LD_LIBRARY_PATH", kvkeep_stand_in::driver_dir())
}

#[test]
fn the_kernels_restore_like_a_warm_slot() {
    for (model, arguments) in [
        ("plain", "-fa on -b 256"),
        ("plain", "-fa off -np 3"),
        ("mla", "-fa on -ctk q8_0 -ctv q8_0"),
    ] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let launch = on_a_gpu(model).args(arguments).env("STAND_IN_LAUNCH_LOG", log.path());
        let server = assert_restores_like_a_warm_slot(&launch, 700);
        assert_eq!((server.logged("moved by cuda"), server.logged("warning")), (1, 0));
        // Each of two processes tests itself with one launch either way; three blocks were moved.
        let launches = fs::read_to_string(log.path()).unwrap();
        assert!(["gather", "scatter"].iter().all(|name| launches.matches(name).count() >= 2 + 3));
    }
}

#[test]
fn rows_from_the_folder_reach_the_ram_pool_without_a_gather() {
    let cache = Cache::default();
    let prompt = words(1, 2000);
    let log = tempfile::NamedTempFile::new().unwrap();
    let launch = on_a_gpu("plain").args("-np 1").env("STAND_IN_LAUNCH_LOG", log.path());
    crate::fill(&Launch::new("plain"), &cache, &[&prompt]);
    let control = Launch::new("plain").stock().complete(&prompt);
    let gathers = || fs::read_to_string(log.path()).unwrap().matches("gather").count();
    let server = launch.cached(&cache);
    server.complete(&words(2, 2));
    let before = gathers();
    for tier in ["from disk in", "from ram in"] {
        server.complete(&prompt).assert_close_to(&control);
        assert_eq!(server.logged(tier), 1);
        server.complete(&words(2, 2));
    }
    server.stop();
    // The prompt has eight blocks. Only the two short prompts are new.
    assert!(gathers() - before < 8, "{}", gathers() - before);
}

#[test]
fn kernels_that_are_wrong_or_cannot_run_give_way_to_ggml() {
    for fault in ["corrupt", "oom"] {
        let launch = on_a_gpu("plain").args("-fa off -np 2").env("STAND_IN_FAULT", fault);
        let server = assert_restores_like_a_warm_slot(&launch, 700);
        assert_eq!(server.logged("moved by ggml"), 1, "{fault}");
    }
}

#[test]
fn rows_from_a_gpu_serve_a_cpu() {
    let cache = Cache::default();
    let prompt = words(1, 300);
    crate::fill(&on_a_gpu("plain").args("-fa off"), &cache, &[&prompt]);
    let reply = Launch::new("plain").cached(&cache).complete(&prompt);
    assert_eq!(reply.computed, 1);
    reply.assert_close_to(&Launch::new("plain").stock().complete(&prompt));
}

#[test]
fn a_batch_is_saved_once_the_next_is_under_way_by_a_writer_that_does_not_spin() {
    const TOKEN_BYTES: u64 = 1536;
    let cache = Cache::default();
    let waits = cache.scratch().join("waits");
    let launch = on_a_gpu("plain").args("-b 256 -np 1").preload(&preload("hold"));
    let mut server = launch.env("STAND_IN_WAIT_LOG", &waits).cached(&cache);
    server.complete(&words(2, 5));

    // It stays inside its third batch, so the sequence is not idle.
    server.hold_at(600);
    let _request = crate::visibility::send(&server, &words(1, 1000), json!({}));
    server.wait_until("save", |_| cache.stat("disk_bytes") > 256 * TOKEN_BYTES);
    let waits = fs::read_to_string(waits).unwrap();
    assert!(waits.contains("kvkeep-writer sleeps") && !waits.contains("kvkeep-writer spins"));
    server.release();
}

#[test]
fn a_prefill_that_nobody_waits_for_is_still_published() {
    crate::visibility::assert_a_retry_resumes(on_a_gpu("smollm2"));
}

#[test]
fn a_reply_is_published_during_a_long_prefill_also_where_ggml_moves_the_rows() {
    let launch = on_a_gpu("plain").env("STAND_IN_FAULT", "oom");
    crate::visibility::assert_published_during_a_prefill(launch);
}
