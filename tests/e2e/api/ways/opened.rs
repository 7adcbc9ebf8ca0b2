//! Programs that get their llama.cpp with `dlopen`.

use std::path::Path;
use std::process::Command;

use kvkeep_tests::{Cache, build_dir, compile, dependency, succeed, words};

use super::super::{NEW, batch, link};
use super::{DECODE, assert_restores, assert_sees_every_call, twice};

const LAZY: u32 = 1;
pub const NOW: u32 = 2;
const DEEPBIND: u32 = 8;
const GLOBAL: u32 = 0x100;

/// A host that opens the script's interpreter as a library on the llama.cpp in `prefix`.
pub fn open(prefix: &Path, flags: u32, start: impl Fn(&Path) -> Command) -> Command {
    let own = ["-shared", "-fPIC", "-lm", "-DHAS_PROCESS"].map(String::from);
    let name = format!("script-on-{}.so", prefix.file_name().unwrap().display());
    let mut linked = [&link(&prefix.join("lib"), "llama")[..], &own].concat();
    // This path serves libllama's own dependencies too.
    linked.push("-Wl,--disable-new-dtags".into());
    let mut command = start(&compile("open", "open", NEW, &["-ldl".into()]));
    command.env("PLUGIN", compile("script", &name, NEW, &linked));
    command.env("OPEN_FLAGS", flags.to_string());
    command
}

#[test]
fn a_plugin_hits_however_it_is_opened() {
    let llama = dependency(NEW);
    assert_sees_every_call(&|cache| open(&llama, NOW, |host| cache.run("", host)));
    for flags in [LAZY, LAZY | GLOBAL] {
        assert_restores(&|cache| open(&llama, flags, |host| cache.run("", host)));
    }
}

#[test]
fn a_libllama_that_has_ggml_inside_it_hits() {
    let prefix = build_dir("one-library");
    let script = "mkdir lib && c++ -shared -fopenmp -o lib/libllama.so -Wl,--whole-archive \
                  $STATIC/lib/*.a -Wl,--no-whole-archive";
    let mut shell = Command::new("sh");
    succeed(
        shell.current_dir(&prefix).args(["-c", script]).env("STATIC", dependency("llama-static")),
    );
    assert_restores(&|cache| open(&prefix, NOW, |host| cache.run("", host)));
}

/// No preload can count its tokens, so the log has to do.
#[test]
fn a_plugin_that_prefers_its_own_libraries_hits() {
    let script = batch("decode", 0, &words(1, 300));
    for flags in [NOW | DEEPBIND, LAZY | DEEPBIND] {
        let start = |cache: &Cache| open(&dependency(NEW), flags, |host| cache.run("", host));
        let [_, second] = twice(&start, DECODE, &script);
        assert_eq!(second.logged("restored 299 of 300"), 1, "{:?}", second.lines);
    }
}
