//! Holds the kernels to what the real ggml and llama.cpp compute.

mod ggml;
mod host_cache;
mod q8_0;
mod rope;
mod tensor_calls;
