//! A disk that is full or read-only.
//!
//! Mounting one takes privileges, so a seccomp filter makes one thread's system calls fail.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::Duration;

use kvkeep_engine::Store;
use libc::{ENOSPC, EROFS};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::{assert_sound, contents, serve};

/// A system call, and what its arguments have to meet for it to fail. Without rules it always does.
type Call = (i64, Vec<SeccompRule>);

/// Without a deadline, the thread that has the filter makes all file calls itself.
fn store(dir: &Path) -> Store {
    crate::support::store(dir, |config| config.disk_deadline = Duration::MAX)
}

fn when(argument: u8, comparison: SeccompCmpOp, value: i32) -> SeccompRule {
    let condition =
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64);
    SeccompRule::new(vec![condition.unwrap()]).unwrap()
}

fn opening_with(flags: &[i32]) -> Call {
    let rule = |&flag: &i32| when(2, SeccompCmpOp::MaskedEq(flag as u64), flag);
    (libc::SYS_openat, flags.iter().map(rule).collect())
}

fn always(calls: &[i64]) -> Vec<Call> {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

/// The calls that a full disk may fail, step by step.
fn steps_of_a_write() -> [Vec<Call>; 5] {
    #[cfg(target_arch = "x86_64")]
    let [mkdir, rename] = [libc::SYS_mkdir, libc::SYS_rename];
    #[cfg(not(target_arch = "x86_64"))]
    let [mkdir, rename] = [libc::SYS_mkdirat, libc::SYS_renameat];
    let to_a_file = |call| (call, vec![when(0, SeccompCmpOp::Gt, libc::STDERR_FILENO)]);
    [
        always(&[mkdir]),
        vec![opening_with(&[libc::O_CREAT])],
        always(&[libc::SYS_ftruncate]),
        [libc::SYS_write, libc::SYS_writev, libc::SYS_pwrite64].map(to_a_file).into(),
        always(&[rename, libc::SYS_renameat2]),
    ]
}

fn all_changes() -> Vec<Call> {
    #[cfg(target_arch = "x86_64")]
    let removals = [libc::SYS_unlinkat, libc::SYS_unlink, libc::SYS_rmdir];
    #[cfg(not(target_arch = "x86_64"))]
    let removals = [libc::SYS_unlinkat];
    let opening = vec![opening_with(&[libc::O_CREAT, libc::O_WRONLY, libc::O_RDWR])];
    [steps_of_a_write().concat(), always(&removals), always(&[libc::SYS_utimensat]), opening]
        .concat()
}

fn while_failing<T: Send>(calls: &[Call], error: i32, work: impl FnOnce() -> T + Send) -> T {
    let rules = BTreeMap::from_iter(calls.to_vec());
    let failure = SeccompAction::Errno(error as u32);
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, failure, machine).unwrap();
    let program = BpfProgram::try_from(filter).unwrap();
    let filtered = move || {
        seccompiler::apply_filter(&program).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

#[test]
fn a_store_that_starts_on_a_disk_that_fails_at_any_step_heals_once_there_is_room() {
    for (step, calls) in steps_of_a_write().iter().enumerate() {
        for error in [ENOSPC, libc::EDQUOT] {
            let dir = tempfile::tempdir().unwrap();
            let case = format!("step {step}, error {error}");
            let store = while_failing(calls, error, || {
                let store = store(dir.path());
                serve(&store);
                assert!(!serve(&store), "{case}");
                store
            });
            serve(&store);
            assert!(serve(&store), "{case}");
            assert_sound(dir.path(), &case);
        }
    }
}

#[test]
fn a_full_or_read_only_disk_still_gives_hits_and_is_left_as_it_is() {
    for (calls, error) in [(steps_of_a_write().concat(), ENOSPC), (all_changes(), EROFS)] {
        let dir = tempfile::tempdir().unwrap();
        let running = store(dir.path());
        serve(&running);
        let before = contents(dir.path());
        while_failing(&calls, error, || {
            assert!(serve(&running), "error {error}");
            assert!(serve(&store(dir.path())), "error {error}");
        });
        assert!(contents(dir.path()) == before, "error {error}");
    }
}

#[test]
fn a_process_that_is_out_of_descriptors_drops_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = store(dir.path());
    serve(&store);
    let restore = || crate::support::restore(&store, &super::prompt());
    assert_eq!(while_failing(&always(&[libc::SYS_openat]), libc::EMFILE, restore), 0);
    assert!(serve(&store));
}
