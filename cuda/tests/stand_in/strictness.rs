//! The stand-in refuses what a GPU would, or the other tests would prove little.

use cudarc::driver::{DriverError, result, sys};

use crate::back_end::scatter_ones;
use crate::child::Child;
use crate::device::{OnGpu, in_context};
use crate::suite::{self, Memory};

#[test]
fn the_host_cannot_read_device_memory() {
    let outcome = Child::new().run(|| {
        let memory = OnGpu::<0>::holding(&[0; 64]);
        // SAFETY: the page is mapped without access, so the read ends the child.
        unsafe { (memory.address() as *const u8).read_volatile() };
    });
    assert_eq!(outcome.signal(), Some(libc::SIGSEGV), "{}", outcome.stderr);
}

#[test]
fn a_kernel_cannot_reach_another_gpus_memory() {
    let outcome = Child::new().run(|| {
        let memory = OnGpu::<1>::holding(&[0; 64]);
        scatter_ones(memory.address(), 1, 1, 64).unwrap();
    });
    assert_eq!(outcome.signal(), Some(libc::SIGSEGV), "{}", outcome.stderr);
}

#[test]
fn a_write_one_byte_out_of_bounds_is_caught() {
    let outcome = Child::new().sanitized("paged_copy", |_, source| source).run(|| {
        let memory = OnGpu::<0>::holding(&[0; 65]);
        scatter_ones(memory.address(), 1, 1, 66).unwrap();
    });
    outcome.assert_failed_with("WRITE of size");
}

#[test]
fn work_waits_until_its_stream_is_synchronized() {
    Child::new().check(|| {
        let memory = OnGpu::<0>::holding(&[0; 64]);
        let address = memory.address() as u64;
        // SAFETY: both sides have 64 bytes, and outlive the stream's work.
        in_context(0, || unsafe {
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
            result::memcpy_htod_async(address, &[1u8; 64], stream).unwrap();
            assert_eq!(memory.read(), [0; 64]);
            result::stream::synchronize(stream).unwrap();
            assert_eq!(memory.read(), [1; 64]);
        });
    });
}

#[test]
fn the_default_stream_is_refused() {
    Child::new().check(|| {
        // SAFETY: the null stream is a valid handle.
        in_context(0, || unsafe { result::stream::synchronize(result::stream::null()) })
            .unwrap_err();
    });
}

#[test]
fn calls_that_only_a_contexts_owner_may_make_are_refused() {
    Child::new().check(|| {
        let memory = OnGpu::<0>::holding(&[0; 64]);
        // SAFETY: both sides have 64 bytes, and no context at all may be made current.
        let outcomes = in_context(0, || unsafe {
            [
                result::memcpy_htod_sync(memory.address() as u64, &[1u8; 64]),
                result::memcpy_dtoh_sync(&mut [1u8; 64], memory.address() as u64),
                result::ctx::synchronize(),
                result::ctx::set_current(std::ptr::null_mut()),
            ]
        });
        assert_eq!(outcomes, [Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)); 4]);
    });
}

#[test]
fn the_corrupting_fault_makes_results_wrong() {
    let child = Child::new().env("STAND_IN_FAULT", "corrupt");
    let outcome = child.run(|| {
        let memory = OnGpu::<0>::holding(&[0; 64]);
        scatter_ones(memory.address(), 1, 1, 64).unwrap();
        assert!(!memory.read().contains(&1));
        suite::paged_copy::run::<OnGpu<0>>(&kvkeep_cuda::kernels(0).unwrap());
    });
    outcome.assert_failed_with("wrong byte in the payload after gather");
}
