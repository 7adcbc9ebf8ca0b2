#!/bin/sh
# Runs the GPU's kernel tests, behind the command in the arguments if there is one.
set -eu

log=$WORK/gpu-tests.log
status=0
# That command is a sanitizer, under which the huge cases would take too long.
"$@" "$BUNDLE/bin/gpu-kernel-tests" --include-ignored --nocapture ${1:+--skip huge} >"$log" 2>&1 || status=$?
cat "$log"
if [ "$status" != 0 ]; then
    echo "the GPU tests ended with status $status${1:+ under $*}"
    exit 1
fi
if grep -q stand-in "$log" || ! grep -q 'testing on ' "$log"; then
    echo "the tests did not run on a real GPU"
    exit 1
fi
