//! An unmodified llama.cpp tree that is configured with `share/kvkeep/llama.cmake`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kvkeep_tests::{Cache, build_dir, cmake, compile, installed, succeed, words};

use super::super::{NEW, batch, link};
use super::linked::assert_example_restores;
use super::opened::{NOW, open};
use super::{
    DECODE, assert_restores, assert_sees_every_call, build, project, tree, with_variables,
};

const INCLUDE: &str = "CMAKE_PROJECT_llama.cpp_INCLUDE";

fn our_file() -> PathBuf {
    installed().join("share/kvkeep/llama.cmake")
}

/// Installs a build and removes it. Returns the prefix, and a program built on that.
fn install(name: &str, built: &Path, shared: &str) -> (PathBuf, PathBuf) {
    let prefix = build_dir(&format!("{name}-prefix"));
    succeed(cmake().arg("--install").arg(built).arg("--prefix").arg(&prefix));
    fs::remove_dir_all(built).unwrap();
    let definitions = [("CMAKE_PREFIX_PATH", &prefix as _), ("BUILD_SHARED_LIBS", &shared as _)];
    let program = build(&format!("{name}-user"), &project(), &definitions).join("script");
    (prefix, program)
}

/// The private hooks work as under a preload, and `kvkeep run` on top adds nothing.
fn assert_is_complete(program: &Path) {
    let caches = [(); 2].map(|()| Cache::default());
    for command in [with_variables(program, &caches[0]), caches[1].run("", program)] {
        let outcome = DECODE.run_as(command, &prompt());
        assert_eq!((outcome.lines.len(), outcome.logged("caching")), (1, 1), "{:?}", outcome.lines);
    }
    assert_restores(&|cache| cache.run("", program));

    let report = succeed(caches[0].kvkeep("doctor").arg("--").arg(program));
    assert!(report.contains("has kvkeep built in") && report.contains("will attach"), "{report}");
}

fn prompt() -> String {
    batch("decode", 0, &words(1, 300))
}

#[test]
fn a_static_tree_caches_as_a_subdirectory_through_common_and_once_installed() {
    let definitions = [
        (INCLUDE, &our_file() as _),
        ("TREE", &tree() as _),
        ("BUILD_SHARED_LIBS", &"OFF" as _),
        ("LLAMA_BUILD_COMMON", &"ON" as _),
    ];
    let built = build("static-tree", &project(), &definitions);
    assert_sees_every_call(&|cache| with_variables(&built.join("script"), cache));
    assert_restores(&|cache| with_variables(&built.join("script-on-common"), cache));
    assert_is_complete(&built.join("script"));

    // This tree has no commit, and yet two of its programs share their rows.
    let cache = Cache::default();
    DECODE.run_as(with_variables(&built.join("script-on-common"), &cache), &prompt());
    let (prefix, program) = install("static-tree", &built, "OFF");
    assert_eq!(DECODE.run_as(with_variables(&program, &cache), &prompt()).computed, 1);
    let other_build = DECODE.run(Some(&cache), &prompt());
    assert!(other_build.lines.iter().any(|line| line.starts_with("another llama.cpp's rows")));
    assert_restores(&|cache| with_variables(&program, cache));

    let prefixes = format!("{};{}", installed().display(), prefix.display());
    let definitions =
        [("CMAKE_PREFIX_PATH", &prefixes as _), ("KVKEEP_TARGET", &"kvkeep::kvkeep" as _)];
    let example = build("static-tree-example", &project(), &definitions).join("example-reversed");
    assert_example_restores(&|cache| with_variables(&example, cache));
}

#[test]
fn a_shared_tree_caches_in_its_build_folder_once_installed_and_under_dlopen() {
    let definitions = [(INCLUDE, &our_file() as _), ("BUILD_SHARED_LIBS", &"ON" as _)];
    let built = build("shared-tree", &tree(), &definitions);
    let flags = [&link(&built.join("bin"), "llama")[..], &["-lm".into(), "-DHAS_PROCESS".into()]];
    let program = compile("script", "script-on-shared-tree", NEW, &flags.concat());
    assert_sees_every_call(&|cache| with_variables(&program, cache));
    assert_is_complete(&program);

    let (prefix, program) = install("shared-tree", &built, "ON");
    assert_restores(&|cache| with_variables(&program, cache));
    let libraries = succeed(Command::new("ldd").arg(&program));
    assert!(libraries.contains(prefix.join("lib/libkvkeep.so.0").to_str().unwrap()), "{libraries}");
    assert_restores(&|cache| open(&prefix, NOW, |host| with_variables(host, cache)));
}
