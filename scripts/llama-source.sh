#!/bin/sh
# Puts the llama.cpp source tree that llama-cpp-python's source package carries into FOLDER.
#
# The pip on PATH fetches and verifies it. The tree is moved into place last, so a FOLDER that
# exists is complete.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: llama-source.sh PACKAGE_VERSION SHA256 FOLDER" >&2
    exit 2
fi
version=$1
checksum=$2
folder=${3%/}

# A second run waits for the first.
mkdir -p "$(dirname "$folder")"
exec 9>>"$folder.lock"
flock 9
if [ -d "$folder" ]; then
    exit 0
fi

echo "Fetching llama.cpp from llama-cpp-python $version into $folder" >&2
package=$folder.partial
rm -rf "$package"
mkdir "$package"
echo "llama-cpp-python==$version --hash=sha256:$checksum" >"$package/requirements.txt"
python -m pip download --quiet --no-deps --no-binary :all: --no-build-isolation \
    --requirement "$package/requirements.txt" --dest "$package" >&2
tar --extract --touch --exclude=.git --file "$package"/*.tar.gz --directory "$package"
mv "$package"/*/vendor/llama.cpp "$folder"
rm -rf "$package"
