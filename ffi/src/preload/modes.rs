//! The settings that change what a context computes.

#![allow(non_snake_case)]

use kvkeep_llama::sys::bindings::{llama_context, llama_model};
use kvkeep_llama::{Context, Mode, events};

use super::OpaqueParams;

hooks!(declared {
    fn llama_set_warmup(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Warmup, on, real);
    fn llama_set_embeddings(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Embeddings, on, real);
    fn llama_set_causal_attn(ctx: *mut llama_context, on: bool)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::NonCausal, !on, real);
});

hooks!(undeclared {
    fn llama_opt_init(ctx: *mut llama_context, model: *mut llama_model, params: OpaqueParams)
        = |real| events::set_mode(Context::from_raw(ctx), Mode::Training, true, real);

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
