#!/bin/sh
# Builds ggml's CUDA back end for Hopper as FOLDER/bin/libggml-cuda.so. An interrupted run carries on.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: build-ggml-cuda.sh LLAMA_SOURCE TOOLKIT FOLDER" >&2
    exit 2
fi
toolkit=$(realpath "$2")

cmake -S "$1" -B "$3" -G Ninja --log-level=ERROR -DCMAKE_SUPPRESS_REGENERATION=ON \
    -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DCMAKE_SKIP_RPATH=ON -DGGML_CUDA=ON \
    "-DCMAKE_CUDA_COMPILER=$toolkit/bin/nvcc" "-DCUDAToolkit_ROOT=$toolkit" \
    "-DCMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-90-real}" -DGGML_CUDA_GRAPHS=ON -DGGML_CUDA_NCCL=OFF \
    '-DGGML_CUDA_FA_QUANTS=f16-f16;q8_0-q8_0' -C "$(dirname "$0")/../../scripts/llama-tests.cmake" >&2
cmake --build "$3" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target ggml-cuda >&2
