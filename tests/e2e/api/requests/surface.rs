//! What the header declares and the library exports. `make check-header` compares it with the code.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use kvkeep_tests::{library_dir, library_flags};

use super::clients::printed;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn exports(library: &Path) -> BTreeSet<String> {
    let (listing, _) = printed(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    listing.lines().filter_map(|line| Some(line.split([' ', '@']).nth(2)?.into())).collect()
}

#[test]
fn the_first_releases_functions_structs_and_numbers_hold_in_c99_and_in_cpp() {
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("program");
    for (compiler, language) in [("cc", ["-xc", "-std=c99"]), ("c++", ["-xc++", "-std=c++11"])] {
        let mut build = Command::new(compiler);
        build.args(language).args(["-pedantic", "-Wall", "-Wextra", "-Werror"]);
        build.arg(format!("{ROOT}/tests/c/abi/first_release.c")).arg("-o").arg(&program);
        printed(build.args(library_flags()));
        assert_eq!(printed(&mut Command::new(&program)).0.trim(), env!("CARGO_PKG_VERSION"));
    }
}

#[test]
fn the_library_exports_the_headers_functions_and_else_only_hooks() {
    let header = fs::read_to_string(format!("{ROOT}/ffi/include/kvkeep.h")).unwrap();
    let code = header.lines().filter(|line| !line.trim_start().starts_with(['/', '#']));
    let name = |line: &str| Some(line.split_once('(')?.0.rsplit([' ', '*']).next()?.to_owned());
    let declared = BTreeSet::from_iter(code.filter_map(name));

    let exported = exports(&library_dir().join("libkvkeep.so"));
    let (api, hooks): (BTreeSet<_>, _) =
        exported.into_iter().partition(|s| s.starts_with("kvkeep"));
    assert_eq!(api, declared);

    let sources = fs::read_dir(format!("{ROOT}/ffi/src/preload")).unwrap();
    let sources =
        String::from_iter(sources.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()));
    let private = fs::read_to_string(format!("{ROOT}/compat/src/symbols.rs")).unwrap();
    let is_hook =
        |name: &String| sources.contains(&format!("fn {name}(")) || private.contains(name);
    let strays = Vec::from_iter(hooks.iter().filter(|name| !is_hook(name)));
    assert!(strays.is_empty(), "{strays:?}");
    assert!(hooks.contains("llama_decode") && hooks.contains("llama_process"));
}
