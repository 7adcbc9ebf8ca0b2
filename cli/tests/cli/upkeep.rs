//! `kvkeep ls`, `verify` and `clear`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use kvkeep_engine::folder::{Folder, Label};
use kvkeep_engine::tier::{Access, Block, Tier};
use kvkeep_engine::{Key, KeyBuilder, Prefix};
use serde_json::{Value, json};

use crate::sandbox::{Finished, Sandbox, finish};

const DAY: u64 = 86_400;

/// A cache with three blocks of ten tokens for each of four roots. The last has no label.
struct Cache(Sandbox);

impl Cache {
    fn new() -> Self {
        let cache = Self(Sandbox::new());
        cache.add("/models/Qwen.gguf", "", 0);
        cache.add("/models/Qwen.gguf", "team", 10 * DAY + 60);
        cache.add("/blobs/sha256-0123", "team", 3 * DAY + 60);
        cache.add("", "", 0);
        cache
    }

    fn add(&self, path: &str, namespace: &str, age: u64) {
        let folder = Folder::open(&self.0.path("cache"), 1 << 30).unwrap();
        let root = KeyBuilder::new(path).bytes(namespace).finish();
        let label = Label {
            model_identity: Key([0; 32]),
            namespace_key: Label::key_of_namespace(namespace),
            model_path: path.into(),
            model_name: if path.contains("blobs") { "Gemma\u{1b}" } else { "Qwen Instruct" }.into(),
            namespace: namespace.into(),
            store_type: "native".into(),
            cache_type: "f16".into(),
            llama_version: "1.0 abc".into(),
            record: None,
        };
        if !path.is_empty() {
            folder.label(root, &label);
        }
        let mut prefix = Prefix::new(root);
        let tokens = &[5; 10];
        for start in [0, 10, 20] {
            prefix.extend(tokens);
            let block = Block {
                root,
                id: prefix.block_at(start),
                parent_link: Default::default(),
                tokens,
                payload: &[1; 1000],
            };
            folder.put(&block, &Access::at(SystemTime::now() - Duration::from_secs(age))).unwrap();
        }
    }

    fn run(&self, words: &str) -> Finished {
        finish(self.0.kvkeep(words).env("KVKEEP_DIR", "cache"))
    }

    fn json(&self, words: &str) -> Value {
        self.run(&format!("{words} --json")).exits(0).json()
    }

    /// The paths and sizes of all files.
    fn files(&self) -> String {
        self.0.shell("find cache ! -type d -printf '%p %s\\n' | sort")
    }

    fn blocks_at(&self, start: usize) -> Vec<PathBuf> {
        let found = self.0.shell(&format!("find cache -name '*-{start}.kv' | sort"));
        found.lines().map(|path| self.0.path(path)).collect()
    }
}

#[test]
fn a_folder_that_does_not_exist_or_is_empty_holds_nothing_and_stays_as_it_is() {
    let cache = Cache(Sandbox::new());
    for exists in [false, true] {
        assert_eq!(cache.json("ls")["entries"], json!([]));
        assert_eq!(cache.json("verify")["checked_files"], 0);
        assert_eq!(cache.json("clear")["removed_bytes"], 0);
        assert_eq!(fs::create_dir(cache.0.path("cache")).is_err(), exists);
    }
    assert_eq!(cache.0.shell("ls -A cache"), "");
    for command in ["ls", "verify", "clear"] {
        cache.run(&format!("{command} --dir /dev/null")).exits(1).says("/dev/null");
    }
}

#[test]
fn every_command_refuses_a_folder_that_is_no_cache_and_leaves_it_as_it_is() {
    let cache = Cache(Sandbox::new());
    cache.0.shell("mkdir -p cache/drafts && echo theirs > cache/drafts/2026-12-31.draft");
    let state = || cache.0.shell("find cache -printf '%p %m %s %T@\\n' | sort");
    let before = state();
    for command in
        ["ls", "stats", "top", "why", "unpin", "verify", "clear", "clear --model unknown"]
    {
        cache.run(command).exits(1).says("neither empty nor a cache").says("2026-12-31.draft");
    }
    assert!(cache.run("doctor").exits(1).stdout.contains("neither empty nor a cache"));
    assert_eq!(state(), before);
}

#[test]
fn ls_shows_models_namespaces_sizes_and_ages() {
    let cache = Cache::new();
    let entries = cache.json("ls")["entries"].as_array().unwrap().clone();
    let find = |model, namespace: Value| {
        entries.iter().find(|e| e["model"] == model && e["namespace"] == namespace).unwrap()
    };
    let old = find("Qwen.gguf", json!("team"));
    assert_eq!([&old["blocks"], &old["tokens"], &old["bytes"]], [3, 30, 3 * 1224]);
    assert_eq!(old["newest_age_s"].as_u64().unwrap() / DAY, 10);
    assert_eq!(find("unknown", Value::Null)["blocks"], 3);
    assert_eq!(entries.len(), 4);

    let text = cache.run("ls").exits(0).says_nothing().stdout;
    let row = text.lines().find(|line| line.contains("Gemma?")).expect(&text);
    let cells = Vec::from_iter(row.split_whitespace().skip(2));
    assert_eq!(cells.join(" "), "team f16 native 30 0 3.6 KiB 0 B 3d 3d");
}

