#!/bin/sh
# Prints the LD_LIBRARY_PATH with which the bundle's llama.cpp loads.
set -eu

# The loader need not know where the toolkit is. PyTorch brings cuBLAS to machines that have none.
libraries=$LLAMA/lib
if [ "$DEVICE" = cuda ]; then
    libraries=$libraries:${CUDA_HOME:-/usr/local/cuda}/lib64
    libraries=$libraries$(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null |
        while read -r folder; do
            find -H "$folder" \( -name libcublas.so.13 -o -name libcudart.so.13 \) -printf ':%h'
        done)
fi
echo "$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
