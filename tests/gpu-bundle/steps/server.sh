#!/bin/sh
# Has restore/server_times.py time misses and hits in the bundle's llama-server.
set -eu

scratch=$WORK/server
rm -rf "$scratch"
mkdir "$scratch"
trap 'rm -rf "$scratch"' EXIT

LD_LIBRARY_PATH=$("$BUNDLE/library-path.sh")
export LD_LIBRARY_PATH

python3 "$BUNDLE/restore/server_times.py" --kvkeep "$BUNDLE/bin/kvkeep" --server "$LLAMA/bin/llama-server" \
    --work "$scratch" --device "$DEVICE" --size "$SIZE" --cases="$CASES"
