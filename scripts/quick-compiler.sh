#!/bin/sh
# A compiler launcher with which the tests build llama.cpp several ways for the price of one.
#
# Objects come from ccache, so the arguments must not differ where the code would not: all builds
# get the defines of a shared one, which only mark functions as visible, and none gets two flags
# that mean nothing beside -fPIC and without -flto.
#
# ggml and llama.cpp's core are optimized as in a release: they do the work that benchmarks time,
# and inlining there could hide a call from a hook. The rest would triple the time of the build.
for source; do :; done
case $source in
*ggml-vulkan* | */tools/mtmd/* | */tests/test-* | */src/llama-quant.cpp) level=-O0 ;;
*/src/llama-model*.cpp | */src/llama-chat.cpp | */src/llama-grammar.cpp) level=-O1 ;;
*/ggml/src/* | */src/llama*.cpp) level=-O3 ;;
*) level=-O1 ;;
esac
for argument; do
    shift
    case $argument in
    -fno-lto | -fno-ipa-ra) ;;
    *) set -- "$@" "$argument" ;;
    esac
done
deps=$(dirname "$0")/../.deps
CCACHE_DIR=$deps/ccache.objects CCACHE_NOHASHDIR=1 exec "$deps/ccache/bin/ccache" "$@" $level \
    -DLLAMA_SHARED -DLLAMA_BUILD -DGGML_SHARED -DGGML_BUILD -DGGML_BACKEND_SHARED -DGGML_BACKEND_BUILD
