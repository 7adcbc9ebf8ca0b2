#!/bin/sh
# Runs the kernel benchmarks, which end with a table of GB/s.
set -eu

# The slow reference back ends are left out.
if [ "$DEVICE" = cpu ]; then back_end=avx2; else back_end=cuda; fi
if [ "$SIZE" = quick ]; then copies='scatter/blocks/smollm2-135m'; else copies='.*'; fi

# Without a folder of its own, criterion asks cargo for one.
export CRITERION_HOME="$WORK/criterion"
rm -rf "$CRITERION_HOME"
table=$WORK/bench.txt
"$BUNDLE/bin/kernel-benchmarks" --bench "^$copies/(memcpy|avx2|$back_end)\$" >"$table"
if ! grep -q "| $back_end " "$table"; then
    echo "$back_end was not measured"
    exit 1
fi
grep '^|' "$table"
