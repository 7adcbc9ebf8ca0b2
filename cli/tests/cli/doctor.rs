//! `kvkeep doctor`, on the real server and on small programs that are linked in each possible way.

use std::fs;

use rustix::process::getuid;
use serde_json::Value;

use crate::sandbox::{Sandbox, finish, llama_server};

const GGML: &str = "int ggml_backend_sched_graph_compute_async(void) { return 0; }\n";
const LLAMA: &str = "int puts(const char *), ggml_backend_sched_graph_compute_async(void);
    int llama_decode(void) {
        puts(\"llama_model_loader\");
        return ggml_backend_sched_graph_compute_async();
    }\n";
const SERVER: &str = "int llama_decode(void); int main(void) { return llama_decode(); }\n";
const SHARED: &str = "-shared -fPIC";

pub fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

#[track_caller]
fn assert_verdict(sandbox: &Sandbox, program: &str, will_attach: Option<bool>, reason: &str) {
    let code = i32::from(will_attach == Some(false));
    let report = finish(sandbox.kvkeep("doctor --json --").arg(program)).exits(code).json();
    assert_eq!(report["will_attach"].as_bool(), will_attach, "{report:#}");
    assert!(check(&report, "command")["detail"].as_str().unwrap().contains(reason), "{report:#}");
}

pub fn with_shared_llama() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile("libggml.so", GGML, SHARED);
    sandbox.compile("libllama.so", LLAMA, &format!("{SHARED} -lggml"));
    sandbox.compile("server", SERVER, "-lllama");
    sandbox
}

#[test]
fn the_real_server_is_reached_also_by_a_link_on_path() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(llama_server(), sandbox.path("llama-server")).unwrap();
    let doctor = finish(sandbox.kvkeep("doctor -- llama-server").env("PATH", sandbox.path("")));
    let text = doctor.exits(0).stdout;
    for expected in ["libllama.so", "kvkeep will attach.", "a router without models"] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn without_a_command_the_machine_is_checked() {
    let report = finish(&mut Sandbox::new().kvkeep("doctor --json")).exits(0).json();
    assert_eq!(report["will_attach"], Value::Null);
    for name in ["folder", "library", "cpu"] {
        assert_eq!(check(&report, name)["status"], "ok", "{report:#}");
    }
    assert_eq!(check(&report, "cpu")["detail"], kvkeep_engine::kernels::for_host().name());
    assert_ne!(check(&report, "cuda")["status"], "failed");
}

#[test]
fn the_type_of_the_store_is_named() {
    let sandbox = Sandbox::new();
    for (command, inherited, expected) in [
        ("doctor --json", "", "native, which is lossless"),
        ("doctor --json", "q8_0", "q8_0, which is lossy"),
        ("doctor --json --store-type q8_0", "native", "q8_0, which is lossy"),
    ] {
        let doctor = finish(sandbox.kvkeep(command).env("KVKEEP_STORE_TYPE", inherited));
        let report = doctor.exits(0).json();
        assert!(check(&report, "store")["detail"].as_str().unwrap().starts_with(expected));
    }
}

#[test]
fn an_unusable_folder_fails() {
    let sandbox = with_shared_llama();
    let mut doctor = sandbox.kvkeep("doctor --json --dir /dev/null/cache -- ./server");
    let report = finish(&mut doctor).exits(1).json();
    assert_eq!(report["will_attach"], false);
    assert!(check(&report, "folder")["detail"].as_str().unwrap().contains("/dev/null/cache"));
}

#[test]
fn a_wrong_variable_is_refused_as_by_run() {
    finish(Sandbox::new().kvkeep("doctor").env("KVKEEP_RAM", "lots")).exits(2).says("KVKEEP_RAM");
}

