//! The kernel suite on the CPU's back ends.

mod suite;

use std::sync::Arc;

use kvkeep_engine::kernels::{self, Portable, Scalar};

use suite::Host;

/// A module with one family's tests.
macro_rules! family {
    ($family:ident) => {
        mod $family {
            use super::*;

            #[test]
            fn the_scalar_reference_writes_the_models_bytes() {
                suite::$family::run::<Host>(&(Arc::new(Scalar) as _));
            }

            #[test]
            fn portable_code_writes_the_models_bytes() {
                suite::$family::run::<Host>(&(Arc::new(Portable) as _));
            }

            #[test]
            fn this_processors_back_end_writes_the_models_bytes() {
                suite::$family::run::<Host>(&kernels::for_host());
            }

            #[test]
            #[cfg(target_arch = "x86_64")]
            fn avx2_without_avx512_writes_the_models_bytes() {
                let Some(avx2) = kernels::Avx2::detect() else { return };
                suite::$family::run::<Host>(&(Arc::new(avx2.without_avx512()) as _));
            }

            #[test]
            fn huge_calls_are_complete() {
                suite::$family::run_huge::<Host>(&kernels::for_host());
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
#[cfg(target_arch = "x86_64")]
fn avx2_is_chosen_where_the_processor_has_it() {
    let expected = if is_x86_feature_detected!("avx2") { "avx2" } else { "portable" };
    assert_eq!(kernels::for_host().name(), expected);
}
