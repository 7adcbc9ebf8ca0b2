//! Models and contexts come and go.

use std::ffi::c_char;

use kvkeep_llama::sys::bindings::{llama_context, llama_model};
use kvkeep_llama::{Context, events};

use super::OpaqueParams;

fn free_model(model: *mut llama_model, real: impl FnOnce()) {
    events::free_model(model.addr());
    events::wait(real);
}

/// # Safety
///
/// llama.cpp has just returned this.
unsafe fn created(ctx: *mut llama_context) -> *mut llama_context {
    // SAFETY: it is null or live, and is freed through a hook.
    events::create(unsafe { Context::from_raw(ctx) });
    ctx
}

hooks!(undeclared {
    fn llama_model_load_from_file(path: *const c_char, params: OpaqueParams) -> *mut llama_model
        = |real| events::load_model(real);
    fn llama_load_model_from_file(path: *const c_char, params: OpaqueParams) -> *mut llama_model
        = |real| events::load_model(real);
    fn llama_model_load_from_splits(
        paths: *mut *const c_char, count: usize, params: OpaqueParams,
    ) -> *mut llama_model = |real| events::load_model(real);
    fn llama_free_model(model: *mut llama_model) = |real| free_model(model, real);

    fn llama_init_from_model(model: *mut llama_model, params: OpaqueParams) -> *mut llama_context
        = |real| created(real());
    fn llama_new_context_with_model(model: *mut llama_model, params: OpaqueParams) -> *mut llama_context
        = |real| created(real());
});

hooks!(declared {
    fn llama_model_free(model: *mut llama_model) = |real| free_model(model, real);
    fn llama_free(ctx: *mut llama_context) = |real| {
        events::free(Context::from_raw(ctx));
        events::wait(real)
    };
});
