#!/bin/sh
# Runs the kernel tests on the processor and on the GPU.
set -eu

"$BUNDLE/bin/host-kernel-tests"
if [ "$DEVICE" = cpu ]; then
    # This shows no more than that the program starts.
    "$BUNDLE/bin/gpu-kernel-tests" --list
else
    "$BUNDLE/gpu-tests.sh"
fi
