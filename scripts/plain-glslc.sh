#!/bin/sh
# The shader compiler, without the extensions that ggml tries it for. Mesa's driver for the CPU has
# no cooperative matrices, and their shaders would be most of the build.
for argument; do
    case $argument in
    */feature-tests/*)
        awk '$1 == "#extension" { print "extension not supported: " $2 }' "$argument" >&2
        exit 1
        ;;
    esac
done
exec "$(dirname "$0")/../.deps/vulkan/bin/glslc" "$@"
