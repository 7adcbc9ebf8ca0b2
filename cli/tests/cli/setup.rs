//! The scripts behind `make demo` and `make test-deps`, on a machine that has only basic tools.

use std::fs;

use crate::sandbox::{Finished, Sandbox, finish};

/// Counts its runs and fills the prefix. While the file `offline` exists, it stops halfway.
const INSTALLER: &str = "#!/bin/sh
    echo run >>runs
    while [ \"$1\" != --prefix ]; do shift; done
    mkdir \"$2\" \"$2/conda-meta\" && [ ! -e offline ]";

fn bare_machine() -> Sandbox {
    let sandbox = Sandbox::new();
    let tools = "basename cat cmp dirname flock mkdir rm";
    sandbox.shell(&format!("mkdir bin; for t in {tools}; do ln -s $(command -v $t) bin; done"));
    sandbox
}

fn script(sandbox: &Sandbox, name: &str, arguments: [&str; 2]) -> Finished {
    let path = format!("{}/../scripts/{name}", env!("CARGO_MANIFEST_DIR"));
    finish(sandbox.command(&path).args(arguments).env("PATH", sandbox.path("bin")))
}

#[test]
fn a_missing_prerequisite_is_named() {
    let sandbox = bare_machine();
    let python_env = || script(&sandbox, "python-env.sh", ["venv", "requirements.txt"]);
    script(&sandbox, "conda-env.sh", ["env", "zlib"]).exits(1).says("needs micromamba, pixi");
    python_env().exits(1).says("python3 is not on PATH");
    sandbox.install("bin/python3", "#!/bin/sh\ncase $2 in *venv*) exit 1 ;; esac");
    python_env().exits(1).says("lacks its venv module");
}

#[test]
fn an_install_is_repeated_only_if_it_broke_off_or_its_packages_changed() {
    let sandbox = bare_machine();
    sandbox.install("bin/micromamba", INSTALLER);
    let runs_after = |package, code| {
        script(&sandbox, "conda-env.sh", ["env", package]).exits(code);
        fs::read_to_string(sandbox.path("runs")).unwrap().lines().count()
    };
    sandbox.shell("touch offline");
    assert_eq!(runs_after("zlib", 1), 1);
    sandbox.shell("rm offline");
    assert_eq!(runs_after("zlib", 0), 2);
    assert_eq!(runs_after("zlib", 0), 2);
    assert_eq!(runs_after("zstd", 0), 3);
}

#[test]
fn a_folder_that_the_script_did_not_make_is_left_alone() {
    let sandbox = bare_machine();
    sandbox.install("bin/micromamba", INSTALLER);
    sandbox.shell("touch home/thesis");
    script(&sandbox, "conda-env.sh", ["home", "zlib"]).exits(1).says("not made by this script");
    assert!(sandbox.path("home/thesis").exists());
}
