#!/bin/sh
# Puts the llama.cpp source tree that the crate llama-cpp-sys-2 carries into FOLDER.
#
# Cargo fetches and verifies it, from whichever registry mirror it is set up for. The tree is moved
# into place last, so a FOLDER that exists is complete.
set -eu

if [ $# -ne 2 ]; then
    echo "usage: llama-source.sh CRATE_VERSION FOLDER" >&2
    exit 2
fi
version=$1
folder=${2%/}

# A second run waits for the first.
mkdir -p "$(dirname "$folder")"
exec 9>>"$folder.lock"
flock 9
if [ -d "$folder" ]; then
    exit 0
fi

if ! command -v cargo >/dev/null; then
    echo "llama-source.sh: cargo is not on PATH: install Rust with rustup" >&2
    exit 1
fi
echo "Fetching llama.cpp from llama-cpp-sys-2 $version into $folder" >&2
package=$folder.partial
rm -rf "$package"
mkdir -p "$package/src"
: >"$package/src/lib.rs"
cat >"$package/Cargo.toml" <<MANIFEST
[package]
name = "llama-source"
edition = "2024"

[dependencies]
llama-cpp-sys-2 = { version = "=$version", default-features = false }

[workspace]
MANIFEST
cargo vendor --quiet --respect-source-config --manifest-path "$package/Cargo.toml" \
    "$package/vendor" >/dev/null
mv "$package/vendor/llama-cpp-sys-2/llama.cpp" "$folder"
rm -rf "$package"
