//! `kvkeep run` hands over its settings, and changes nothing else.

use std::fs;
use std::process::Stdio;

use crate::sandbox::{Sandbox, finish};

const PRINT_SETTINGS: &str =
    "printenv KVKEEP_DIR KVKEEP_DISK KVKEEP_RAM KVKEEP_GPU KVKEEP_NAMESPACE KVKEEP_BLOCK_SIZE";

#[test]
fn the_command_takes_over_the_process() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.kvkeep("run -- sh -c");
    let child = command.arg("echo $$; exit 7").stdout(Stdio::piped()).spawn().unwrap();
    let id = child.id();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, format!("{id}\n").as_bytes());
    assert_eq!(output.status.code(), Some(7));
}

#[test]
fn arguments_arrive_untouched() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.kvkeep("run -- printf [%s] --dir -- --help");
    let printed = finish(command.args(["two words", ""])).exits(0);
    assert_eq!(printed.stdout, "[--dir][--][--help][two words][]");
}

#[test]
fn options_become_variables() {
    let sandbox = Sandbox::new();
    let options = "--dir cache --disk 1.5G --ram 2MiB --gpu 0.85 --namespace team --block-size 64";
    let run = finish(&mut sandbox.kvkeep(&format!("run {options} -- {PRINT_SETTINGS}")));
    let dir = sandbox.path("").canonicalize().unwrap().join("cache");
    assert_eq!(
        run.exits(0).stdout,
        format!("{}\n1500000000\n2097152\n0.85\nteam\n64\n", dir.display())
    );
}

#[test]
fn the_threshold_has_llama_cpps_short_flag_but_only_before_the_command() {
    let sandbox = Sandbox::new();
    for flag in ["-dt -1", "-dt=-1", "--defrag-thold -1"] {
        let run =
            finish(&mut sandbox.kvkeep(&format!("run {flag} -- printenv KVKEEP_DEFRAG_THOLD")));
        assert_eq!(run.exits(0).stdout, "-1\n", "{flag}");
    }
    assert_eq!(finish(&mut sandbox.kvkeep("run -- echo -dt 1")).exits(0).stdout, "-dt 1\n");
    let refused = finish(&mut sandbox.kvkeep("doctor -dt 2")).exits(2);
    assert!(refused.stderr.contains("expected a share from 0 to 1"), "{}", refused.stderr);
}

#[test]
fn variables_pass_through_unless_an_option_overrides_them() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.kvkeep(&format!("run --disk 5 -- {PRINT_SETTINGS}"));
    command.envs([
        ("KVKEEP_DIR", "cache"),
        ("KVKEEP_DISK", "nonsense"),
        ("KVKEEP_RAM", "1 gb"),
        ("KVKEEP_GPU", "8GiB"),
        ("KVKEEP_NAMESPACE", "team"),
        ("KVKEEP_BLOCK_SIZE", ""),
    ]);
    let dir = sandbox.path("").canonicalize().unwrap().join("cache");
    assert_eq!(
        finish(&mut command).exits(0).stdout,
        format!("{}\n5\n1 gb\n8GiB\nteam\n\n", dir.display())
    );
}

#[test]
fn a_wrong_option_is_named_and_nothing_runs() {
    let sandbox = Sandbox::new();
    for (option, value, allowed) in [
        ("--disk", "lots", "512MiB"),
        ("--disk", "-1", "512MiB"),
        ("--ram", "-1G", "512MiB"),
        ("--gpu", "85", "0.85"),
        ("--gpu", "-0.5", "8GiB"),
        ("--block-size", "0", "1 to 4096"),
        ("--block-size", "-5", "1 to 4096"),
        ("--colour", "", "Usage"),
    ] {
        let run = finish(&mut sandbox.kvkeep(&format!("run {option} {value} -- echo ran")));
        assert_eq!(run.exits(2).says(option).says(value).says(allowed).stdout, "");
    }
    finish(&mut sandbox.kvkeep("run")).exits(2).says("COMMAND");
}

#[test]
fn a_wrong_variable_is_named_and_nothing_runs() {
    let sandbox = Sandbox::new();
    for name in ["KVKEEP_DISK", "KVKEEP_RAM", "KVKEEP_GPU", "KVKEEP_BLOCK_SIZE"] {
        let run = finish(sandbox.kvkeep("run -- echo ran").env(name, "-1"));
        assert_eq!(run.exits(2).says(name).says("'-1'").stdout, "");
    }
}

#[test]
fn a_command_that_cannot_start_exits_as_in_a_shell() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("notes"), "").unwrap();
    sandbox.install("orphan", "#!/no/such/shell\n");
    for (name, code, reason) in [
        ("no-such-program", 127, "command not found"),
        ("./orphan", 127, "its interpreter not found"),
        ("./notes", 126, "Permission denied"),
        ("./home", 126, "Permission denied"),
    ] {
        finish(sandbox.kvkeep("run --").arg(name)).exits(code).says(name).says(reason);
    }
}

#[test]
fn the_cache_folder_is_left_to_the_library() {
    let sandbox = Sandbox::new();
    finish(&mut sandbox.kvkeep("run --dir /dev/null/cache -- true")).exits(0).says_nothing();
    finish(&mut sandbox.kvkeep("run --dir cache -- true")).exits(0).says_nothing();
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn signal_dispositions_are_inherited_as_they_were() {
    let sandbox = Sandbox::new();
    let probe = "grep -E '^Sig(Ign|Blk)' /proc/self/status";
    let seen = ["true", "trap '' PIPE CHLD"].map(|setup| {
        let direct = sandbox.shell(&format!("{setup}; exec {probe}"));
        assert_eq!(sandbox.shell(&format!("{setup}; exec \"$KVKEEP\" run -- {probe}")), direct);
        direct
    });
    assert_ne!(seen[0], seen[1]);
}

#[test]
fn no_descriptor_is_added_or_lost() {
    let sandbox = Sandbox::new();
    let direct = sandbox.shell("ls /proc/self/fd 7</dev/null");
    assert_eq!(sandbox.shell("\"$KVKEEP\" run -- ls /proc/self/fd 7</dev/null"), direct);
}

#[test]
fn a_program_out_of_reach_gets_one_warning_and_runs() {
    let sandbox = Sandbox::new();
    sandbox.compile("server", "int main(void) { return 7; }", "-static");
    let run = finish(&mut sandbox.kvkeep("run -- ./server")).exits(7);
    assert_eq!(run.says("./server runs uncached: it is statically").stderr.lines().count(), 1);
}

#[test]
fn a_program_with_another_loader_gets_no_preload() {
    let sandbox = Sandbox::new();
    // glibc's loader under musl's name, so that the program runs without musl.
    sandbox.shell("ln -s $(ldd /bin/sh | grep -o '/[^ ]*/ld-[^ ]*' | tail -n 1) ld-musl.so.1");
    let source = "#include <stdlib.h>\nint main(void) { return getenv(\"LD_PRELOAD\") ? 1 : 7; }";
    sandbox.compile("server", source, "-Wl,--dynamic-linker=./ld-musl.so.1");
    finish(&mut sandbox.kvkeep("run -- ./server")).exits(7).says("needs glibc");
}
