//! The time to the first token of a restored prompt, beside a slot that already holds its prefix.

use kvkeep_tests::{Cache, Launch, model, then, words};
use serde_json::json;

use crate::{launch, median, restore_ms, timed};

const PAIRS: u64 = 15;
/// A prompt's checkpoint lies this far before its end.
const PROMPT_TAIL: usize = 4;

pub fn run() {
    const PREFIX: usize = 4000;
    print_heading(PREFIX);
    for arguments in ["-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0"] {
        measure(&format!("`{arguments}`"), &launch(arguments).args("-c 4352"), PREFIX, 0, &[12, 1]);
    }
}

/// The same on hybrid models with an MTP head.
pub fn with_draft_heads() {
    const PREFIX: usize = 1500;
    print_heading(PREFIX);
    for name in ["conversation", "draft-hybrid"] {
        let launch = launch("--spec-type draft-mtp").model(&model(name));
        measure(&format!("`{name}.gguf`"), &launch, PREFIX, PROMPT_TAIL, &[100, 12]);
    }
}

fn print_heading(prefix: usize) {
    println!(
        "\nTime to the first token behind {prefix} shared tokens (medians of {PAIRS} pairs)\n"
    );
    println!("| Server | Own tokens | Warm slot, ms | Restored, ms | Of that, restoring | Ratio |");
    println!("|---|---|---|---|---|---|");
}

/// The first prompt has `tail` tokens behind the prefix.
fn measure(name: &str, launch: &Launch, shared: usize, tail: usize, own_tokens: &[usize]) {
    let cache = Cache::default();
    let prefix = words(0, shared);
    let first_prompt = then(&prefix, 1000, tail);
    let first = launch.cached(&cache);
    first.complete_with(&first_prompt, json!({"n_predict": 1}));
    first.stop();
    let stock = launch.stock();
    let cached = launch.cached(&cache);
    stock.complete_with(&first_prompt, json!({"n_predict": 1}));

    for (round, &own) in (0..).zip(own_tokens) {
        let pairs = Vec::from_iter((1..=PAIRS).map(|pair| {
            let prompt = then(&prefix, round * PAIRS + pair, own);
            let (reply, warm) = timed(&stock, &prompt, json!({"n_predict": 1}));
            assert_eq!(reply.json["timings"]["prompt_n"], own);
            // Another first token leaves the slot nothing to reuse.
            cached.complete_with(&words(1, 1), json!({"n_predict": 1}));
            let (_, restored) = timed(&cached, &prompt, json!({"n_predict": 1}));
            [warm, restored, restore_ms(&cached, shared), restored / warm]
        }));
        let [warm, restored, restoring, ratio] =
            [0, 1, 2, 3].map(|column| median(pairs.iter().map(|pair| pair[column])));
        println!("| {name} | {own} | {warm:.1} | {restored:.1} | {restoring:.1} | {ratio:.3} |");
    }
}
