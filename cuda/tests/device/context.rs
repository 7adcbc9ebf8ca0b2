//! Makes a GPU's primary context current, as llama.cpp does.

use std::ptr;

use cudarc::driver::{result, sys};

/// Runs `work` with a GPU's primary context current. The context is never released.
pub fn in_context<T>(device: i32, work: impl FnOnce() -> T) -> T {
    result::init().unwrap();
    let device = result::device::get(device).unwrap();
    // SAFETY: the device is the driver's own, and its context is retained.
    unsafe { sys::cuCtxPushCurrent_v2(result::primary_ctx::retain(device).unwrap()) }
        .result()
        .unwrap();
    let outcome = work();
    // SAFETY: this pops what was pushed.
    unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) }.result().unwrap();
    outcome
}
