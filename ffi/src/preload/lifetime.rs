//! Models and contexts come and go.

use std::ffi::c_char;

use kvkeep_llama::sys::bindings::{llama_context, llama_model};
use kvkeep_llama::{Context, events};

use super::OpaqueParams;

hooks!(undeclared {
    fn llama_model_load_from_file(path: *const c_char, params: OpaqueParams) -> *mut llama_model
        = |real| events::load_model(real);
    fn llama_load_model_from_file(path: *const c_char, params: OpaqueParams) -> *mut llama_model
        = |real| events::load_model(real);
    fn llama_model_load_from_splits(
        paths: *mut *const c_char, count: usize, params: OpaqueParams,
    ) -> *mut llama_model = |real| events::load_model(real);
});

hooks!(declared {
    fn llama_model_free(model: *mut llama_model) = |real| {
        events::free_model(model.addr());
        events::wait(real)
    };
    fn llama_free_model(model: *mut llama_model) = |real| {
        events::free_model(model.addr());
        events::wait(real)
    };
    fn llama_free(ctx: *mut llama_context) = |real| {
        events::free(Context::from_raw(ctx));
        events::wait(real)
    };
});
