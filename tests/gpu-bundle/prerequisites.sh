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
    build)
        [ -z "$PREBUILT" ] || continue
        need cmake ninja cc c++ tar gzip
        [ "$DEVICE" = cpu ] || need nvcc
        [ "$DEVICE" = cpu ] || [ -n "${CUDAARCHS:-}" ] || need nvidia-smi
        ;;
    restore)
        need c++
        python3 -c 'import sys, numpy; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
            lacks "python3, version 3.10 or later, with numpy"
        ;;
    esac
done
exit "$lacking"