#[test]
fn verify_names_each_problem_and_fails_until_it_is_repaired() {
    let cache = Cache(Sandbox::new());
    cache.add("/models/Qwen.gguf", "", 0);
    assert!(cache.run("verify --dry-run").exits(0).says_nothing().stdout.contains("all is sound"));

    let [damaged, orphan] = [10, 20].map(|start| cache.blocks_at(start).remove(0));
    let mut bytes = fs::read(&damaged).unwrap();
    bytes[1000] ^= 1;
    fs::write(&damaged, bytes).unwrap();
    let temp_file = cache.0.path("cache/drafts/1-2-1800000000000000000.draft");
    fs::write(&temp_file, "half a block").unwrap();

    let before = cache.files();
    let report = cache.run("verify --dry-run --json").exits(1).json();
    for (path, kind) in [(&damaged, "damaged"), (&orphan, "orphan"), (&temp_file, "abandoned")] {
        let mut problems = report["problems"].as_array().unwrap().iter();
        assert!(problems.any(|p| p["path"] == json!(path) && p["kind"] == kind), "{report}");
    }
    assert_eq!(cache.files(), before);
    assert!(cache.run("verify").exits(0).stdout.contains("a page's checksum is wrong"));
    assert_eq!(cache.json("verify --dry-run")["problems"], json!([]));
    assert_eq!(cache.json("stats")["blocks"], 1);
}

#[test]
fn verify_corrects_a_ledger_that_has_the_wrong_size() {
    let cache = Cache::new();
    let changed = fs::metadata(cache.0.path("cache/blocks")).unwrap().modified().unwrap();
    fs::remove_file(&cache.blocks_at(20)[0]).unwrap();
    fs::File::open(cache.0.path("cache/blocks")).unwrap().set_modified(changed).unwrap();
    assert_eq!(cache.json("verify")["problems"][0]["kind"], "miscounted");
    assert_eq!(cache.json("verify")["problems"], json!([]));
}

#[test]
fn verify_shows_its_progress_on_a_terminal() {
    use rustix::pty::{self, OpenptFlags};

    let cache = Cache::new();
    let screen =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&screen).unwrap();
    let name = pty::ptsname(&screen, Vec::new()).unwrap().into_string().unwrap();
    let terminal = fs::File::options().write(true).open(name).unwrap();
    let mut verify = cache.0.kvkeep("verify --json --dir cache");
    assert_eq!(
        finish(verify.env("TERM", "xterm").stderr(terminal)).exits(0).json()["remaining"],
        0
    );
    drop(verify);
    let mut shown = Vec::new();
    // A terminal that nobody has open ends with an error.
    let _ = std::io::Read::read_to_end(&mut fs::File::from(screen), &mut shown);
    assert!(String::from_utf8_lossy(&shown).contains("/12 files"), "{}", shown.escape_ascii());
}

#[test]
fn clear_removes_just_what_meets_all_its_options() {
    for (options, roots) in [
        ("", 4),
        ("--model Qwen.gguf", 2),
        ("--model qwen", 2),
        ("--model /models/Qwen.gguf", 2),
        ("--model /elsewhere/Qwen.gguf", 0),
        ("--model Qwe", 0),
        ("--model sha256-0123", 1),
        ("--model unknown", 1),
        ("--namespace team", 2),
        ("--namespace=", 1),
        ("--namespace team --model qwen", 1),
        ("--older-than 2d", 2),
        ("--older-than 7d", 1),
        ("--older-than 7d --namespace=", 0),
    ] {
        let cache = Cache::new();
        let before = cache.files();
        assert_eq!(
            cache.json(&format!("clear -n {options}"))["removed_blocks"],
            3 * roots,
            "{options}"
        );
        assert_eq!(cache.files(), before);
        assert_eq!(cache.json(&format!("clear {options}"))["removed_blocks"], 3 * roots);
        assert_eq!(cache.json("stats")["blocks"], 12 - 3 * roots, "{options}");
        assert_eq!(cache.json("verify --dry-run")["problems"], json!([]), "{options}");
    }
}

#[test]
fn clear_takes_an_id_and_says_what_it_could_not_match() {
    let cache = Cache::new();
    let entries = cache.json("ls")["entries"].clone();
    let id = entries.as_array().unwrap().iter().find_map(|entry| entry["id"].as_str()).unwrap();
    assert_eq!(cache.json(&format!("clear --model {id}"))["removed_blocks"], 3);
    cache.run("clear --namespace other").exits(0).says("nothing matches").says("kept 3 files");
    for wrong in ["--older-than soon", "--older-than -1d", "--model="] {
        cache.run(&format!("clear {wrong}")).exits(2).says(&wrong[..7]);
    }
}

#[test]
fn files_that_are_not_ours_stay_and_no_link_is_followed() {
    for command in ["verify", "clear"] {
        let cache = Cache::new();
        let link = &cache.blocks_at(20)[0];
        let hash = Key([1; 32]);
        let theirs = format!(
            "outside cache/thesis.tex cache/blocks/lego.kv cache/drafts/novel.draft \
             cache/leases/flat.lease cache/notes/jar.label cache/notes/{hash}.txt"
        );
        cache.0.shell(&format!("for file in {theirs}; do echo theirs > $file; done"));
        fs::remove_file(link).and_then(|()| symlink(cache.0.path("outside"), link)).unwrap();
        cache.run(command).exits(0);
        assert_eq!(cache.0.shell(&format!("cat {theirs}")), "theirs\n".repeat(7), "{command}");
        assert!(!link.is_symlink());

        cache.add("/models/Other.gguf", "", 0);
        cache.0.shell("mv cache/blocks elsewhere && ln -s ../elsewhere cache/blocks");
        let before = cache.0.shell("ls -R elsewhere");
        cache.run(command).exits(1).says("blocks is a link");
        assert_eq!(cache.0.shell("ls -R elsewhere"), before);
    }
}
