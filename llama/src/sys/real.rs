//! The functions of llama.cpp and ggml that we call. Calls from here never meet our own hooks.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

use super::bindings::{self, *};

macro_rules! declared {
    ($list:ident { $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)* }) => {
        static $list: &[(&str, fn() -> Option<NonNull<c_void>>)] = &[$((stringify!($name), || {
            crate::symbol!(stringify!($name)).address()
        })),*];
        $(
            // The compiler checks the signature against the header's.
            const _: unsafe extern "C-unwind" fn($($type),*) $(-> $result)? = bindings::$name;

            /// # Safety
            ///
            /// That of the C function.
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the signature is the header's, and the caller vouches for the arguments.
                unsafe { crate::call_real!(stringify!($name), ($($argument: $type),*) $(-> $result)?) }
            }
        )*
    };
}

declared!(REQUIRED {
    fn llama_synchronize(ctx: *mut llama_context);
    fn llama_set_causal_attn(ctx: *mut llama_context, causal: bool);
    fn llama_get_model(ctx: *const llama_context) -> *const llama_model;
    fn llama_get_memory(ctx: *const llama_context) -> llama_memory_t;
    fn llama_n_ctx(ctx: *const llama_context) -> u32;
    fn llama_n_batch(ctx: *const llama_context) -> u32;
    fn llama_n_ubatch(ctx: *const llama_context) -> u32;
    fn llama_n_seq_max(ctx: *const llama_context) -> u32;
    fn llama_pooling_type(ctx: *const llama_context) -> llama_pooling_type;
    fn llama_model_rope_type(model: *const llama_model) -> llama_rope_type;
    fn llama_model_has_encoder(model: *const llama_model) -> bool;
    fn llama_model_get_vocab(model: *const llama_model) -> *const llama_vocab;
    fn llama_model_n_ctx_train(model: *const llama_model) -> i32;
    fn llama_vocab_bos(vocab: *const llama_vocab) -> llama_token;
    fn llama_vocab_n_tokens(vocab: *const llama_vocab) -> i32;
    fn llama_vocab_type(vocab: *const llama_vocab) -> llama_vocab_type;
    fn llama_vocab_get_attr(vocab: *const llama_vocab, token: llama_token) -> llama_token_attr;
    fn llama_token_to_piece(
        vocab: *const llama_vocab, token: llama_token, text: *mut c_char, size: i32, strip: i32,
        special: bool,
    ) -> i32;
    fn llama_model_meta_val_str(
        model: *const llama_model, key: *const c_char, value: *mut c_char, size: usize,
    ) -> i32;
    fn llama_get_logits_ith(ctx: *mut llama_context, index: i32) -> *mut f32;
    fn llama_memory_seq_pos_min(memory: llama_memory_t, seq: llama_seq_id) -> llama_pos;
    fn llama_memory_seq_pos_max(memory: llama_memory_t, seq: llama_seq_id) -> llama_pos;
    fn llama_memory_seq_rm(
        memory: llama_memory_t, seq: llama_seq_id, from: llama_pos, to: llama_pos,
    ) -> bool;
    fn llama_state_seq_get_size(ctx: *mut llama_context, seq: llama_seq_id) -> usize;
    fn llama_state_seq_get_data(
        ctx: *mut llama_context, state: *mut u8, size: usize, seq: llama_seq_id,
    ) -> usize;
    fn llama_state_seq_set_data(
        ctx: *mut llama_context, state: *const u8, size: usize, seq: llama_seq_id,
    ) -> usize;
    fn ggml_graph_n_nodes(graph: *mut ggml_cgraph) -> c_int;
    fn ggml_graph_node(graph: *mut ggml_cgraph, index: c_int) -> *mut ggml_tensor;
    fn ggml_op_name(op: ggml_op) -> *const c_char;
    fn ggml_type_name(kind: ggml_type) -> *const c_char;
    fn ggml_get_type_traits(kind: ggml_type) -> *const ggml_type_traits;
    fn ggml_nbytes(tensor: *const ggml_tensor) -> usize;
    fn ggml_backend_buffer_name(buffer: ggml_backend_buffer_t) -> *const c_char;
    fn ggml_backend_buffer_is_host(buffer: ggml_backend_buffer_t) -> bool;
    fn ggml_backend_sched_get_n_backends(sched: ggml_backend_sched_t) -> c_int;
    fn ggml_backend_sched_get_backend(sched: ggml_backend_sched_t, index: c_int) -> ggml_backend_t;
    fn ggml_backend_get_device(backend: ggml_backend_t) -> ggml_backend_dev_t;
    fn ggml_backend_synchronize(backend: ggml_backend_t);
    fn ggml_backend_event_new(device: ggml_backend_dev_t) -> ggml_backend_event_t;
    fn ggml_backend_event_record(event: ggml_backend_event_t, backend: ggml_backend_t);
    fn ggml_backend_event_synchronize(event: ggml_backend_event_t);
    fn ggml_backend_tensor_get(
        tensor: *const ggml_tensor, data: *mut c_void, offset: usize, size: usize,
    );
    fn ggml_backend_tensor_set(
        tensor: *mut ggml_tensor, data: *const c_void, offset: usize, size: usize,
    );
});

