//! Programs that link an installed kvkeep beside a stock llama.cpp, by CMake or by pkg-config.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use kvkeep_tests::{
    Cache, build_dir, dependency, installed, model, our_lines, preload, root, succeed,
    tested_tokens,
};

use super::super::NEW;
use super::{assert_restores, assert_sees_every_call, build, project, with_variables};

const STATIC: &str = "llama-static";

/// The example computes a prompt, and in a second run only its last token.
#[track_caller]
pub fn assert_example_restores(start: &dyn Fn(&Cache) -> Command) {
    let cache = Cache::default();
    let [count, log] = ["count", "log"].map(|name| cache.scratch().join(name));
    let [(cold, all), (warm, rest)] = [(); 2].map(|()| {
        fs::write(&count, []).unwrap();
        let mut example = start(&cache);
        example.arg(model("plain")).arg("Once upon a time. ".repeat(10));
        example.env("LD_PRELOAD", preload("count")).env("COUNT_FILE", &count);
        let said = succeed(example.stderr(File::create(&log).unwrap()));
        let tested = tested_tokens(&our_lines(&fs::read_to_string(&log).unwrap()));
        (said, fs::metadata(&count).unwrap().len() - tested as u64)
    });
    assert!(all > 40 && rest == 1, "computed {all}, then {rest}: {warm}");
    assert_eq!(cold.replace("restored 0 ", &format!("restored {} ", all - 1)), warm);
}

fn assert_all_restore(script: &Path, example: &Path) {
    assert_restores(&|cache| with_variables(script, cache));
    assert_example_restores(&|cache| with_variables(example, cache));
    // A preload on top must not be a second engine.
    assert_restores(&|cache| cache.run("", script));
    assert_example_restores(&|cache| cache.run("", example));
}

fn links_libkvkeep(program: &Path) -> bool {
    succeed(Command::new("readelf").arg("--dynamic").arg(program)).contains("[libkvkeep.so.0]")
}

#[test]
fn find_package_links_either_library_in_either_order() {
    for (llama, target, is_shared) in
        [(NEW, "kvkeep", true), (NEW, "static", false), (STATIC, "kvkeep", false)]
    {
        let prefixes = format!("{};{}", installed().display(), dependency(llama).display());
        let definitions = [
            ("CMAKE_PREFIX_PATH", &prefixes as _),
            ("KVKEEP_TARGET", &format!("kvkeep::{target}") as _),
            ("BUILD_SHARED_LIBS", &u8::from(llama == NEW).to_string() as _),
        ];
        let built = build(&format!("find-{target}-{llama}"), &project(), &definitions);
        assert_eq!(links_libkvkeep(&built.join("script")), is_shared, "{target} on {llama}");
        assert_sees_every_call(&|cache| with_variables(&built.join("script"), cache));
        for order in ["", "-reversed"] {
            let [script, example] =
                ["script", "example"].map(|it| built.join(format!("{it}{order}")));
            assert_all_restore(&script, &example);
        }
    }
}

#[test]
fn pkg_config_links_either_library_in_either_order() {
    let dir = build_dir("pkg-config");
    let shared = "$(pkg-config --cflags --libs kvkeep)";
    let archive = "-Wl,-Bstatic $(pkg-config --cflags --static --libs kvkeep | sed 's/-lpthread/-Wl,-Bdynamic &/')";
    let shared_llama = "-L$LLAMA/lib -Wl,-rpath,$LLAMA/lib -lggml -lggml-base -lllama";
    let static_llama = "-DWRAPPED tests/c/count.c -Wl,--wrap=ggml_graph_compute -L$LLAMA/lib \
                        -lllama -lggml -lggml-cpu -lggml-base -lstdc++ -fopenmp";
    let fully_static = "-static $(pkg-config --cflags --static --libs kvkeep)";
    let cases = [
        (NEW, [shared, shared_llama], true),
        (NEW, [shared_llama, shared], true),
        (NEW, [shared_llama, archive], false),
        (STATIC, [archive, static_llama], false),
        (STATIC, [static_llama, archive], false),
        (STATIC, [static_llama, fully_static], false),
    ];
    for (number, (llama, [first, second], is_shared)) in cases.into_iter().enumerate() {
        let [script, example] = ["tests/c/script", "examples/restore"].map(|source| {
            let program = dir.join(format!("{number}-{}", source.replace('/', "-")));
            let line = format!(
                "cc -DHAS_PROCESS -I$LLAMA/include {source}.c -o $OUTPUT {first} {second} -lm \
                 -Wl,-rpath,$(pkg-config --variable=libdir kvkeep)"
            );
            let mut shell = Command::new("sh");
            shell.current_dir(root()).args(["-c", &line]).env("OUTPUT", &program);
            shell.env("PKG_CONFIG_PATH", installed().join("lib/pkgconfig"));
            succeed(shell.env("LLAMA", dependency(llama)));
            program
        });
        assert_eq!(links_libkvkeep(&script), is_shared, "{first} {second}");
        assert_all_restore(&script, &example);
        if first == shared_llama {
            assert_sees_every_call(&|cache| with_variables(&script, cache));
        }
    }
}
