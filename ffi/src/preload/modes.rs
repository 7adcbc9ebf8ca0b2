//! The settings that change what a context computes.

#![allow(non_snake_case)]

use std::slice;

use kvkeep_llama::sys::bindings::{llama_adapter_lora, llama_context, llama_model};
use kvkeep_llama::{Context, Mode, events};

use super::OpaqueParams;

hooks!(declared {
    fn llama_set_warmup(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Warmup, on, real);
    fn llama_set_embeddings(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Embeddings, on, real);
    fn llama_set_causal_attn(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::NonCausal, !on, real);
    fn llama_set_adapters_lora(
        ctx: *mut llama_context, adapters: *mut *mut llama_adapter_lora, count: usize, scales: *mut f32,
    ) -> i32 = |real| {
        let on = count > 0 && slice::from_raw_parts(scales, count).iter().any(|scale| *scale != 0.0);
        events::set_mode(Context::from_raw(ctx), Mode::Lora, on, real)
    };
    fn llama_set_adapter_cvec(
        ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32,
    ) -> i32 = |real| events::set_mode(Context::from_raw(ctx), Mode::ControlVector, !data.is_null(), real);
});

hooks!(undeclared {
    fn llama_opt_init(ctx: *mut llama_context, model: *mut llama_model, params: OpaqueParams)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Training, true, real);

    // The adapters' calls in versions before 2026.
    fn llama_set_adapter_lora(ctx: *mut llama_context, adapter: *mut llama_adapter_lora, scale: f32) -> i32
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Lora, true, real);
    fn llama_clear_adapter_lora(ctx: *mut llama_context)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Lora, false, real);
    fn llama_apply_adapter_cvec(
        ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32,
    ) -> i32 = |real| events::set_mode(Context::from_raw(ctx), Mode::ControlVector, !data.is_null(), real);

    // The C++ calls of draft heads, whose own getters take indices that we do not translate. The
    // last of them is per layer, so turning one off says nothing of the others.
    fn _Z29llama_set_embeddings_pre_normP13llama_contextb(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::HiddenStates, on, real);
    fn _Z29llama_set_embeddings_pre_normP13llama_contextbb(ctx: *mut llama_context, on: bool, masked: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::HiddenStates, on, real);
    fn _Z26llama_set_embeddings_nextnP13llama_contextbb(ctx: *mut llama_context, on: bool, masked: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::HiddenStates, on, real);
    fn _Z30llama_set_embeddings_layer_inpP13llama_contextjb(ctx: *mut llama_context, layer: u32, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::HiddenStates, true, real);
});
