//! The store and its tiers, with a KV cache in plain memory in the place of llama.cpp.

mod folder;
mod identity;
mod lookup;
mod support;
mod tiers;