#[test]
fn a_program_without_llama_cpp_is_not_started() {
    let sandbox = Sandbox::new();
    let source = "#include <stdio.h>
        __attribute__((constructor)) void start(void) { fopen(\"started\", \"w\"); }
        int main(void) { return 0; }";
    sandbox.compile("program", source, "");
    assert_verdict(&sandbox, "./program", None, "does not link llama.cpp");
    assert!(!sandbox.path("started").exists());
    sandbox.shell("./program && test -e started");
}

#[test]
fn libllama_is_found_directly_and_through_another_library() {
    let sandbox = with_shared_llama();
    assert_verdict(&sandbox, "./server", Some(true), "libllama.so");

    let implementation = "int llama_decode(void); int serve(void) { return llama_decode(); }";
    sandbox.compile("libserver-impl.so", implementation, &format!("{SHARED} -lllama"));
    sandbox.compile("thin", "int serve(void); int main(void) { return serve(); }", "-lserver-impl");
    assert_verdict(&sandbox, "./thin", Some(true), "libllama.so");
}

#[test]
fn a_fully_static_server_is_out_of_reach() {
    let sandbox = Sandbox::new();
    for flags in ["-static", "-static-pie -fPIE"] {
        sandbox.compile("server", &[GGML, LLAMA, SERVER].concat(), flags);
        assert_verdict(&sandbox, "./server", Some(false), "it is statically linked");
    }
}

#[test]
fn llama_inside_a_dynamic_server_is_out_of_reach_even_if_stripped() {
    let sandbox = Sandbox::new();
    for flags in ["", "-rdynamic", "-s"] {
        sandbox.compile("server", &[GGML, LLAMA, SERVER].concat(), flags);
        for advice in ["into it statically; use conda-forge's", "-DBUILD_SHARED_LIBS=ON"] {
            assert_verdict(&sandbox, "./server", Some(false), advice);
        }
    }
}

#[test]
fn the_real_libllama_has_the_string_that_betrays_a_stripped_server() {
    let libllama = fs::read(llama_server().with_file_name("../lib/libllama.so")).unwrap();
    assert!(memchr::memmem::find(&libllama, b"llama_model_loader\0").is_some());
}

#[test]
fn ggml_inside_libllama_is_out_of_reach_if_the_loader_has_no_say_in_its_calls() {
    let sandbox = with_shared_llama();
    sandbox.compile("libllama.so", &[GGML, LLAMA].concat(), SHARED);
    assert_verdict(&sandbox, "./server", Some(true), "libllama.so");
    sandbox.compile("libllama.so", &[GGML, LLAMA].concat(), &format!("{SHARED} -Wl,-Bsymbolic"));
    assert_verdict(&sandbox, "./server", Some(false), "ggml is linked statically");
}

#[test]
fn a_missing_library_is_named() {
    let sandbox = with_shared_llama();
    fs::remove_file(sandbox.path("libggml.so")).unwrap();
    assert_verdict(&sandbox, "./server", Some(false), "libggml.so");
}

#[test]
fn a_program_that_changes_its_user_is_out_of_reach() {
    let sandbox = with_shared_llama();
    sandbox.shell("chmod u+s server");
    assert_verdict(&sandbox, "./server", Some(true), "libllama.so");

    // Only root can give a file away. For all others, the system has a program of root's.
    if getuid().is_root() {
        sandbox.shell("chown 1 server && chmod u+s server");
        assert_verdict(&sandbox, "./server", Some(false), "setuid");
    } else {
        assert_verdict(&sandbox, "su", Some(false), "setuid");
    }
}

#[test]
fn another_architecture_is_out_of_reach() {
    const CLASS: (usize, u8) = (4, 1); // 32 bits
    const MACHINE: (usize, u8) = (18, 43); // SPARC
    let sandbox = with_shared_llama();
    for (offset, value) in [CLASS, MACHINE] {
        let mut bytes = fs::read(sandbox.path("server")).unwrap();
        bytes[offset] = value;
        sandbox.install("foreign", bytes);
        assert_verdict(&sandbox, "./foreign", Some(false), "another architecture");
    }
}

#[test]
fn musl_is_out_of_reach() {
    let sandbox = with_shared_llama();
    sandbox.compile("server", SERVER, "-lllama -Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1");
    assert_verdict(&sandbox, "./server", Some(false), "ld-musl");
}

#[test]
fn of_a_script_or_a_damaged_program_it_cannot_tell() {
    let sandbox = with_shared_llama();
    sandbox.install("wrapper", "#!/bin/sh\nexec ./server\n");
    assert_verdict(&sandbox, "./wrapper", None, "cannot tell: it is a script");
    sandbox.install("cut", &fs::read(sandbox.path("server")).unwrap()[..200]);
    assert_verdict(&sandbox, "./cut", None, "cannot tell: it is not valid ELF");
}

#[test]
fn a_command_that_cannot_start_fails() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("notes"), "").unwrap();
    assert_verdict(&sandbox, "no-such-program", Some(false), "no-such-program: command not found");
    assert_verdict(&sandbox, "./notes", Some(false), "not executable");
}
