#!/bin/sh
# Builds and collects all that run.sh needs into FOLDER. Run it from the repository's root.
set -eu

MAX_MIB=55

if [ $# -lt 3 ] || [ $# -gt 4 ]; then
    echo "usage: assemble.sh LLAMA_PREFIX PYTHON FOLDER [LIBGGML_CUDA]" >&2
    exit 2
fi
llama=$1 python=$2 folder=${3%/} ggml_cuda=${4:-}
here=$(dirname "$0")
bundle=$folder.partial

# Builds the program that the last of the other arguments names, and carries it under NAME.
carry_program() {
    name=$1
    shift
    messages=$(cargo build --locked --message-format=json-render-diagnostics "$@")
    for target; do :; done
    program=$(echo "$messages" | sed -n "/\"name\":\"$target\"/s/.*\"executable\":\"\([^\"]*\)\".*/\1/p")
    strip -o "$bundle/bin/$name" "$program"
}

# Carries a package's Python files and its licence. Nothing compiled is taken, so any Python will do.
carry_python_package() {
    mkdir "$bundle/python/$1"
    cp "$packages/$1"/*.py "$packages/$2"-*.dist-info/licenses/LICENSE "$bundle/python/$1/"
}

rm -rf "$folder" "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib" "$bundle/python" "$bundle/restore" \
    "$bundle/llama/bin" "$bundle/llama/lib"

# A rehearsal times nothing, so it takes what the tests build anyway.
profile=--profile=$([ -n "$ggml_cuda" ] && echo release || echo dev)
carry_program kvkeep --release --workspace --bin kvkeep
carry_program table --workspace --test table
carry_program host-kernel-tests "$profile" --workspace --test kernels
carry_program gpu-kernel-tests "$profile" --workspace --test gpu
carry_program gpu-pool-tests "$profile" --workspace --test gpu_pools
carry_program cust-owner "$profile" --package kvkeep-cust --features cust --bin cust-owner
carry_program kernel-benchmarks "$profile" --workspace --bench kernels
strip -o "$bundle/lib/libkvkeep.so.0" "${CARGO_TARGET_DIR:-target}"/libkvkeep/*/release/libkvkeep.so
cc -O1 -I ffi/include tests/c/abi/kernels.c -o "$bundle/bin/api-kernel-tests" \
    -L "$bundle/lib" -l:libkvkeep.so.0 -Wl,-rpath,"\$ORIGIN/../lib" -ldl -lm
ggml=$(benches/build-ggml.sh haswell)
strip -o "$bundle/lib/ggml-avx2.so" "$ggml"

for preload in count count_cuda_graphs; do
    cc -O1 -shared -fPIC -I "$llama/include" "tests/c/$preload.c" -o "$bundle/lib/$preload.so" -ldl
done

cp -R "$llama/include" "$bundle/llama/"
cp -P "$llama"/lib/*.so* "$bundle/llama/lib/"
rm "$bundle"/llama/lib/libggml-cpu.so "$bundle"/llama/lib/libggml-rpc.so "$bundle"/llama/lib/libggml-vulkan.so
# ggml looks for back ends beside the program, and in the working folder.
cp "$llama/bin/llama-server" "$llama/lib/libggml-cpu.so" ${ggml_cuda:+"$ggml_cuda"} "$bundle/llama/bin/"
find "$bundle/llama/bin" "$bundle/llama/lib" -type f -exec strip {} +
cp "$(dirname "$llama")"/llama.cpp-*/LICENSE "$bundle/llama/"

cp -R "$here/prerequisites.sh" "$here/gpu-tests.sh" "$here/library-path.sh" "$here/steps" \
    "$here/probes" LICENSE-APACHE LICENSE-MIT "$bundle/"
cp "$here"/restore/*.* "$bundle/restore/"

packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp scripts/random_model.py scripts/conversation_model.py scripts/gguf_file.py "$bundle/python/"
carry_python_package gguf gguf
carry_python_package yaml pyyaml

mkdir "$folder"
cp "$here/run.sh" "$folder/"
sed -n '/^## The GPU bundle/,$p' docs/benchmarking.md >"$folder/README.md"
# Only CUDA's code makes it worth the time to compress well.
tar -c -C "$bundle" . | xz --threads=0 "$([ -n "$ggml_cuda" ] && echo -6 || echo -0)" >"$folder/contents.tar.xz"
content=$(cd "$bundle" && find . -type f -exec sha256sum {} + | sort | sha256sum | cut -c 1-12)
rm -r "$bundle"

mib=$(du --summarize --apparent-size --block-size=1M "$folder" | cut -f 1)
if [ "$mib" -gt "$MAX_MIB" ]; then
    echo "assemble.sh: $folder has $mib MiB, and may have $MAX_MIB" >&2
    exit 1
fi
# run.sh starts only with this line, and trusts an earlier pass only if it is the same.
echo "$(git describe --always --dirty 2>/dev/null || echo unversioned), bundle $content" >"$folder/VERSION"
echo "$folder is ready: $mib MiB"
