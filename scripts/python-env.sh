#!/bin/sh
# Makes a Python virtual environment in PREFIX with the packages of a requirements file.
#
# PREFIX/requirements.txt is copied in last, so an interrupted run is repeated from the start.
set -eu

fail() {
    echo "python-env.sh: $*" >&2
    exit 1
}

if [ $# -ne 2 ]; then
    echo "usage: python-env.sh PREFIX REQUIREMENTS" >&2
    exit 2
fi
prefix=${1%/}
requirements=$2

# A second run waits for the first.
mkdir -p "$prefix"
exec 9<"$prefix"
flock 9
if [ -x "$prefix/bin/python" ] && cmp -s "$requirements" "$prefix/requirements.txt"; then
    exit 0
fi

command -v python3 >/dev/null || fail "python3 is not on PATH: install Python 3.11 or later"
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "python3 is $(python3 --version), and 3.11 or later is needed"
python3 -c 'import ensurepip, venv' 2>/dev/null ||
    fail "python3 lacks its venv module: install it (python3-venv on Debian and Ubuntu)"

echo "Installing $requirements into $prefix" >&2
rm -rf "${prefix:?}/requirements.txt" "${prefix:?}/bin" "${prefix:?}/lib"
python3 -m venv "$prefix"
"$prefix/bin/python" -m pip install --quiet --no-compile --requirement "$requirements" >&2
cp "$requirements" "$prefix/requirements.txt"
