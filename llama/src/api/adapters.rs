//! Sets a context's adapters, through the calls of this version or those of before 2026.

use std::ptr;

use super::Context;
use crate::call_real;
use crate::sys::bindings::{llama_adapter_lora, llama_context};
use crate::sys::real;

impl Context {
    /// Replaces its LoRA adapters by those at these addresses, with these scales.
    ///
    /// # Safety
    ///
    /// The adapters are loaded.
    pub(crate) unsafe fn set_loras(self, loras: impl Iterator<Item = (usize, f32)>) {
        let (mut adapters, mut scales): (Vec<_>, Vec<_>) = loras
            .map(|(address, scale)| (ptr::with_exposed_provenance_mut(address), scale))
            .unzip();
        let ctx = self.as_ptr();
        // SAFETY: the context is live, both arrays have that many elements, and the older calls
        // had these signatures.
        unsafe {
            if real::address_of("llama_set_adapters_lora").is_some() {
                let count = adapters.len();
                real::llama_set_adapters_lora(
                    ctx,
                    adapters.as_mut_ptr(),
                    count,
                    scales.as_mut_ptr(),
                );
                return;
            }
            call_real!("llama_clear_adapter_lora", (ctx: *mut llama_context));
            for (adapter, scale) in adapters.into_iter().zip(scales) {
                call_real!(
                    "llama_set_adapter_lora",
                    (ctx: *mut llama_context, adapter: *mut llama_adapter_lora, scale: f32) -> i32
                );
            }
        }
    }

    /// Turns its control vector off, or on again for some layers. llama.cpp keeps the directions.
    pub(crate) fn switch_control_vector(self, width: usize, layers: Option<(i32, i32)>) {
        let ctx = self.as_ptr();
        let data = layers.map_or(ptr::null(), |_| ptr::dangling::<f32>());
        let (first, last) = layers.unwrap_or_default();
        let len = 0;
        let width = width as i32;
        // SAFETY: the context is live, no value is read, and the older call had this signature.
        unsafe {
            match real::address_of("llama_set_adapter_cvec") {
                Some(_) => real::llama_set_adapter_cvec(ctx, data, len, width, first, last),
                None => call_real!("llama_apply_adapter_cvec", (
                    ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32
                ) -> i32),
            }
        };
    }
}
