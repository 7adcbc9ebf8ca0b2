//! Starts `cust-owner` under each driver. It is a program of its own since it cannot start without.

use std::process::Command;

/// Whether the program passed, and what it said.
fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into())
}

fn owner() -> Command {
    Command::new(env!("CARGO_BIN_EXE_cust-owner"))
}

fn under_the_stand_in() -> Command {
    let mut command = owner();
    command.env("LD_LIBRARY_PATH", kvkeep_stand_in::driver_dir()).env("STAND_IN_OWNER", "1");
    command
}

#[test]
fn every_kernel_works_on_custs_buffers_and_leaves_its_context_intact() {
    let (passed, said) = run(&mut under_the_stand_in());
    assert!(passed && said.contains("stand-in") && said.contains("are intact"), "{said}");
}

#[test]
fn cust_reads_back_what_the_kernels_wrote() {
    let (passed, said) = run(under_the_stand_in().env("STAND_IN_FAULT", "corrupt"));
    assert!(!passed && said.contains("wrong byte"), "{said}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_gpu_works_on_custs_buffers_and_leaves_its_context_intact() {
    let (passed, said) = run(&mut owner());
    assert!(passed && said.contains("are intact"), "{said}");
}
