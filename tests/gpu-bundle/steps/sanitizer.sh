#!/bin/sh
# Runs the GPU's kernel tests under compute-sanitizer, where that can find a planted bug.
set -eu

skip() {
    echo "$*"
    exit "$SKIPPED"
}

[ "$DEVICE" = cuda ] || skip "it needs a GPU"
for program in compute-sanitizer nvcc; do
    command -v "$program" >/dev/null || skip "$program is not on PATH"
done

# In some sandboxes it starts, and then refuses the GPU.
nvcc -arch=native "$BUNDLE/probes/stray_write.cu" -o "$WORK/stray-write"
report=$(compute-sanitizer "$WORK/stray-write" 2>&1) || true
if ! echo "$report" | grep -q 'Invalid __global__ write'; then
    echo "$report"
    skip "compute-sanitizer does not find a planted bug on this machine"
fi

# The tests hand bad addresses to the driver on purpose, so its error codes are not findings.
for tool in memcheck synccheck racecheck; do
    "$BUNDLE/gpu-tests.sh" compute-sanitizer --tool "$tool" --error-exitcode 1 \
        --report-api-errors no
done
