//! Images and sounds: their rows are restored, and no hit passes one that differs in anything.

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use kvkeep_tests::{Cache, Launch, Reply, Server, words};
use serde_json::{Value, json};

/// A text, in which each `@` stands for the next of the files.
#[derive(Clone)]
struct Prompt(String, Vec<Vec<u8>>);

impl Prompt {
    /// Every letter is one token.
    fn new(file: Vec<u8>) -> Self {
        Self(format!("{}@{}", "S".repeat(100), "Q".repeat(50)), vec![file])
    }

    fn then(&self, text: &str, files: &[Vec<u8>]) -> Self {
        Self(self.0.clone() + text, [&self.1, files].concat())
    }

    fn ask(&self, server: &Server) -> Reply {
        server.complete_with(&[], json!({"prompt": self.json(server)}))
    }

    fn json(&self, server: &Server) -> Value {
        let marker = server.request("/props", None)["media_marker"].clone();
        let text = self.0.replace('@', marker.as_str().unwrap());
        let files = Vec::from_iter(self.1.iter().map(|file| BASE64_STANDARD.encode(file)));
        json!({"prompt_string": text, "multimodal_data": files})
    }
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn image(seed: u64, width: usize, height: usize) -> Vec<u8> {
    [format!("P6 {width} {height} 255\n").into(), noise(seed, 3 * width * height)].concat()
}

/// A second of 16-bit samples.
fn sound(seed: u64) -> Vec<u8> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let format = words(&[16, 0x1_0001, 16_000, 32_000, 0x10_0002]);
    let (size, samples) = (words(&[32_036]), [words(&[32_000]), noise(seed, 32_000)].concat());
    [&b"RIFF"[..], &size, b"WAVEfmt ", &format, b"data", &samples].concat()
}

/// `rows` is the number that the projector makes of either file.
#[track_caller]
fn assert_hits_only_the_same(launch: &Launch, [file, other]: [Vec<u8>; 2], rows: usize) {
    let (launch, cache) = (launch.clone().args("-np 1"), Cache::default());
    let first = Prompt::new(file.clone());
    let second = first.then(&format!("R@{}", "T".repeat(30)), &[other]);
    let stock = launch.stock();
    let [cold, next_turn, warm] = [&first, &second, &second].map(|prompt| prompt.ask(&stock));
    assert!(cold.computed > 150 + rows, "the file's rows should be counted");

    let server = launch.cached(&cache);
    first.ask(&server).assert_equals(&cold);
    server.stop();
    for (computed, control) in [(next_turn.computed, &next_turn), (1, &warm)] {
        let server = launch.cached(&cache);
        let reply = second.ask(&server);
        assert_eq!(reply.computed, computed);
        reply.assert_equals(control);
        assert_eq!(server.logged("passing through"), 0);
        server.stop();
    }

    // The encoder's attention spreads the last pixel or sample over all rows.
    let mut changed = file;
    *changed.last_mut().unwrap() ^= 0x80;
    let changed = Prompt::new(changed);
    let reply = changed.ask(&launch.cached(&cache));
    assert!((rows + 50..cold.computed - 100).contains(&reply.computed), "{}", reply.computed);
    reply.assert_close_to(&changed.ask(&stock));
}

fn mrope() -> Launch {
    Launch::with_projector("rope-sections", "mrope")
}

#[test]
fn an_image_that_is_decoded_without_causal_attention() {
    let launch = Launch::with_projector("plain", "whole");
    assert_hits_only_the_same(&launch, [1, 2].map(|seed| image(seed, 96, 96)), 144);
}

#[test]
fn an_image_with_mrope_in_one_batch_or_several() {
    let images = [1, 2].map(|seed| image(seed, 160, 128));
    assert_hits_only_the_same(&mrope(), images.clone(), 320);
    let interleaved = Launch::with_projector("rope-interleaved", "mrope");
    assert_hits_only_the_same(&interleaved.args("-b 128 -ub 64 -fa off"), images, 320);
}

