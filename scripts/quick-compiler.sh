#!/bin/sh
# A compiler launcher with which the tests build llama.cpp several ways for the price of one.
#
# Objects come from ccache, so the arguments must not differ where the code would not: all builds
# get the defines of a shared one, which only mark functions as visible, and none gets two flags
# that mean nothing beside -fPIC and without -flto. Few files are optimized: those where inlining
# could hide a call from a hook, and those that do the arithmetic.
case "$*" in
*/llama-context.cpp | */llama-kv-cache.cpp | */src/llama.cpp) level=-O2 ;;
*/ggml-cpu/ggml-cpu.c | */ggml-cpu/vec.cpp) level=-O1 ;;
*) level=-O0 ;;
esac
for argument; do
    shift
    case $argument in
    -fno-lto | -fno-ipa-ra) ;;
    *) set -- "$@" "$argument" ;;
    esac
done
deps=$(dirname "$0")/../.deps
CCACHE_DIR=$deps/ccache.objects exec "$deps/ccache/bin/ccache" "$@" $level \
    -DLLAMA_SHARED -DLLAMA_BUILD -DGGML_SHARED -DGGML_BUILD -DGGML_BACKEND_SHARED -DGGML_BACKEND_BUILD
