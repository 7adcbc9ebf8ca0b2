#!/bin/sh
# Lists all that the given steps need and this machine lacks, so that none fails late for it.
set -eu

lacking=0

lacks() {
    echo "The step '$step' needs $*."
    lacking=1
}

need() {
    for program in "$@"; do
        command -v "$program" >/dev/null || lacks "$program, which is not on PATH"
    done
}

for step in $1; do
    if ! problem=$("$BUNDLE/bin/kvkeep" --version 2>&1); then
        lacks "Linux on x86-64, with a glibc as new as where the bundle was made: $problem"
        break
    fi
    case $step in
    table | restore | server | bench)
        [ "$step" = table ] || [ "$step" = server ] || need c++
        python3 -c 'import sys, numpy; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
            lacks "python3, version 3.10 or later, with numpy"
        if [ "$DEVICE" = cuda ] && [ -f "$LLAMA/bin/libggml-cuda.so" ]; then
            absent=$(LD_LIBRARY_PATH=$("$BUNDLE/library-path.sh") ldd "$LLAMA/bin/libggml-cuda.so" |
                awk '/not found/ { printf " %s", $1 }')
            [ -z "$absent" ] || lacks "NVIDIA's driver, and CUDA 13's runtime and cuBLAS. Not found:$absent"
        fi
        ;;
    esac
done
exit "$lacking"
