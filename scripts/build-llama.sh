#!/bin/sh
# Builds some targets of llama.cpp into PREFIX/bin, PREFIX/include and PREFIX/lib.
#
# PREFIX.recipe names the source and options of the build in progress or done, and PREFIX is moved
# into place last. So an interrupted run carries on in PREFIX.build, and a changed recipe starts anew.
set -eu

fail() {
    echo "build-llama.sh: $*" >&2
    exit 1
}

if [ $# -lt 3 ]; then
    echo "usage: build-llama.sh SOURCE PREFIX TARGETS [CMAKE_OPTION...]" >&2
    exit 2
fi
[ -f "$1/include/llama.h" ] || fail "$1 is not a llama.cpp source tree"
source=$(cd "$1" && pwd -P)
mkdir -p "$(dirname "$2")"
prefix=$(cd "$(dirname "$2")" && pwd)/$(basename "$2")
build=$prefix.build
targets=$3
shift 3
recipe="$(basename "$source") $targets $*"

# A prefix that conda-env.sh made is ours too.
if [ -e "$prefix" ] && [ ! -e "$prefix.recipe" ] && [ ! -e "$prefix.specs" ]; then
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

cmake -S "$source" -B "$build" -G Ninja --log-level=ERROR -DCMAKE_SUPPRESS_REGENERATION=ON \
    -DCMAKE_INSTALL_MESSAGE=NEVER "$@" >&2
# shellcheck disable=SC2086 # It is a list of words.
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target $targets >&2
rm -rf "$build/installed"
DESTDIR=$build/installed cmake --install "$build" --prefix "$prefix" >&2
# llama.cpp installs all its tools or none, and only some were built.
installed=$build/installed$prefix
for file in "$build"/bin/*; do
    case $file in
    *.so*) copy=$installed/lib/${file##*/} ;;
    *) copy=$installed/bin/${file##*/} ;;
    esac
    [ ! -f "$file" ] || [ -e "$copy" ] || cp -P "$file" "$copy"
done
mv "$installed" "$prefix"
rm -rf "$build"
