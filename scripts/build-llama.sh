#!/bin/sh
# Builds llama.cpp's shared libraries, and none of its programs, into PREFIX/include and PREFIX/lib.
#
# PREFIX.recipe names the source and options of the build in progress or done, and PREFIX is moved
# into place last. So an interrupted run carries on in PREFIX.build, and a changed recipe starts anew.
set -eu

fail() {
    echo "build-llama.sh: $*" >&2
    exit 1
}

if [ $# -lt 2 ]; then
    echo "usage: build-llama.sh SOURCE PREFIX [CMAKE_OPTION...]" >&2
    exit 2
fi
[ -f "$1/include/llama.h" ] || fail "$1 is not a llama.cpp source tree"
source=$(cd "$1" && pwd -P)
mkdir -p "$(dirname "$2")"
prefix=$(cd "$(dirname "$2")" && pwd)/$(basename "$2")
build=$prefix.build
shift 2
recipe="$(basename "$source") $*"

if [ -e "$prefix" ] && [ ! -e "$prefix.recipe" ]; then
    fail "$prefix was not made by this script: remove it, or choose another prefix"
fi

# A second run waits for the first.
exec 9>>"$prefix.recipe"
flock 9
if [ "$(cat "$prefix.recipe")" != "$recipe" ]; then
    rm -rf "$prefix" "$build"
    echo "$recipe" >"$prefix.recipe"
fi
if [ -d "$prefix" ]; then
    exit 0
fi

for program in cmake ninja "${CC:-cc}" "${CXX:-c++}"; do
    command -v "${program%% *}" >/dev/null || fail "building llama.cpp needs $program on PATH"
done
echo "Building llama.cpp into $prefix" >&2

# Git is hidden from the build. ggml would report the commit of a repository around the source as
# its own, and kvkeep puts that into its keys.
cmake -S "$source" -B "$build" -G Ninja --log-level=WARNING \
    -DGIT_EXE=OFF -DGIT_EXECUTABLE=/bin/false -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
    -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_RPATH="\$ORIGIN" -DCMAKE_INSTALL_MESSAGE=NEVER \
    -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_ALL_WARNINGS=OFF \
    -DGGML_NATIVE=ON -DGGML_CCACHE=OFF "$@" >&2
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2
rm -rf "$build/installed"
cmake --install "$build" --prefix "$build/installed" >&2
mv "$build/installed" "$prefix"
rm -rf "$build"
