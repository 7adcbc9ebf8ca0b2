//! A cache folder for one test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::paths;

/// A temporary cache folder, which does not exist until it is used.
pub struct Cache(TempDir);

impl Default for Cache {
    fn default() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Cache {
    /// The folder.
    pub fn dir(&self) -> PathBuf {
        self.scratch().join("cache")
    }

    /// A folder beside it, for a test's own files.
    pub fn scratch(&self) -> &Path {
        self.0.path()
    }

    /// `kvkeep run OPTIONS -- PROGRAM` on this folder.
    pub fn run(&self, options: &str, program: &Path) -> Command {
        let mut command = self.kvkeep("run");
        // A busy machine must not turn a hit into a miss.
        command.env("KVKEEP_DISK_DEADLINE", "10m");
        command.args(options.split_whitespace()).arg("--").arg(program);
        command
    }

    /// Copies the folder's files to another.
    pub fn copy_to(&self, dir: &Path) {
        crate::succeed(Command::new("cp").arg("-aT").arg(self.dir()).arg(dir));
    }

    /// A field of `kvkeep stats --json`.
    pub fn stat(&self, field: &str) -> u64 {
        self.report("stats")[field].as_u64().unwrap()
    }

    /// What `kvkeep WORDS --json` prints, which has to succeed.
    pub fn report(&self, words: &str) -> Value {
        let mut words = words.split(' ');
        let output = self.kvkeep(words.next().unwrap()).args(words).arg("--json").output().unwrap();
        let [report, log] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success(), "{report}{log}");
        serde_json::from_str(&report).unwrap()
    }

    /// The files of all kinds.
    pub fn all_files(&self) -> Vec<PathBuf> {
        let found = Command::new("find").arg(self.dir()).args(["-type", "f"]).output().unwrap();
        String::from_utf8(found.stdout).unwrap().lines().map(PathBuf::from).collect()
    }

    /// The blocks' files, by their first position.
    pub fn blocks(&self) -> Vec<PathBuf> {
        self.files("kv")
    }

    /// The checkpoints' files, by their position.
    pub fn checkpoints(&self) -> Vec<PathBuf> {
        self.files("state")
    }

    /// The leases' files.
    pub fn leases(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir().join("leases")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    fn files(&self, extension: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir().join("blocks")).unwrap();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.retain(|path| path.extension().unwrap() == extension);
        paths.sort_by_key(|path| {
            let name = path.file_stem().unwrap().to_str().unwrap();
            name.split_once('-').unwrap().1.parse::<usize>().unwrap()
        });
        paths
    }

    /// `kvkeep SUBCOMMAND` on this folder.
    pub fn kvkeep(&self, subcommand: &str) -> Command {
        let mut command = self.command();
        command.arg(subcommand).arg("--dir").arg(self.dir());
        command
    }

    /// `kvkeep`, without arguments and without the developer's settings.
    pub fn command(&self) -> Command {
        let mut command = Command::new(paths::kvkeep());
        // The library is unpacked here, and not in the developer's home.
        command.env("XDG_CACHE_HOME", paths::target_dir().join("test-home"));
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("KVKEEP_")) {
            command.env_remove(name);
        }
        command
    }
}
