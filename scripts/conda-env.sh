#!/bin/sh
# Installs packages from conda-forge, and no other channel, so that their programs are in PREFIX/bin.
#
# An environment cannot be moved into place once it is built. So PREFIX.specs tells its state: the
# file is empty while the install runs, and lists the packages once it is complete.
set -eu

fail() {
    echo "conda-env.sh: $*" >&2
    exit 1
}

first_installer() {
    for program in micromamba pixi mamba conda; do
        if command -v "$program" >/dev/null; then
            echo "$program"
            return
        fi
    done
    return 1
}

# pixi keeps an environment inside a workspace, so PREFIX becomes a link to it.
install_with_pixi() {
    pixi init --quiet --channel conda-forge "$prefix.pixi"
    pixi add --manifest-path "$prefix.pixi/pixi.toml" "$@"
    ln -s "$prefix.pixi/.pixi/envs/default" "$prefix"
}

if [ $# -lt 2 ]; then
    echo "usage: conda-env.sh PREFIX SPEC..." >&2
    exit 2
fi
mkdir -p "$(dirname "$1")"
prefix=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
shift

if [ -e "$prefix" ] && [ ! -e "$prefix.specs" ]; then
    fail "$prefix was not made by this script: remove it, or choose another prefix"
fi

# A second run waits for the first.
exec 9>>"$prefix.specs"
flock 9
if [ -d "$prefix/conda-meta" ] && [ "$(cat "$prefix.specs")" = "$*" ]; then
    exit 0
fi

installer=$(first_installer) ||
    fail "installing $* needs micromamba, pixi, mamba or conda, and none of them is on PATH"
echo "Installing $* from conda-forge into $prefix with $installer" >&2
: >"$prefix.specs"
rm -rf "$prefix" "$prefix.pixi"
if [ "$installer" = pixi ]; then
    install_with_pixi "$@"
else
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
fi >&2
echo "$*" >"$prefix.specs"
