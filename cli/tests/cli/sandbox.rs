//! A folder that is one test's home, working directory and temporary folder.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

pub const KVKEEP: &str = env!("CARGO_BIN_EXE_kvkeep");

pub struct Sandbox(TempDir);

/// What a finished command left.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        // Not under /tmp, which may forbid programs.
        let sandbox = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for dir in ["home", "tmp"] {
            fs::create_dir(sandbox.path(dir)).unwrap();
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that inherits nothing of the developer's settings.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap())
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"))
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        command
    }

    /// `kvkeep` with the arguments in `words`.
    pub fn kvkeep(&self, words: &str) -> Command {
        let mut command = self.command(KVKEEP);
        command.args(words.split_whitespace());
        command
    }

    /// Runs a shell script that must succeed, with `$KVKEEP` set, and returns its output.
    pub fn shell(&self, script: &str) -> String {
        finish(self.command("sh").args(["-ec", script]).env("KVKEEP", KVKEEP)).exits(0).stdout
    }

    /// Writes a program.
    pub fn install(&self, name: &str, content: impl AsRef<[u8]>) {
        // Through a child. A file that this process opens for writing can be open in another test's
        // fork too, and cannot be run for as long.
        fs::write(self.path("content"), content).unwrap();
        self.shell(&format!("install -m 755 content {name}"));
    }

    /// Compiles `source` to `name`. Libraries are found beside it.
    pub fn compile(&self, name: &str, source: &str, flags: &str) {
        fs::write(self.path("source.c"), source).unwrap();
        self.shell(&format!("cc -o {name} source.c -L. -Wl,-rpath,'$ORIGIN' {flags}"));
    }
}

/// Runs a command to its end.
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no '{text}' in:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says_nothing(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }

    /// All of stdout, as one JSON value.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub fn llama_server() -> PathBuf {
    dependency("llama/bin/llama-server")
}

pub fn model(name: &str) -> PathBuf {
    dependency(&format!("models/{name}.gguf"))
}

pub fn dependency(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.deps").join(name);
    assert!(path.exists(), "{} is missing: run `make test-deps`", path.display());
    path
}
