//! The kernel suite on a real GPU. This binary needs nothing beside it but the driver.

mod device;
#[path = "../../engine/tests/suite/mod.rs"]
mod suite;

use std::io::{Write, stderr};

use device::OnGpu;

#[test]
fn a_real_gpu_copies_the_given_rows_and_nothing_else() {
    // Written past the harness, which would swallow the output of a test that passes.
    match kvkeep_cuda::devices() {
        Ok(names) => writeln!(stderr(), "testing on {}", names[0]).unwrap(),
        Err(error) => {
            return writeln!(stderr(), "SKIPPED the test on a real GPU: {error}").unwrap();
        }
    }
    device::check_device_of::<0>();
    let kernels = kvkeep_cuda::kernels(0).unwrap();
    suite::run::<OnGpu<0>>(&*kernels);
    suite::run_huge::<OnGpu<0>>(&*kernels);
}
