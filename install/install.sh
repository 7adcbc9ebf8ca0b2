#!/bin/sh
# Installs what Cargo has built in TARGET under ROOT, with the libraries in ROOT/LIBDIR. No file
# names ROOT, so the result can be moved. `uninstall` in install.mk lists the same files.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: install.sh TARGET ROOT LIBDIR" >&2
    exit 2
fi
here=$(dirname "$0")
command=$1/release/kvkeep root=$2 libdir=$3
# cli/build.rs has built the library for the command, in a folder for this machine's target.
built=$1/libkvkeep/$(uname -m)-unknown-linux-gnu/release
version=$("$command" --version | cut -d ' ' -f 2)
to_prefix=$(echo "$libdir/pkgconfig" | sed 's|[^/][^/]*|..|g')

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
lib=$stage/$libdir share=$stage/share/kvkeep
mkdir -p "$stage/bin" "$stage/include" "$lib/cmake/kvkeep" "$lib/pkgconfig" "$share" \
    "$stage/share/doc/kvkeep"

fill() {
    sed -e "s|@VERSION@|$version|" -e "s|@LIBDIR@|$libdir|" -e "s|@TO_PREFIX@|$to_prefix|" \
        "$here/$1.in" >"$2/$1"
}
cp "$command" "$stage/bin"
cp "$here/../ffi/include/kvkeep.h" "$stage/include"
cp "$built/libkvkeep.so" "$lib/libkvkeep.so.0"
"$here/archive.sh" "$built" "$lib/libkvkeep.a" "$share/wrap.flags"
fill kvkeep.pc "$lib/pkgconfig"
fill kvkeep-config.cmake "$lib/cmake/kvkeep"
fill kvkeep-config-version.cmake "$lib/cmake/kvkeep"
fill llama.cmake "$share"
cp "$here/embed.sh" "$here/ollama.conf" "$share"
cp "$here"/../LICENSE-* "$stage/share/doc/kvkeep"
"$command" manuals "$stage/share"

# `install` replaces a file and does not write into it, as servers may be running from it.
(cd "$stage" && find . -type f) | while read -r file; do
    case $file in ./bin/* | *.so.0 | *.sh) mode=755 ;; *) mode=644 ;; esac
    install -D -m "$mode" "$stage/$file" "$root/$file"
done
ln -sf libkvkeep.so.0 "$root/$libdir/libkvkeep.so"
