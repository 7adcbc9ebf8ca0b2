#!/bin/sh
# Builds the decoder against llama.cpp, and has restore/check.py run it.
set -eu

if ! grep -qs llama_process "$LLAMA/include/llama.h"; then
    echo "$LLAMA/include has no llama.h with llama_process: llama.cpp 0.6.0 or later is needed"
    exit 1
fi
scratch=$WORK/restore
rm -rf "$scratch"
mkdir "$scratch"
trap 'rm -rf "$scratch"' EXIT

c++ -std=c++17 -O1 -Wall -Wextra -Wno-deprecated-declarations -I"$LLAMA/include" "$BUNDLE"/restore/*.cpp -o "$scratch/decoder" \
    -rdynamic -L"$LLAMA/lib" -lllama -lggml-base -ldl -Wl,--allow-shlib-undefined

LD_LIBRARY_PATH=$("$BUNDLE/library-path.sh")
export LD_LIBRARY_PATH
# ggml finds its back ends there.
[ ! -d "$LLAMA/bin" ] || cd "$LLAMA/bin"

python3 "$BUNDLE/restore/check.py" --kvkeep "$BUNDLE/bin/kvkeep" --decoder "$scratch/decoder" \
    --work "$scratch" --device "$DEVICE" --size "$SIZE" --cases="$CASES"
