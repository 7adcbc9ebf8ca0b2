#!/bin/sh
# Runs the kernel tests on the processor and on the GPU, and then the kernels on cust's tensors.
set -eu

"$BUNDLE/bin/host-kernel-tests"
"$BUNDLE/bin/api-kernel-tests" host
if [ "$DEVICE" = cpu ]; then
    # This shows no more than that the program starts.
    "$BUNDLE/bin/gpu-kernel-tests" --list
else
    "$BUNDLE/gpu-tests.sh"
    # It is linked with the driver, so it cannot even start without one.
    "$BUNDLE/bin/cust-owner"
    "$BUNDLE/bin/gpu-pool-tests" --include-ignored
    "$BUNDLE/bin/api-kernel-tests" gpu
fi
