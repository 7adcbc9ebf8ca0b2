#!/bin/sh
# Builds ggml's row conversions for this processor, unless that is done, and prints the library's path.
#
#     build-ggml.sh [ARCHITECTURE]    # one of the compiler's -march, to run on another machine
set -eu

cd "$(dirname "$0")/.."
version=$(sed -n 's/^LLAMA_VERSION := //p' scripts/llama.mk)
source=.deps/llama.cpp-$version
march=-march=${1:-native}
# The compiler's macros tell one processor from another.
recipe=$(${CC:-cc} "$march" -dM -E - </dev/null | sort | cat - benches/build-ggml.sh | cksum)
library=$PWD/.deps/ggml/$version-${recipe%% *}.so

if [ ! -f "$library" ]; then
    make "$source" >&2
    echo "Building ggml with $march into $library" >&2
    mkdir -p "$(dirname "$library")"
    scratch=$(mktemp -d "$library.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    echo '{ global: ggml_cpu_fp16_to_fp32; ggml_cpu_fp32_to_fp16;
        quantize_row_q8_0; dequantize_row_q8_0; local: *; };' >"$scratch/exports"

    # The linker drops all that these four do not use, so the rest of ggml is not needed.
    ggml=$source/ggml
    ${CC:-cc} -std=gnu11 -O3 -DNDEBUG -D_GNU_SOURCE "$march" -fPIC -shared \
        -ffunction-sections -fdata-sections -Wl,--gc-sections,--version-script="$scratch/exports" \
        -I "$ggml/include" -I "$ggml/src" -I "$ggml/src/ggml-cpu" "$ggml/src/ggml-quants.c" \
        "$ggml/src/ggml-cpu/ggml-cpu.c" "$ggml/src/ggml-cpu/arch/x86/quants.c" \
        -lm -o "$scratch/library"
    mv "$scratch/library" "$library"
fi
echo "$library"