declared!(OPTIONAL {
    fn llama_decode(ctx: *mut llama_context, batch: llama_batch) -> i32;
    fn llama_get_causal_attn(ctx: *const llama_context) -> bool;
    fn llama_get_ctx_other(ctx: *mut llama_context) -> *mut llama_context;
    fn llama_set_adapter_cvec(
        ctx: *mut llama_context, data: *const f32, len: usize, width: i32, first: i32, last: i32,
    ) -> i32;
    fn llama_model_n_embd_inp(model: *const llama_model) -> i32;
    fn llama_model_n_swa(model: *const llama_model) -> i32;
    fn llama_set_adapters_lora(
        ctx: *mut llama_context, adapters: *mut *mut llama_adapter_lora, count: usize, scales: *mut f32,
    ) -> i32;
    fn llama_n_rs_seq(ctx: *const llama_context) -> u32;
    fn llama_state_seq_get_size_ext(ctx: *mut llama_context, seq: llama_seq_id, flags: u32) -> usize;
    fn llama_state_seq_get_data_ext(
        ctx: *mut llama_context, state: *mut u8, size: usize, seq: llama_seq_id, flags: u32,
    ) -> usize;
    fn llama_state_seq_set_data_ext(
        ctx: *mut llama_context, state: *const u8, size: usize, seq: llama_seq_id, flags: u32,
    ) -> usize;
    fn llama_process(
        ctx: *mut llama_context, kind: llama_process_type, batch: *mut llama_batch_ext,
    ) -> i32;
    fn llama_batch_ext_init(ctx: *mut llama_context) -> *mut llama_batch_ext;
    fn llama_batch_ext_free(batch: *mut llama_batch_ext);
    fn llama_batch_ext_add_token(batch: *mut llama_batch_ext, seq: i32, token: i32) -> i32;
    fn llama_batch_ext_add_embd(batch: *mut llama_batch_ext, seq: i32, embd: llama_embd) -> i32;
    fn llama_batch_ext_add_embd_row(batch: *mut llama_batch_ext, seq: i32, row: i32) -> i32;
    fn llama_batch_ext_set_embd_token(batch: *mut llama_batch_ext, index: i32, embd: llama_embd) -> bool;
    fn llama_batch_ext_set_embd_state(batch: *mut llama_batch_ext, index: i32, embd: llama_embd) -> bool;
    fn llama_batch_ext_set_embd_state_row(batch: *mut llama_batch_ext, index: i32, row: i32) -> bool;
    fn llama_model_n_embd(model: *const llama_model) -> i32;
    fn llama_model_n_embd_out(model: *const llama_model) -> i32;
    fn llama_model_n_layer_nextn(model: *const llama_model) -> i32;
    fn llama_set_nextn_layer_offset(ctx: *mut llama_context, offset: i32);
    fn llama_get_embeddings_nextn(ctx: *mut llama_context) -> *mut f32;
    fn llama_get_embeddings_layer_inp(ctx: *mut llama_context, layer: u32) -> *mut f32;
    fn llama_set_embeddings_nextn_rows(
        ctx: *mut llama_context, first: i64, rows: i64, values: *const f32,
    ) -> bool;
    fn llama_batch_ext_set_pos(batch: *mut llama_batch_ext, index: i32, at: *const i32) -> bool;
    fn llama_batch_ext_set_output_logits(batch: *mut llama_batch_ext, index: i32, on: bool) -> bool;
    fn ggml_commit() -> *const c_char;
    fn ggml_version() -> *const c_char;
    fn ggml_backend_tensor_get_2d(
        tensor: *const ggml_tensor, data: *mut c_void, offset: usize, size: usize,
        copies: usize, tensor_stride: usize, data_stride: usize,
    );
    fn ggml_backend_tensor_set_2d(
        tensor: *mut ggml_tensor, data: *const c_void, offset: usize, size: usize,
        copies: usize, tensor_stride: usize, data_stride: usize,
    );
});

/// The address of one of the functions above.
pub fn address_of(name: &str) -> Option<NonNull<c_void>> {
    REQUIRED.iter().chain(OPTIONAL).find(|(known, _)| *known == name).and_then(|(_, find)| find())
}

/// The first function that we need and this llama.cpp lacks.
pub fn first_missing() -> Option<&'static str> {
    let missing = REQUIRED.iter().find(|(_, find)| find().is_none()).map(|(name, _)| *name);
    let can_decode = address_of("llama_process").or_else(|| address_of("llama_decode")).is_some();
    missing.or((!can_decode).then_some("llama_process"))
}
