//! The kernel suite on a real GPU. This binary needs nothing beside it but the driver.

mod device;
#[path = "../../engine/tests/suite/mod.rs"]
mod suite;

use std::sync::Arc;

use kvkeep_engine::kernels::Kernels;

use device::OnGpu;

fn on_a_real_gpu(test: impl FnOnce(&Arc<dyn Kernels>)) {
    let names = kvkeep_cuda::devices().unwrap();
    // Written past the harness, which would swallow the output of a test that passes.
    eprintln!("testing on {}", names[0]);
    test(&kvkeep_cuda::kernels(0).unwrap());
}

/// A module with one family's tests.
macro_rules! family {
    ($family:ident) => {
        mod $family {
            use super::*;

            #[test]
            #[ignore = "needs a GPU"]
            fn a_real_gpu_writes_the_models_bytes() {
                on_a_real_gpu(suite::$family::run::<OnGpu<0>>);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn huge_calls_are_complete() {
                on_a_real_gpu(suite::$family::run_huge::<OnGpu<0>>);
            }
        }
    };
}

family!(paged_copy);
family!(quantize);
family!(dequantize);
family!(rope);
family!(defrag);
family!(distance);
family!(blend);

#[test]
#[ignore = "needs a GPU"]
fn only_a_range_wholly_in_a_gpus_memory_has_a_device() {
    on_a_real_gpu(|_| device::check_device_of::<0>());
}
