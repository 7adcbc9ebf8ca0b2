#!/bin/sh
# Makes libkvkeep.a and its linker flags from the two libraries that Cargo has built in FOLDER.
#
# Cargo's archive would clash with llama.cpp, whose functions it defines, and with any other Rust
# library. Ours is one object in which only the API is global, and the hooks as `__wrap_NAME`.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: archive.sh FOLDER ARCHIVE FLAGS" >&2
    exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
nm=${NM:-nm} objcopy=${OBJCOPY:-objcopy}

"$nm" --dynamic --defined-only "$1/libkvkeep.so" >"$work/symbols"
awk '{ print $3 }' "$work/symbols" >"$work/exports"
grep -E '^(llama_|ggml_|_Z)' "$work/exports" >"$work/hooks"
sed 's/^/--undefined=/' "$work/exports" >"$work/roots"
"${LD:-ld}" -r --gc-sections --force-group-allocation "@$work/roots" "$1/libkvkeep.a" -o "$work/kvkeep.o"
# With Rust's bitcode in it, the object would go to whichever LLVM plugin binutils has.
"$objcopy" --strip-debug --remove-section=.llvmbc --remove-section=.llvmcmd "$work/kvkeep.o"

# The linker resolves `__real_NAME` only for a name that it wraps.
"$nm" --undefined-only "$work/kvkeep.o" >"$work/symbols"
if ! grep -q ' __real_' "$work/symbols"; then
    echo "kvkeep: libkvkeep.a needs x86-64 or ARM64; install only the command, with cargo install" >&2
    exit 1
fi
sed -n 's/.* __real_//p' "$work/symbols" | grep -vxFf "$work/hooks" | sed 's/.*/__real_& &/' >"$work/renames"
sed 's/.*/& __wrap_&/' "$work/hooks" >>"$work/renames"
"$objcopy" --redefine-syms="$work/renames" "$work/kvkeep.o"
"$objcopy" --wildcard --keep-global-symbol='kvkeep_*' --keep-global-symbol='__wrap_*' \
    --strip-unneeded "$work/kvkeep.o"
rm -f "$2"
"${AR:-ar}" rcsD "$2" "$work/kvkeep.o"

# Our references to llama.cpp are weak, so they take nothing out of an archive. These names do, in
# any order of the libraries: ours, and one from each of llama.cpp's files that nothing else needs.
{
    sed 's/^/--wrap=/' "$work/hooks"
    printf -- '--undefined=%s\n' __wrap_llama_synchronize \
        llama_print_system_info llama_init_from_model llama_sampler_init_greedy \
        llama_max_parallel_sequences
} >"$3"
