#!/bin/sh
# Runs tests/table.rs in the bundle's llama-server.
set -eu

TESTS_PREBUILT=$WORK/table
rm -rf "$TESTS_PREBUILT"
mkdir -p "$TESTS_PREBUILT/models"
trap 'rm -rf "$TESTS_PREBUILT"' EXIT
ln -s "$BUNDLE/bin" "$BUNDLE/lib" "$TESTS_PREBUILT/"
ln -s "$LLAMA" "$TESTS_PREBUILT/llama"
for model in plain mla swa all-swa hybrid hybrid-swa recurrent; do
    python3 "$BUNDLE/python/random_model.py" "$model" "$TESTS_PREBUILT/models/$model.gguf"
done

LD_LIBRARY_PATH=$("$BUNDLE/library-path.sh")
export LD_LIBRARY_PATH TESTS_PREBUILT

tests=$("$BUNDLE/bin/table" --list | sed -n "s/\(.*::on_$DEVICE\): test/\1/p" | grep -F "$CASES") || {
    echo "no case has '$CASES' in its name"
    exit "$SKIPPED"
}
# shellcheck disable=SC2086 # It is a list of words.
"$BUNDLE/bin/table" --include-ignored --exact $tests || {
    echo "a restore in llama-server on $DEVICE has failed"
    exit 1
}
