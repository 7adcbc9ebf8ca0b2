#!/usr/bin/env bash
# Rewrites src/sys/bindings.rs from a llama.cpp source tree. Needs bindgen-cli and libclang, which
# nobody else needs: the result is committed.
set -euo pipefail
tree=${1:?usage: generate-bindings.sh LLAMA_CPP_SOURCE}
cd "$(dirname "$0")"

# Declare just the functions that the `declared` tables name.
functions=$(grep -hoP '^\s+fn \K(llama|ggml)_\w+(?=\()' src/sys/real.rs ../ffi/src/preload/*.rs |
    sort -u | paste -sd '|')

bindgen "$tree/include/llama.h" --output src/sys/bindings.rs \
    --allowlist-function "$functions" \
    --allowlist-var 'LLAMA_STATE_SEQ_FLAGS_.*' --allowlist-type ggml_tensor_flag \
    --opaque-type 'FILE|_IO_.*' --blocklist-type 'FILE|_IO_.*|__off.*' \
    --raw-line 'use libc::FILE;' \
    --override-abi '.*=C-unwind' --merge-extern-blocks --no-prepend-enum-name \
    --no-doc-comments --no-layout-tests --rust-edition 2024 --rust-target 1.85 \
    -- -I "$tree/ggml/include"
rustfmt --edition 2024 src/sys/bindings.rs
