//! The kernel suite on the CPU's back ends.

mod suite;

use std::sync::atomic::{AtomicU8, Ordering};

use kvkeep_engine::kernels::{self, Portable, Scalar};

/// Atomic only so that it may be written through its address while it is shared.
struct Host(Vec<AtomicU8>);

impl suite::Memory for Host {
    fn holding(bytes: &[u8]) -> Self {
        Self(bytes.iter().map(|&byte| byte.into()).collect())
    }

    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    fn read(&self) -> Vec<u8> {
        self.0.iter().map(|byte| byte.load(Ordering::Relaxed)).collect()
    }
}

#[test]
fn the_scalar_reference_copies_the_given_rows_and_nothing_else() {
    suite::run::<Host>(&Scalar);
}

#[test]
fn portable_code_copies_the_given_rows_and_nothing_else() {
    suite::run::<Host>(&Portable);
}

#[test]
fn this_processors_back_end_copies_the_given_rows_and_nothing_else() {
    suite::run::<Host>(&*kernels::for_host());
}

#[test]
fn a_copy_that_is_shared_among_threads_is_complete() {
    suite::run_huge::<Host>(&*kernels::for_host());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_is_chosen_where_the_processor_has_it() {
    let expected = if is_x86_feature_detected!("avx2") { "avx2" } else { "portable" };
    assert_eq!(kernels::for_host().name(), expected);
}
