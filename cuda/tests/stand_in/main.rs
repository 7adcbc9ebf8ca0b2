//! The real launcher and the real `.cu` source, under the stand-in driver.

mod back_end;
mod child;
#[path = "../device/mod.rs"]
mod device;
mod planted_bugs;
#[path = "../pool_checks/mod.rs"]
mod pool_checks;
mod pools;
mod strictness;
#[path = "../../../engine/tests/suite/mod.rs"]
mod suite;

/// Runs the suite for one `.cu` file on the first GPU.
fn run_family(family: &str) {
    let run = match family {
        "paged_copy" => suite::paged_copy::run::<device::OnGpu<0>>,
        "quantize" => suite::quantize::run::<device::OnGpu<0>>,
        "dequantize" => suite::dequantize::run::<device::OnGpu<0>>,
        "rope" => suite::rope::run::<device::OnGpu<0>>,
        "defrag" => suite::defrag::run::<device::OnGpu<0>>,
        "distance" => suite::distance::run::<device::OnGpu<0>>,
        "blend" => suite::blend::run::<device::OnGpu<0>>,
        _ => panic!("{family}.cu has no suite"),
    };
    run(&kvkeep_cuda::kernels(0).unwrap());
}
