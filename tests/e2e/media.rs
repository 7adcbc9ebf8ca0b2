//! Images and sounds: their rows are restored, and no hit passes one that differs in anything.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use kvkeep_tests::{Cache, Launch, Reply, Server, words};
use serde_json::{Value, json};

use crate::counts::assert_counts_truly;
use crate::shifted::SHIFTED;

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
    let size = words(&[32_036]);
    let samples = [words(&[32_000]), noise(seed, 32_000)].concat();
    [&b"RIFF"[..], &size, b"WAVEfmt ", &format, b"data", &samples].concat()
}

/// `rows` is the number that the projector makes of either file.
#[track_caller]
fn assert_hits_only_the_same(launch: &Launch, [file, other]: [Vec<u8>; 2], rows: usize) {
    let launch = launch.clone().args("-np 1");
    let cache = Cache::default();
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
        assert_counts_truly(&reply);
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
    let cache = Cache::default();
    let prompt = Prompt::new(image(1, 160, 128));
    let server = mrope().args("-b 128").cached(&cache);
    let cold = prompt.ask(&server);
    server.stop();
    let reply = prompt.ask(&mrope().cached(&cache));
    assert_eq!(reply.computed, 1);
    reply.assert_close_to(&cold);
}

fn start_of(block: &Path) -> usize {
    let name = block.file_stem().unwrap().to_str().unwrap();
    name.split_once('-').unwrap().1.parse().unwrap()
}

fn damage(block: &Path) {
    let mut bytes = fs::read(block).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(block, bytes).unwrap();
}

/// llama.cpp cannot free some of an M-RoPE image's cells and keep the others.
#[test]
fn damage_in_any_block_of_an_image_that_spans_batches_is_a_miss() {
    let launch = mrope().args("-b 128 -fa off");
    let cache = Cache::default();
    let prompt = Prompt::new(image(1, 160, 128));
    let ask = || {
        let server = launch.cached(&cache);
        let reply = prompt.ask(&server);
        server.stop();
        reply
    };
    let cold = ask();
    let image_start = start_of(&cache.blocks()[1]);
    // Inside the image's first batch, and at either end of its second.
    for row in [64, 128, 192] {
        let blocks = cache.blocks();
        let path = blocks.iter().find(|path| start_of(path) == image_start + row).unwrap();
        damage(path);
        let replies = [ask(), ask(), ask()];
        replies.iter().for_each(|reply| reply.assert_close_to(&cold));
        assert!(replies[0].computed >= 128, "row {row}: {}", replies[0].computed);
        assert_eq!(replies[2].computed, 1, "row {row} should have been replaced");
    }
}

#[test]
fn a_slot_that_drops_its_image_or_returns_from_the_servers_ram_cache_goes_on_being_stored() {
    let launch = mrope().args("-np 1 --cache-ram 100 -fa off");
    let cache = Cache::default();
    let first = Prompt::new(image(1, 160, 128));
    let next_turn = first.then(&"T".repeat(300), &[]);
    let other_image = Prompt::new(image(2, 64, 96));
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

    let server = launch.cached(&cache);
    let stock = launch.stock();
    for prompt in [next_turn, other_image] {
        let reply = prompt.ask(&server);
        assert_eq!(reply.computed, 1);
        reply.assert_close_to(&prompt.ask(&stock));
    }
}

/// A window with images that are not causal, and recurrent state with M-RoPE images of two batches.
fn with_checkpoints() -> [Launch; 2] {
    [("swa", "whole", 256), ("hybrid", "mrope", 128)].map(|(model, projector, batch)| {
        Launch::with_projector(model, projector).args(&format!("-np 1 -fa off -b {batch}"))
    })
}

/// The rows of each of these prompts' images.
const IMAGE_ROWS: usize = 144;

/// A prompt with an image, and its next turn with another.
fn two_turns() -> [Prompt; 2] {
    let first = Prompt::new(image(1, 96, 96));
    [first.clone(), first.then(&format!("R@{}", "T".repeat(30)), &[image(2, 96, 96)])]
}

/// What a new server computes of a prompt, which it has to answer as `stock` does.
#[track_caller]
fn after_restart(launch: &Launch, cache: &Cache, stock: &Server, prompt: &Prompt) -> usize {
    let server = launch.cached(cache);
    let reply = prompt.ask(&server);
    reply.assert_close_to(&prompt.ask(stock));
    assert_eq!(server.logged("passing through") + server.logged("kvkeep: warning"), 0);
    server.stop();
    reply.computed
}

#[test]
fn with_checkpoints_a_conversation_hits_past_its_images_and_up_to_a_changed_one() {
    for launch in with_checkpoints() {
        let cache = Cache::default();
        let stock = launch.stock();
        let [first, second] = two_turns();
        let ask = |prompt| after_restart(&launch, &cache, &stock, prompt);
        let cold = [&first, &second].map(|prompt| prompt.ask(&launch.stock()).computed);
        let computed = [&first, &first, &second, &second].map(ask);
        assert_eq!(computed, [cold[0], 4, cold[1] - cold[0] + 4, 4]);

        let changed = [1, 0].map(|index| {
            let mut changed = second.clone();
            *changed.1[index].last_mut().unwrap() ^= 0x80;
            changed
        });
        assert_eq!(ask(&changed[0]), computed[2]);
        assert!(ask(&changed[1]) >= cold[1] - cold[0] + IMAGE_ROWS + 50);
    }
}

