#!/bin/sh
# Runs the kernel benchmarks, which end with a table of speeds.
set -eu

fail() {
    echo "$*"
    exit 1
}

if [ -n "$IDS" ]; then
    ids=$IDS
elif [ "$SIZE" = quick ]; then
    ids="^($DEVICE-copy/|cpu-quantize/ggml)"
else
    ids="^(cpu|$DEVICE)-"
fi

# Without a folder of its own, criterion asks cargo for one.
export CRITERION_HOME="$WORK/criterion" KVKEEP_BENCH_GGML="$BUNDLE/lib/ggml-avx2.so"
rm -rf "$CRITERION_HOME"

# llama.cpp's own restore is a peer. ggml finds its back ends in the working folder.
export KVKEEP_BENCH_LLAMA="$LLAMA" KVKEEP_BENCH_MODEL="$WORK/qwen7b-shape.gguf"
python3 "$BUNDLE/python/random_model.py" qwen7b-shape "$KVKEEP_BENCH_MODEL"
LD_LIBRARY_PATH=$("$BUNDLE/library-path.sh")
export LD_LIBRARY_PATH
[ ! -d "$LLAMA/bin" ] || cd "$LLAMA/bin"

# Times are shown as they come, in case the run is cut off. A pipeline hides the program's status.
report=$WORK/bench.txt passed=$WORK/bench.passed
rm -f "$passed"
{ "$BUNDLE/bin/kernel-benchmarks" --bench --quiet "$ids" 2>&1 && : >"$passed"; } | tee "$report" |
    grep --line-buffered -Ev '^$|^Benchmarking |^Warning: Unable to complete|^ +thrpt:'
[ -f "$passed" ] || exit 1
if [ -n "$IDS" ]; then
    grep -q '^|' "$report" || fail "no id matches $IDS"
else
    grep -q "^| $DEVICE-" "$report" || fail "$DEVICE was not measured"
fi