#[test]
fn a_sound() {
    assert_hits_only_the_same(&Launch::with_projector("plain", "audio"), [1, 2].map(sound), 750);
}

#[test]
fn an_image_is_shared_across_batch_sizes() {
    let (cache, prompt) = (Cache::default(), Prompt::new(image(1, 160, 128)));
    let server = mrope().args("-b 128").cached(&cache);
    let cold = prompt.ask(&server);
    server.stop();
    let reply = prompt.ask(&mrope().cached(&cache));
    assert_eq!(reply.computed, 1);
    reply.assert_close_to(&cold);
}

/// llama.cpp cannot free some of an M-RoPE image's cells and keep the others.
#[test]
fn damage_in_any_block_of_an_image_that_spans_batches_is_a_miss() {
    let (launch, cache) = (mrope().args("-b 128 -fa off"), Cache::default());
    let prompt = Prompt::new(image(1, 160, 128));
    let ask = || {
        let server = launch.cached(&cache);
        let reply = prompt.ask(&server);
        server.stop();
        reply
    };
    let cold = ask();
    let start_of = |path: &PathBuf| {
        let name = path.file_stem().unwrap().to_str().unwrap();
        name.split_once('-').unwrap().1.parse::<usize>().unwrap()
    };
    let image_start = start_of(&cache.blocks()[1]);
    // Inside the image's first batch, and at either end of its second.
    for row in [64, 128, 192] {
        let blocks = cache.blocks();
        let path = blocks.iter().find(|path| start_of(path) == image_start + row).unwrap();
        let mut bytes = fs::read(path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
        let replies = [ask(), ask(), ask()];
        replies.iter().for_each(|reply| reply.assert_close_to(&cold));
        assert!(replies[0].computed >= 128, "row {row}: {}", replies[0].computed);
        assert_eq!(replies[2].computed, 1, "row {row} should have been replaced");
    }
}

#[test]
fn a_slot_that_drops_its_image_or_returns_from_the_servers_ram_cache_goes_on_being_stored() {
    let (launch, cache) = (mrope().args("-np 1 --cache-ram 100 -fa off"), Cache::default());
    let first = Prompt::new(image(1, 160, 128));
    let (next_turn, other_image) =
        (first.then(&"T".repeat(300), &[]), Prompt::new(image(2, 64, 96)));
    let server = launch.cached(&cache);
    first.ask(&server);
    Prompt("U".repeat(200), Vec::new()).ask(&server);
    // The image's rows now have to come from the cells that the state is loaded into.
    server.complete(&words(1, 50));
    cache.blocks().iter().for_each(|block| fs::remove_file(block).unwrap());
    let reply = next_turn.ask(&server);
    assert!(reply.json["timings"]["cache_n"].as_u64() > Some(470), "the server's cache should hit");
    other_image.ask(&server);
    assert_eq!(server.logged("passing through"), 0);
    server.stop();

    let (server, stock) = (launch.cached(&cache), launch.stock());
    for prompt in [next_turn, other_image] {
        let reply = prompt.ask(&server);
        assert_eq!(reply.computed, 1);
        reply.assert_close_to(&prompt.ask(&stock));
    }
}

#[test]
fn on_a_model_with_checkpoints_the_text_before_an_image_hits_and_the_rest_passes_through() {
    for (model, projector) in [("hybrid", "mrope"), ("swa", "whole")] {
        let launch = Launch::with_projector(model, projector).args("-np 1 -fa off");
        let (cache, stock) = (Cache::default(), launch.stock());
        let saved = [1, 1, 2].map(|seed| {
            let (server, prompt) = (launch.cached(&cache), Prompt::new(image(seed, 96, 96)));
            let (reply, control) = (prompt.ask(&server), prompt.ask(&launch.stock()));
            reply.assert_close_to(&control);
            let next = prompt.then("more", &[]);
            next.ask(&server).assert_close_to(&next.ask(&stock));
            server.stop();
            control.computed - reply.computed
        });
        assert!(saved[0] == 0 && (100..125).contains(&saved[2]), "{model}: {saved:?}");
    }
}
