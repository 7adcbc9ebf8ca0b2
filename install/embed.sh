#!/bin/sh
# Puts kvkeep into a static libllama, so that a program needs no flag to get it. llama.cmake has
# CMake run this on each C++ archive that it has made.
#
# The archive becomes one object. In it, each hooked function's name leads to the hook, also for
# llama.cpp's own calls, and its calls of ggml lead to the hooks as well.
set -eu

if [ $# -ne 7 ]; then
    echo "usage: embed.sh ARCHIVE LIBKVKEEP_A WRAP_FLAGS LD NM OBJCOPY AR" >&2
    exit 2
fi
archive=$1 kvkeep=$2 flags=$3 ld=$4 nm=$5 objcopy=$6 ar=$7
work=$(mktemp -d)
# An archive without the hooks must not be left behind as if it were done.
trap '[ $? = 0 ] || rm -f "$archive"; rm -rf "$work"' EXIT

case $archive in *llama*) ;; *) exit 0 ;; esac
"$nm" --defined-only "$archive" >"$work/symbols" 2>/dev/null
awk '$2 == "T" { print $3 }' "$work/symbols" >"$work/defined"
grep -qx llama_print_system_info "$work/defined" || exit 0
sed -n 's/^--wrap=//p' "$flags" | grep -xFf "$work/defined" >"$work/hooks"

sed 's/.*/--defsym=__real_&=&/' "$work/hooks" >"$work/aliases"
"$ld" -r "@$work/aliases" --whole-archive "$archive" -o "$work/llama.o"

# A tree without Git has no commit to put into the cache's keys.
sha256sum "$work/llama.o" | head -c 64 >"$work/checksum"
"$objcopy" --add-section .rodata.kvkeep="$work/checksum" \
    --set-section-flags .rodata.kvkeep=alloc,load,readonly,data \
    --add-symbol kvkeep_llama_checksum=.rodata.kvkeep:0,global,object "$work/llama.o"

sed 's/.*/--defsym=&=__wrap_&/' "$work/hooks" >"$work/detours"
grep '^--wrap=ggml_' "$flags" >>"$work/detours"
"$ld" -r "@$work/detours" "$work/llama.o" --whole-archive "$kvkeep" -o "$work/llama-kvkeep.o"

# A linker that handles any of this differently must stop the build.
address() {
    "$nm" --defined-only "$work/llama-kvkeep.o" | awk -v name="$1" '$3 == name { print $1, $2 }'
}
hook=$(address __wrap_llama_synchronize)
real=$(address __real_llama_synchronize)
if [ "$(address llama_synchronize)" != "$hook" ] || [ "${real#* }" != T ] || [ "$real" = "$hook" ]; then
    echo "kvkeep: $ld did not put the hooks into $archive; set CMAKE_LINKER to GNU ld" >&2
    exit 1
fi
# A second `--wrap` would lead the hooks' calls of ggml back to the hooks. Without these names, such
# a link takes libkvkeep.a in again, and fails on the duplicates.
"$objcopy" --wildcard --localize-symbol='__wrap_*' "$work/llama-kvkeep.o"
rm "$archive"
"$ar" rcsD "$archive" "$work/llama-kvkeep.o"
