//! The symbols that `llama.h` does not declare. A mangled name fixes the types of the arguments.

/// The linker's name for a private function that we call or hook, as a string literal.
#[macro_export]
macro_rules! private_symbol {
    // The table of cells: `llama_kv_cache`.
    (find_slot) => {
        "_ZNK14llama_kv_cache9find_slotERK12llama_ubatchb"
    };
    (operator_delete) => {
        "_ZdlPv"
    };
    (apply_ubatch) => {
        "_ZN14llama_kv_cache12apply_ubatchERKNS_9slot_infoERK12llama_ubatch"
    };
    (state_write) => {
        "_ZNK14llama_kv_cache11state_writeER16llama_io_write_iij"
    };
    (state_write_meta) => {
        "_ZNK14llama_kv_cache16state_write_metaER16llama_io_write_iRKNS_13cell_ranges_tEi"
    };
    (state_write_data) => {
        "_ZNK14llama_kv_cache16state_write_dataER16llama_io_write_iRKNS_13cell_ranges_tE"
    };
    (seq_rm) => {
        "_ZN14llama_kv_cache6seq_rmEiii"
    };
    (seq_pos_max) => {
        "_ZNK14llama_kv_cache11seq_pos_maxEi"
    };
    (get_has_shift) => {
        "_ZNK14llama_kv_cache13get_has_shiftEv"
    };
    (get_n_stream) => {
        "_ZNK14llama_kv_cache12get_n_streamEv"
    };
    (max_parallel_sequences) => {
        "llama_max_parallel_sequences"
    };

    // Inputs of a graph. `_caller` is for builds that inline the other, or hide it from `ld --wrap`.
    (set_input_attn_mask) => {
        "_ZNK14llama_kv_cache19set_input_attn_maskERK13llm_attn_maskPK12llama_ubatchb"
    };
    (set_input_attn_mask_caller) => {
        "_ZNK22llama_kv_cache_context19set_input_attn_maskERK13llm_attn_maskPK12llama_ubatchb"
    };
    (set_input_sampling) => {
        "_ZN24llm_graph_input_sampling9set_inputEPK12llama_ubatch"
    };

    // Requests: llama-server's `server_tokens`.
    (validate) => {
        "_ZNK13server_tokens8validateEPK13llama_context"
    };
    (get_common_prefix) => {
        "_ZNK13server_tokens17get_common_prefixERKS_"
    };
    (keep_first) => {
        "_ZN13server_tokens10keep_firstEm"
    };

    // Counts: llama-server's `server_slot_stats`, and the JSON that it makes.
    (stats_to_json) => {
        "_ZNK17server_slot_stats7to_jsonEv"
    };
    (dump_json) => {
        "_ZNK11common_json4dumpB5cxx11Ei"
    };
    (destroy_json) => {
        "_ZN11common_jsonD1Ev"
    };

    // Functions of `llama-ext.h`.
    (set_decision_order) => {
        "_Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order"
    };
    (set_decision_group) => {
        "_Z34llama_batch_ext_set_decision_groupP15llama_batch_extii"
    };

    // Before 1.0.0.
    (set_input_kq_mask) => {
        "_ZNK14llama_kv_cache17set_input_kq_maskEP11ggml_tensorPK12llama_ubatchb"
    };
    (set_input_kq_mask_caller) => {
        "_ZNK22llama_kv_cache_context17set_input_kq_maskEP11ggml_tensorPK12llama_ubatchb"
    };
    (set_input_k_rot) => {
        "_ZNK14llama_kv_cache15set_input_k_rotEP11ggml_tensor"
    };
    (set_embeddings_pre_norm) => {
        "_Z29llama_set_embeddings_pre_normP13llama_contextb"
    };
    (set_embeddings_pre_norm_masked) => {
        "_Z29llama_set_embeddings_pre_normP13llama_contextbb"
    };
    (set_embeddings_nextn) => {
        "_Z26llama_set_embeddings_nextnP13llama_contextbb"
    };
    (set_embeddings_layer_inp) => {
        "_Z30llama_set_embeddings_layer_inpP13llama_contextjb"
    };
    (get_embeddings_pre_norm_ith) => {
        "_Z33llama_get_embeddings_pre_norm_ithP13llama_contexti"
    };
    (get_embeddings_nextn_ith) => {
        "_Z30llama_get_embeddings_nextn_ithP13llama_contexti"
    };

    // Until August 2025, llama.cpp defragmented by itself.
    (schedule_defrag) => {
        "llama_kv_self_defrag"
    };
    (defrag_prepare) => {
        "_ZNK14llama_kv_cache14defrag_prepareEi"
    };
    (unified_defrag_prepare) => {
        "_ZNK22llama_kv_cache_unified14defrag_prepareEi"
    };
}
