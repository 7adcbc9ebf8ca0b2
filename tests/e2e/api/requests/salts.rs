//! Tenants share nothing, so that no time to a first token tells of another's prompt.

use std::fs;
use std::path::Path;

use kvkeep_tests::{Cache, then, words};

use super::{HYBRID, MISMATCH, PLAIN, Program, prompt, serve, serve_and_store};
use crate::api::{batch, entry};

const SALT: &str = "a-tenants-secret-name";

fn is_anywhere_in(path: &Path, text: &str) -> bool {
    path.to_string_lossy().contains(text)
        || match fs::read_dir(path) {
            Ok(mut files) => files.any(|file| is_anywhere_in(&file.unwrap().path(), text)),
            Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).contains(text),
        }
}

#[test]
fn salts_share_nothing_in_any_tier_nor_through_slots_and_spills() {
    let tokens = words(1, 300);
    let strangers =
        ["other", "-"].map(|salt| format!("api salt {salt} {}", serve(1, &tokens))).concat();
    let owner = format!("api salt {SALT} {}", serve(2, &tokens));
    let tiers = ["-", "disk=0,ram=64M", "ram=64M,store-type=native"];
    for (program, hit) in [(PLAIN, 299), (HYBRID, 296)] {
        for settings in tiers {
            let start =
                format!("api attach {settings} api salt {SALT} {}", serve_and_store(0, &tokens));
            let rounds = ["", "clear 0 0 0 0", "clear 0 0 0 0 api flush -"];
            let rounds = rounds.map(|change| format!("{change} {strangers} {owner}")).concat();
            let outcome = program.request(&Cache::default(), &(start + &rounds));
            assert_eq!(
                outcome.counts("restore"),
                [0, 0, 0, hit, 0, 0, hit, 0, 0, hit],
                "{settings}"
            );
            assert_eq!(outcome.computed, 7 * 300 + 3 * (300 - hit));
        }
    }
}

#[test]
fn only_unsalted_requests_of_its_namespace_share_with_a_program_that_caches_by_itself() {
    let ours = words(1, 300);
    let theirs = words(2, 300);
    for (program, hit) in [(PLAIN, 299), (HYBRID, 296)] {
        let cache = Cache::default();
        let by_itself = |tokens| program.run_with(Some(&cache), "", &batch("decode", 0, tokens));
        by_itself(&theirs);
        let request = |settings: &str, salt: &str| {
            let both = serve(0, &theirs) + &serve_and_store(1, &ours);
            program
                .request(&cache, &format!("api attach {settings} api salt {salt} {both}"))
                .counts("restore")
        };
        assert_eq!([request("-", SALT), request("namespace=n", SALT)], [[0, 0]; 2]);
        assert_eq!([request("namespace=n", "-"), request("-", SALT)], [[0, 0], [0, hit]]);
        assert_eq!(request("-", "-"), [hit, 0]);
        assert_eq!(by_itself(&ours).computed, 300 - hit);
        assert!(!is_anywhere_in(&cache.dir(), SALT));
    }
}

#[test]
fn a_sequence_and_its_copy_keep_their_salt_until_they_are_emptied() {
    let tokens = words(1, 300);
    for program in [PLAIN, HYBRID] {
        let start = format!("api attach - api salt a {} api restore 0 feed 0 100", prompt(&tokens));
        let wrong =
            "cp 0 1 -1 -1 api salt b api restore 0 api store 0 api store 1 api salt - api store 0";
        let script = format!("{start} {wrong} {}", serve_and_store(0, &tokens));
        let outcome = program.request(&Cache::default(), &script);
        assert_eq!(outcome.results("restore"), [Ok(0), Err(MISMATCH), Ok(0)]);
        assert_eq!(
            outcome.results("store"),
            [Err(MISMATCH), Err(MISMATCH), Err(MISMATCH), Ok(300)]
        );
    }
}

#[test]
fn tenants_in_one_batch_each_compute_their_rows_and_nobody_is_promised_any() {
    let tokens = words(1, 200);
    let rows =
        |seq: usize| tokens.iter().zip(0..).map(move |(&t, at)| entry(1 << seq, at, t, at == 199));
    let both = format!("decode 400{}", String::from_iter(rows(0).chain(rows(1))));
    for program in [PLAIN, HYBRID] {
        let cache = Cache::default();
        let claims = "api salt a api restore 0 api salt b api restore 1";
        let outcome =
            program.request(&cache, &format!("api attach - {} {claims} {both}", prompt(&tokens)));
        assert_eq!((outcome.computed, cache.blocks().len(), cache.leases().len()), (400, 0, 0));
    }
}

#[test]
fn a_loaded_state_has_no_salt_until_it_is_stored_and_is_unknown_to_a_program_without_salts() {
    let tokens = words(1, 300);
    for program in [PLAIN, HYBRID] {
        let cache = Cache::default();
        let file = cache.scratch().join("state").display().to_string();
        let save =
            format!("api salt a {} save 0 0 save-file {file} 0 clear 0 0 0 0", serve(0, &tokens));
        let load =
            format!("load 0 1 load-file {file} 2 api salt - api lookup - api salt a api lookup -");
        let store = "api store 1 api salt b api store 2 api salt - api lookup -";
        let outcome = program.request(&cache, &format!("api attach - {save} {load} {store}"));
        assert_eq!((outcome.counts("lookup"), outcome.counts("store")), (vec![0; 3], vec![300; 2]));

        let blocks = cache.blocks();
        let more = format!("{} feed 1 2 load-file {file} 0 feed 0 400", prompt(&words(1, 400)));
        let by_itself = program.request(&cache, &more);
        assert_eq!((by_itself.logged("unknown origin"), cache.blocks()), (1, blocks));
    }
}

#[test]
fn a_restored_window_that_is_computed_again_keeps_its_salt() {
    let program = Program { arguments: "3072 3 unified model=swa", ..PLAIN };
    let cache = Cache::default();
    let tokens = words(1, 700);
    let save = format!("save-file {} 0", cache.scratch().join("state").display());
    let edits = [(&save[..], 700), ("rm 0 300 -1 0 rm 0 200 -1 0 feed 0 250", 250)];
    let round = |(edit, _)| {
        format!("{} {edit} api salt b api store 0 api salt a api store 0 ", serve(0, &tokens))
    };
    let start = format!("api attach - api salt a {}", serve_and_store(0, &tokens));
    let outcome = program.request(&cache, &(start + &edits.map(round).concat()));
    assert_eq!(outcome.counts("restore"), [0, 696, 696]);
    assert_eq!(outcome.results("store")[1..], edits.map(|(_, n)| [Err(MISMATCH), Ok(n)]).concat());
}

#[test]
fn why_shows_no_text_of_a_prompt_with_a_salt() {
    let prompts = [2, 3].map(|seed| serve_and_store(0, &then(&words(1, 100), seed, 100)));
    for (salt, has_text) in [("-", true), (SALT, false)] {
        let cache = Cache::default();
        for prompt in &prompts {
            PLAIN.request(&cache, &format!("api attach - api salt {salt} {prompt}"));
        }
        let miss = &cache.report("why")["misses"][0];
        assert_eq!(
            (&miss["reason"], miss["difference"].is_object()),
            (&"diverged".into(), has_text)
        );
    }
}
