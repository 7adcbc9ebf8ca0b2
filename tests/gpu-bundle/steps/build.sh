#!/bin/sh
# Builds llama.cpp from the source in the bundle, with CUDA for this machine's GPU alone.
set -eu

fail() {
    echo "$*"
    exit 1
}

# The arguments are nvcc's.
links_cublas() {
    nvcc "$@" "$BUNDLE/probes/cublas.cu" -lcublas -o "$WORK/cublas-probe"
}

# PyTorch brings cuBLAS to machines whose toolkit has none. Its folder lacks the names that a linker
# looks for, and holds other headers that must not hide the toolkit's, so links pick what is needed.
borrow_cublas_from_python() {
    header=$(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null |
        while read -r folder; do find -H "$folder" -name cublas_v2.h; done | head -n 1)
    [ -n "$header" ] || return 1
    package=$(dirname "$(dirname "$header")")
    echo "The toolkit has no cuBLAS. Trying the one in $package"
    mkdir -p "$cublas/include" "$cublas/lib"
    ln -s "$package"/include/cublas*.h "$cublas/include/"
    for name in libcublas libcublasLt; do
        ln -s "$package/lib/$name".so.* "$cublas/lib/"
        ln -s "$package/lib/$name".so.* "$cublas/lib/$name.so"
    done
}

if [ -n "$PREBUILT" ]; then
    [ -f "$LLAMA/lib/libllama.so" ] || fail "$LLAMA has no lib/libllama.so"
    echo "$LLAMA is used instead"
    exit "$SKIPPED"
fi

set --
if [ "$DEVICE" = cuda ]; then
    if [ -z "${CUDAARCHS:-}" ]; then
        capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader) ||
            fail "nvidia-smi finds no GPU: $capabilities"
        CUDAARCHS=$(echo "$capabilities" | sort -u | sed 's/\.//; s/$/-real/' | paste -s -d ';')
    fi
    set -- -DGGML_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS" -DGGML_CUDA_GRAPHS=ON \
        -DGGML_CUDA_NCCL=OFF -DGGML_CUDA_FA_QUANTS=f16-f16,q8_0-q8_0

    cublas=$WORK/cublas
    rm -rf "$cublas"
    if ! links_cublas; then
        { borrow_cublas_from_python && links_cublas "-I$cublas/include" "-L$cublas/lib"; } ||
            fail "nvcc cannot build a program with cuBLAS: install it (libcublas-dev)"
        set -- "$@" "-DCMAKE_CUDA_FLAGS=-I$cublas/include" \
            "-DCUDA_cublas_LIBRARY=$cublas/lib/libcublas.so" \
            "-DCUDA_cublasLt_LIBRARY=$cublas/lib/libcublasLt.so"
    fi
fi

# Unpacked only once, or a build that was cut off would start again.
archive=$(ls "$BUNDLE"/llama-cpp-*.tar.gz)
source=$WORK/$(basename "$archive" .tar.gz)
if [ ! -d "$source" ]; then
    mkdir -p "$source.partial"
    tar -xzf "$archive" -C "$source.partial"
    mv "$source.partial" "$source"
fi
"$BUNDLE/build-llama.sh" "$source" "$LLAMA" "$@"
echo "llama.cpp is in $LLAMA"
