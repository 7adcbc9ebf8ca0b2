#!/bin/sh
# Builds and collects all that run.sh needs into FOLDER. Run it from the repository's root.
set -eu

MAX_MIB=60

if [ $# -ne 3 ]; then
    echo "usage: assemble.sh LLAMA_SOURCE PYTHON FOLDER" >&2
    exit 2
fi
llama_source=$1 python=$2 folder=${3%/}
here=$(dirname "$0")
bundle=$folder.partial

# Builds the one program that the other arguments select, and carries it under NAME.
carry_program() {
    name=$1
    shift
    messages=$(cargo build --release --locked --message-format=json-render-diagnostics "$@")
    program=$(echo "$messages" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
    strip -o "$bundle/bin/$name" "$program"
}

# Carries a package's Python files and its licence. Nothing compiled is taken, so any Python will do.
carry_python_package() {
    mkdir "$bundle/python/$1"
    cp "$packages/$1"/*.py "$packages/$2"-*.dist-info/licenses/LICENSE "$bundle/python/$1/"
}

rm -rf "$folder" "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib" "$bundle/python" "$bundle/restore"

carry_program kvkeep --package kvkeep --bin kvkeep
carry_program host-kernel-tests --package kvkeep-engine --test kernels
carry_program gpu-kernel-tests --package kvkeep-cuda --test gpu
carry_program gpu-pool-tests --package kvkeep-cuda --test gpu_pools
carry_program cust-owner --package kvkeep-cust --features cust --bin cust-owner
carry_program kernel-benchmarks --package kvkeep-benches --bench kernels
strip -o "$bundle/lib/libkvkeep.so.0" "${CARGO_TARGET_DIR:-target}"/libkvkeep/*/release/libkvkeep.so
cc -O1 -I ffi/include tests/c/abi/kernels.c -o "$bundle/bin/api-kernel-tests" \
    -L "$bundle/lib" -l:libkvkeep.so.0 -Wl,-rpath,"\$ORIGIN/../lib" -ldl -lm
ggml=$(benches/build-ggml.sh)
strip -o "$bundle/lib/ggml-avx2.so" "$ggml"

cp -R "$here/run.sh" "$here/prerequisites.sh" "$here/gpu-tests.sh" "$here/library-path.sh" \
    "$here/steps" "$here/probes" scripts/build-llama.sh LICENSE-APACHE LICENSE-MIT "$bundle/"
cp "$here"/restore/*.* "$bundle/restore/"
cp docs/gpu.md "$bundle/README.md"

packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp scripts/random_model.py scripts/gguf_file.py "$bundle/python/"
carry_python_package gguf gguf
carry_python_package yaml pyyaml

tar -czf "$bundle/$(basename "$llama_source").tar.gz" -C "$llama_source" \
    --sort=name --owner=0 --group=0 LICENSE CMakeLists.txt cmake ggml include src vendor

# run.sh trusts an earlier pass only if this line is the same.
content=$(cd "$bundle" && find . -type f -exec sha256sum {} + | sort | sha256sum | cut -c 1-12)
echo "$(git describe --always --dirty 2>/dev/null || echo unversioned), bundle $content" >"$bundle/VERSION"

mib=$(du --summarize --apparent-size --block-size=1M "$bundle" | cut -f 1)
if [ "$mib" -ge "$MAX_MIB" ]; then
    echo "assemble.sh: $bundle has $mib MiB, and must stay under $MAX_MIB" >&2
    exit 1
fi
mv "$bundle" "$folder"
echo "$folder is ready: $mib MiB"
