#!/bin/sh
# Builds ggml's row conversions for AVX2, unless that is done, and prints the library's path.
#
# Packaged builds are scalar or choose AVX-512, and neither is a fair peer for AVX2 kernels.
set -eu

cd "$(dirname "$0")/.."
version=$(sed -n 's/^LLAMA_VERSION := //p' scripts/llama.mk)
source=.deps/llama.cpp-$version
library=$PWD/.deps/ggml-avx2/$version-$(cksum <benches/build-ggml.sh | cut -d ' ' -f 1).so

if [ ! -f "$library" ]; then
    make "$source" >&2
    echo "Building ggml for AVX2 into $library" >&2
    mkdir -p "$(dirname "$library")"
    scratch=$(mktemp -d "$library.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    echo '{ global: ggml_cpu_fp16_to_fp32; ggml_cpu_fp32_to_fp16;
        quantize_row_q8_0; dequantize_row_q8_0; local: *; };' >"$scratch/exports"

    # The linker drops all that these four do not use, so the rest of ggml is not needed.
    ggml=$source/ggml
    ${CC:-cc} -std=gnu11 -O3 -DNDEBUG -D_GNU_SOURCE -mavx2 -mf16c -mfma -mbmi2 -fPIC -shared \
        -ffunction-sections -fdata-sections -Wl,--gc-sections,--version-script="$scratch/exports" \
        -I "$ggml/include" -I "$ggml/src" -I "$ggml/src/ggml-cpu" "$ggml/src/ggml-quants.c" \
        "$ggml/src/ggml-cpu/ggml-cpu.c" "$ggml/src/ggml-cpu/arch/x86/quants.c" \
        -lm -o "$scratch/library"
    mv "$scratch/library" "$library"
fi
echo "$library"
