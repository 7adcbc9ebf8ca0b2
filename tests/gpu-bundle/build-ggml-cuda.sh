#!/bin/sh
# Builds ggml's CUDA back end as FOLDER/bin/libggml-cuda.so, for Hopper unless CUDAARCHS names
# other cards. It needs no GPU. An interrupted run carries on.
set -eu

if [ $# -ne 2 ]; then
    echo "usage: build-ggml-cuda.sh LLAMA_SOURCE FOLDER" >&2
    exit 2
fi
scripts=$(dirname "$0")/../../scripts
deps=$(realpath "$(dirname "$2")")
toolkit=$deps/cuda-13
"$scripts/conda-env.sh" "$toolkit" cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-dev_linux-64 \
    cuda-nvvm-impl cuda-cudart-dev cuda-driver-dev cuda-cccl libcublas-dev
# ggml needs just the header of NVML, whose version does not matter.
"$scripts/conda-env.sh" "$deps/cuda-nvml" cuda-nvml-dev=13.1
export CPATH="$deps/cuda-nvml/targets/x86_64-linux/include"

cmake -S "$1" -B "$2" -G Ninja --log-level=ERROR -DCMAKE_SUPPRESS_REGENERATION=ON \
    -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DCMAKE_SKIP_RPATH=ON -DGGML_CUDA=ON \
    "-DCMAKE_CUDA_COMPILER=$toolkit/bin/nvcc" "-DCUDAToolkit_ROOT=$toolkit" \
    "-DCMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-90-real}" -DGGML_CUDA_GRAPHS=ON -DGGML_CUDA_NCCL=OFF \
    '-DGGML_CUDA_FA_QUANTS=f16-f16;q8_0-q8_0' -C "$scripts/llama-tests.cmake" >&2
cmake --build "$2" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target ggml-cuda >&2
