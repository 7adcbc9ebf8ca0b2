#!/bin/sh
# Tests a bundle without a GPU: it must pass on the CPU, and fail wherever it has shown nothing.
#
# It runs as on the machine that it is made for: from a copy, with no cargo, and with a Python that
# has numpy and no other package.
set -eu

if [ $# -ne 2 ]; then
    echo "usage: rehearse.sh BUNDLE PYTHON" >&2
    exit 2
fi
python=$(realpath "$2")
packages=$("$2" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -R "$1" "$scratch/bundle"
cd "$scratch"

"$python" -m venv --without-pip venv
ln -s "$packages"/numpy* venv/lib/python3*/site-packages/
system_path=/usr/bin:/bin

# Runs the bundle with the other arguments. It must end with STATUS, and print a line like PATTERN.
expect() {
    behaviour=$1 expected=$2 pattern=$3
    shift 3
    status=0
    env -i HOME="$scratch" CUDA_VISIBLE_DEVICES= PATH="$scratch/venv/bin:$system_path" \
        ${setting:+"$setting"} bundle/run.sh --quick "$@" >log 2>&1 || status=$?
    if [ "$status" != "$expected" ] || ! grep -q "$pattern" log; then
        cat log
        echo "FAILED: $behaviour (status $status; expected $expected and '$pattern')"
        exit 1
    fi
    echo "ok: $behaviour"
}

one_case=plain/llama_decode/flash/unified/q8_0
setting=''

expect "every step passes on the CPU" 0 '^restore  *passed' --cpu
grep '7 passed' gpu-results/table.log
grep 'cases passed' gpu-results/restore.log
grep '^| dense-small | *disk |' gpu-results/server.log
cp gpu-results/restore.log first.log
expect "a rehearsal says what it is" 0 'shows nothing about a GPU' --cpu --out again
# The log names a temporary folder, so no two runs write the same one.
cmp first.log again/restore.log
echo "ok: a second run keeps what has passed"

expect "a server without CUDA is a failure" 1 '^table  *FAILED' --cases recurrent table
expect "GPU tests without a GPU are a failure" 1 '^kernels  *FAILED: the GPU tests' kernels
expect "benchmarks without CUDA are a failure" 1 '^bench  *FAILED: cuda was not measured' bench
expect "llama.cpp's own restore is a peer" 0 '^| cpu-restore/kvkeep .*x llama' \
    --cpu --ids cpu-restore bench
expect "a filter that matches nothing is a failure" 1 'FAILED: no id matches' --cpu --ids cpu-none bench
expect "rows that CUDA did not move are a failure" 1 'FAILED: rows were moved by' \
    --cases "$one_case" restore
expect "a wrong step is named" 2 "'kernel' is neither" kernel

setting=KVKEEP_DISK=0
expect "a prefix that is computed again is a failure" 1 'FAILED: the second process computed' \
    --cpu --cases "$one_case" restore

setting=''
rm venv/lib/python3*/site-packages/numpy*
expect "a missing prerequisite is named" 1 'needs python3.*numpy' --cpu restore