#[test]
fn deferred_images_are_computed_if_their_checkpoints_are_lost() {
    for launch in with_checkpoints() {
        let cache = Cache::default();
        let stock = launch.stock();
        let [_, prompt] = two_turns();
        let cold = after_restart(&launch, &cache, &stock, &prompt);
        cache.checkpoints().iter().for_each(|path| fs::remove_file(path).unwrap());
        let computed = [(); 2].map(|()| after_restart(&launch, &cache, &stock, &prompt));
        assert_eq!(computed, [cold, 4]);
    }
}

#[test]
fn deferred_tokens_are_computed_if_a_block_inside_their_image_is_damaged() {
    for launch in with_checkpoints() {
        let cache = Cache::default();
        let stock = launch.stock();
        let [prompt, _] = two_turns();
        let cold = after_restart(&launch, &cache, &stock, &prompt);
        // The image begins some 20 rows behind the first 100 letters.
        damage(cache.blocks().iter().rfind(|block| start_of(block) <= 200).unwrap());
        let server = launch.cached(&cache);
        let reply = prompt.ask(&server);
        reply.assert_close_to(&prompt.ask(&stock));
        assert_eq!(reply.computed, cold);
        server.stop();
        assert_eq!(after_restart(&launch, &cache, &stock, &prompt), 4);
    }
}

/// The server rolls back to a placeholder, or further than a restored window reaches.
#[test]
fn a_restored_conversation_with_images_can_be_edited_when_the_folder_is_gone() {
    for launch in with_checkpoints() {
        let cache = Cache::default();
        let stock = launch.stock();
        let [first, second] = two_turns();
        let long = second.then(&"U".repeat(300), &[]);
        after_restart(&launch, &cache, &stock, &long);
        let server = launch.cached_with(&cache, "--ram 0");
        assert_eq!(long.ask(&server).computed, 4);
        fs::remove_dir_all(cache.dir()).unwrap();
        for prompt in [second.then(&"U".repeat(290), &[]), first.then("more", &[]), second] {
            prompt.ask(&server).assert_close_to(&prompt.ask(&stock));
        }
    }
}

#[test]
fn a_checkpoint_that_is_due_inside_an_image_is_taken_behind_it() {
    for launch in with_checkpoints() {
        let cache = Cache::default();
        let stock = launch.stock();
        let server = launch.cached(&cache);
        let prompt = |text: &str| Prompt(text.into(), Vec::new());
        prompt("A model is examined at its first batch.").ask(&server);
        let before = prompt(&"S".repeat(server.checkpoint_interval() - IMAGE_ROWS / 2));
        let shared = before.then(&format!("@{}", "Q".repeat(100)), &[image(1, 96, 96)]);
        shared.then(&"T".repeat(100), &[]).ask(&server);
        server.stop();
        let computed = after_restart(&launch, &cache, &stock, &shared.then("more", &[]));
        assert!((100..125).contains(&computed), "{computed}");
    }
}

#[test]
fn with_checkpoints_chats_with_images_take_turns_in_slots_and_in_the_servers_ram_cache() {
    let settings = ["--cache-ram 100", "-np 2 --swa-full", "-np 2 --kv-unified -ub 256"];
    for (launch, setting) in with_checkpoints().iter().flat_map(|l| settings.map(|s| (l, s))) {
        let launch = launch.clone().args(setting);
        let cache = Cache::default();
        let server = launch.cached(&cache);
        let stock = launch.stock();
        let [first, second] = two_turns();
        let other = Prompt(
            format!("{}@@UUUUUUUU", "V".repeat(300)),
            [3, 4].map(|n| image(n, 96, 96)).into(),
        );
        for prompt in [&first, &other, &second] {
            prompt.ask(&server).assert_close_to(&prompt.ask(&stock));
        }
        assert_eq!(server.logged("passing through"), 0, "{setting}");
        server.stop();
        let server = launch.cached(&cache);
        for prompt in [&second, &other] {
            let reply = prompt.ask(&server);
            reply.assert_close_to(&prompt.ask(&stock));
            assert!(reply.computed <= 4, "{setting}: {}", reply.computed);
        }
    }
}

#[test]
fn text_is_shifted_behind_the_same_image_and_behind_no_other() {
    let mut random = fastrand::Rng::with_seed(1);
    let text = String::from_iter((0..300).map(|_| random.uppercase()));
    let prompt = |seed, line: &str| Prompt(format!("S@{line}{text}"), vec![image(seed, 160, 128)]);
    let launch = Launch::with_projector("rope-single-sections", "mrope").args("-np 1");
    let cache = Cache::default();
    let server = launch.cached_with(&cache, SHIFTED);
    prompt(1, "1").ask(&server);
    let stock = launch.stock();
    for changed in [prompt(1, &"2".repeat(20)), prompt(2, "1")] {
        changed.ask(&server).assert_close_to(&changed.ask(&stock));
        assert_eq!([server.logged("shifted 252 more"), server.logged("restored")], [1, 1]);
    }
}
