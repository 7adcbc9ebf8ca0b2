//! The main job in the newest llama-server: each kind of memory on each back end, with unified and
//! per-slot KV and with flash attention on and off. The GPU bundle runs the ignored tests.

use kvkeep_tests::{Cache, Launch, Reply, RpcServer, Server, Token, preload, then, words};
use serde_json::json;

/// With batches of 64, a window's ring has 256 cells. This wraps it.
const PROMPT: usize = 330;
const NEXT_TURN: usize = 70;
const QUESTION: usize = 10;
/// A neighbour generates for as long as the prompt takes.
const REPLY: usize = 8;
const NEIGHBOUR: usize = 20;
/// The most tokens by which a checkpoint lies before the end of what a prompt shares.
const SLACK: usize = 4;
/// The most by which another order of summing in f16 changes a log-probability.
const NOISE: f64 = 0.05;

/// Sends prompts in one request, so that they share their batches. Also returns how many of their
/// tokens were computed.
fn together<const N: usize>(server: &Server, prompts: [&[Token]; N]) -> ([Reply; N], usize) {
    let request = Server::completion(json!(prompts[..]), json!({"n_predict": REPLY}));
    let before = server.counted();
    let answer = server.request("/completion", Some(&request));
    let computed = server.counted() - before - N * (REPLY - 1);
    (std::array::from_fn(|index| Reply::new(answer[index].clone(), 0)), computed)
}

/// Compares two replies for as long as they have drawn the same tokens.
#[track_caller]
fn assert_agree(ours: &[Reply], stock: &[Reply], case: &str) {
    for (index, (ours, stock)) in ours.iter().zip(stock).enumerate() {
        let same = ours.tokens.iter().zip(&stock.tokens).take_while(|(a, b)| a == b).count();
        for step in 0..REPLY.min(same + 1) {
            let distance = ours.distance_at(step, stock);
            assert!(distance < NOISE, "{case}: reply {index} is off by {distance} at step {step}");
        }
    }
}

#[track_caller]
fn assert_caches(server: &Server, back_end: &str, case: &str) {
    let lines = server.lines();
    let is_usual = |line: &String| {
        let starts = ["caching in", "restored", "the ram pool", "compacted the ram pool"];
        starts.iter().any(|start| line.starts_with(start))
    };
    assert!(lines.iter().all(is_usual) && server.logged("caching in") == 1, "{case}: {lines:?}");
    let movers = [server.logged("moved by"), server.logged(&format!("moved by {back_end}"))];
    assert_eq!(movers[0], movers[1], "{case}: {lines:?}");
}

/// Returns the log of the process that has restored.
fn check_case(launch: &Launch, back_end: &str, case: &str) -> String {
    let prompt = words(1, PROMPT);
    let neighbours = [2, 3, 4].map(|seed| words(seed, NEIGHBOUR));
    // It ends as the prompt does, and so shows what wrong rows would cost.
    let control = [&words(5, NEIGHBOUR), &prompt[PROMPT - SLACK..]].concat();

    let stock = launch.stock();
    let (first, _) = together(&stock, [&neighbours[0], &prompt]);
    let (others, _) = together(&stock, [&control, &words(6, NEIGHBOUR)]);
    let turn = then(&[&prompt[..], &first[1].tokens].concat(), 7, NEXT_TURN);
    let (second, _) = together(&stock, [&neighbours[1], &turn]);
    let question = then(&turn, 8, QUESTION);
    let (third, _) = together(&stock, [&neighbours[2], &question]);
    drop(stock);
    let wrong = others[0].distance(&first[1]);
    assert!(wrong > 4.0 * NOISE, "{case}: a wrong prefix is only off by {wrong}");

    let cache = Cache::default();
    let server = launch.cached(&cache);
    assert_agree(&together(&server, [&neighbours[0], &prompt]).0, &first, case);
    // Both slots go to the server's RAM cache, and the prompt comes back from there.
    assert_agree(&together(&server, [&control, &words(6, NEIGHBOUR)]).0, &others, case);
    let (replies, computed) = together(&server, [&neighbours[1], &turn]);
    assert_agree(&replies, &second, case);
    assert!(computed <= NEIGHBOUR + SLACK + REPLY + NEXT_TURN, "{case}: {computed} after a swap");
    assert_eq!(server.logged("restored"), 0, "{case}: the server has not swapped");
    assert_caches(&server, back_end, case);
    server.stop();

    let server = launch.cached(&cache);
    let (replies, computed) = together(&server, [&neighbours[2], &question]);
    assert_agree(&replies, &third, case);
    assert!(computed <= NEIGHBOUR + SLACK + QUESTION, "{case}: {computed} after a restart");
    assert_caches(&server, back_end, case);
    let log = server.log();
    server.stop();
    log
}

fn check_settings(launch: &Launch, back_end: &str) -> Vec<String> {
    let launch = launch.clone().args("-c 1024 -b 64 -ub 64 -np 2 --cache-ram 256 --no-warmup");
    let cases = ["-kvu -fa on", "-kvu -fa off", "-no-kvu -fa on", "-no-kvu -fa off"];
    Vec::from(cases.map(|case| check_case(&launch.clone().args(case), back_end, case)))
}

fn on_cpu(model: &str) {
    check_settings(&Launch::new(model).args("-dev none"), "avx2");
}

fn on_rpc(model: &str) {
    let device = RpcServer::start();
    check_settings(&device.serving(Launch::new(model)), "ggml");
}

fn on_vulkan(model: &str) {
    check_settings(&Launch::new(model).args("-ngl 99").on_vulkan(), "ggml");
}

fn on_stand_in(model: &str) {
    let launch = Launch::new(model).preload(kvkeep_stand_in::shim());
    check_settings(&launch.env("LD_LIBRARY_PATH", kvkeep_stand_in::driver_dir()), "cuda");
}

fn on_cuda(model: &str) {
    let launch = Launch::new(model).args("-dev CUDA0 -ngl 99");
    let logs = check_settings(&launch.preload(&preload("count_cuda_graphs")), "cuda");
    assert!(logs.iter().any(|log| log.contains("a CUDA graph was launched")));
}

macro_rules! table {
    ($($kind:ident: $model:literal;)*) => {$(
        mod $kind {
            #[test]
            fn on_cpu() {
                super::on_cpu($model);
            }

            #[test]
            fn on_rpc() {
                super::on_rpc($model);
            }

            #[test]
            fn on_vulkan() {
                super::on_vulkan($model);
            }

            #[test]
            fn on_stand_in() {
                super::on_stand_in($model);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_cuda() {
                super::on_cuda($model);
            }
        }
    )*};
}

table! {
    full_attention: "plain";
    latent_attention: "mla";
    sliding_window: "swa";
    window_in_every_layer: "all-swa";
    hybrid: "hybrid";
    hybrid_with_a_window: "hybrid-swa";
    recurrent: "recurrent";
}
