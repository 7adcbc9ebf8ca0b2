#!/bin/sh
# Runs the bundle's steps, and keeps their logs and a summary.
#
# A step is a script in steps/, which gets its settings from the variables exported here. The work
# folder holds each step's state, so a run that was cut off carries on when it is started again.
set -eu

ALL_STEPS="table kernels restore server bench sanitizer"
SKIPPED=77

usage() {
    cat <<USAGE
usage: run.sh [OPTION...] [STEP...]

Tests kvkeep on this machine's NVIDIA GPU. With no STEP, runs all that have not passed yet.

Steps:
  table      restores in llama-server, for each kind of model
  kernels    the kernel tests
  restore    check and time restores in a program on llama.cpp
  server     time misses and hits in llama-server
  bench      the kernel benchmarks
  sanitizer  the kernel tests under compute-sanitizer, if it works here

Options:
  --out DIR       for logs and summary.txt (default: gpu-results)
  --work DIR      for programs, models and progress (default: ~/.cache/kvkeep-gpu-bundle)
  --llama PREFIX  use this llama.cpp (shared libraries) instead of the bundle's
  --cases TEXT    only the table, restore and server cases with TEXT in their name
  --ids REGEX     only the benchmarks whose id matches, such as cuda-rope
  --quick         small models and a short benchmark
  --cpu           rehearse on the CPU, which shows nothing about a GPU
USAGE
}

refuse() {
    echo "run.sh: $*" >&2
    exit 2
}

# The state of a step that ran with this bundle and these settings.
state_of() {
    cat "$progress/$1.state" 2>/dev/null || echo "not run"
}

summarize() {
    echo "kvkeep $(cat "$here/VERSION"), $SIZE size${CASES:+, only cases with \"$CASES\"}${IDS:+, only ids like \"$IDS\"}"
    if [ "$DEVICE" = cpu ]; then
        echo "This is a rehearsal on the CPU. It shows nothing about a GPU."
    else
        nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null || echo "No GPU."
    fi
    for each in $ALL_STEPS; do
        printf '%-10s %s\n' "$each" "$(state_of "$each")"
    done
}

record() {
    echo "$2" >"$progress/$1.state"
    summarize >"$out/summary.txt"
}

run_step() {
    echo "== $1"
    record "$1" unfinished
    started=$(date +%s)
    # A pipeline has only the status of its last command.
    {
        status=0
        "$BUNDLE/steps/$1.sh" 2>&1 </dev/null || status=$?
        echo "$status" >"$progress/status"
    } | tee "$out/$1.log" "$progress/$1.log"
    case $(cat "$progress/status") in
    0) record "$1" "passed in $(($(date +%s) - started)) s" ;;
    "$SKIPPED") record "$1" "skipped: $(tail -n 1 "$out/$1.log")" ;;
    *)
        record "$1" "FAILED: $(tail -n 1 "$out/$1.log")"
        failed=1
        ;;
    esac
}

here=$(cd "$(dirname "$0")" && pwd)
DEVICE=cuda SIZE=full CASES='' IDS='' PREBUILT=''
WORK=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/kvkeep-gpu-bundle
out=gpu-results steps=''
while [ $# -gt 0 ]; do
    case $1 in
    --out | --work | --llama | --cases | --ids)
        [ -n "${2:-}" ] || refuse "$1 needs a value"
        case $1 in
        --out) out=$2 ;;
        --work) WORK=$2 ;;
        --llama) PREBUILT=$(realpath -m "$2") ;;
        --cases) CASES=$2 ;;
        --ids) IDS=$2 ;;
        esac
        shift
        ;;
    --quick) SIZE=quick ;;
    --cpu) DEVICE=cpu ;;
    -h | --help) usage && exit ;;
    table | kernels | bench | restore | server | sanitizer) steps="$steps $1" ;;
    *) refuse "'$1' is neither an option nor a step: see run.sh --help" ;;
    esac
    shift
done

[ -f "$here/VERSION" ] || refuse "this is only the bundle's source: run 'make gpu-bundle'"
WORK=$(realpath -m "$WORK")
BUNDLE=$WORK/bundle-$(cksum <"$here/VERSION" | cut -d ' ' -f 1)
LLAMA=${PREBUILT:-$BUNDLE/llama}
progress=$WORK/progress-$(echo "$(cat "$here/VERSION") $DEVICE $SIZE $CASES $IDS $LLAMA" | cksum | cut -d ' ' -f 1)
mkdir -p "$out" "$progress"
exec 9>"$WORK/lock"
flock --nonblock 9 || refuse "another run is using $WORK"
if [ ! -d "$BUNDLE" ]; then
    rm -rf "$WORK"/bundle-*
    python3 -W ignore -m tarfile --extract "$here/contents.tar.xz" "$BUNDLE.partial" ||
        refuse "unpacking the bundle needs python3"
    mv "$BUNDLE.partial" "$BUNDLE"
fi

# The toolkit's usual place is often missing from PATH.
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
PYTHONPATH=$BUNDLE/python PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
export BUNDLE WORK DEVICE SIZE CASES IDS LLAMA SKIPPED
export PYTHONPATH PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE

# The output folder may be a new one, or hold the logs of other settings.
for step in $ALL_STEPS; do
    rm -f "$out/$step.log"
    [ ! -f "$progress/$step.log" ] || cp "$progress/$step.log" "$out/"
done
summarize >"$out/summary.txt"

if [ -z "$steps" ]; then
    for step in $ALL_STEPS; do
        state_of "$step" | grep -q '^passed' || steps="$steps $step"
    done
fi
if ! missing=$("$BUNDLE/prerequisites.sh" "$steps"); then
    echo "$missing" | tee -a "$out/summary.txt" >&2
    exit 1
fi

failed=0
for step in $steps; do
    run_step "$step"
done
echo "== summary"
cat "$out/summary.txt"
exit "$failed"
