#!/bin/sh
# Prints the LD_LIBRARY_PATH with which the bundle's llama.cpp loads.
set -eu

# The loader need not know where the toolkit is.
libraries=$LLAMA/lib
if [ "$DEVICE" = cuda ] && nvcc=$(command -v nvcc); then
    toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
    libraries=$libraries:$WORK/cublas/lib:$toolkit/lib64:$toolkit/targets/x86_64-linux/lib
fi
echo "$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
