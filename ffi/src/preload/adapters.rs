//! LoRA adapters and control vectors are loaded and applied.

use std::ffi::c_char;
use std::slice;

use kvkeep_llama::sys::bindings::{llama_adapter_lora, llama_context, llama_model};
use kvkeep_llama::{AdapterChange, Context, ControlVector, events};

/// # Safety
///
/// `data` is null, or has `len` values that live for `'a`.
unsafe fn control_vector<'a>(
    data: *const f32,
    len: usize,
    width: i32,
    layers: (i32, i32),
) -> AdapterChange<'a> {
    // SAFETY: the caller vouches for a pointer that is not null.
    let values = (!data.is_null()).then(|| unsafe { slice::from_raw_parts(data, len) });
    let width = usize::try_from(width).unwrap_or(0);
    AdapterChange::ControlVector(values.map(|values| ControlVector { values, width, layers }))
}

hooks!(declared {
    fn llama_adapter_lora_init(model: *mut llama_model, path: *const c_char) -> *mut llama_adapter_lora
        = |real| events::load_lora(real);
    fn llama_adapter_lora_init_from_file_ptr(
        model: *mut llama_model, file: *mut libc::FILE,
    ) -> *mut llama_adapter_lora = |real| events::load_lora(real);
    fn llama_adapter_lora_free(adapter: *mut llama_adapter_lora) = |real| {
        events::free_lora(adapter.addr());
        events::wait(real)
    };
    fn llama_set_adapters_lora(
        ctx: *mut llama_context, adapters: *mut *mut llama_adapter_lora, count: usize, scales: *mut f32,
    ) -> i32 = |real| {
        let loras = (0..count).map(|index| ((*adapters.add(index)).addr(), *scales.add(index)));
        events::adapt(Context::from_raw(ctx), AdapterChange::Loras(loras.collect()), real)
    };
    fn llama_set_adapter_cvec(
        ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32,
    ) -> i32
        = |real| events::adapt(Context::from_raw(ctx), control_vector(data, len, width, (first, last)), real);
});

// The calls of versions before 2026.
hooks!(undeclared {
    fn llama_set_adapter_lora(ctx: *mut llama_context, adapter: *mut llama_adapter_lora, scale: f32) -> i32
        = |real| events::adapt(Context::from_raw(ctx), AdapterChange::Lora(adapter.addr(), scale), real);
    fn llama_rm_adapter_lora(ctx: *mut llama_context, adapter: *mut llama_adapter_lora) -> i32
        = |real| events::adapt(Context::from_raw(ctx), AdapterChange::Lora(adapter.addr(), 0.0), real);
    fn llama_clear_adapter_lora(ctx: *mut llama_context) = |real| {
        events::adapt(Context::from_raw(ctx), AdapterChange::Loras(Vec::new()), || {
            real();
            0
        });
    };
    fn llama_apply_adapter_cvec(
        ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32,
    ) -> i32
        = |real| events::adapt(Context::from_raw(ctx), control_vector(data, len, width, (first, last)), real);
});
