#!/bin/sh
# Copies a built Lazuli and the Node that runs it into the new folder DIR, which then needs nothing but the host's libraries.
set -eu
target=${1:?usage: stage.sh DIR}
project=$(dirname "$0")/..

mkdir "$target"
for part in package.json dist deploy node_modules; do cp -RH "$project/$part" "$target/"; done
cp "$(node -p process.execPath)" "$target/node"
# The installer tells by this whether a node has this very build.
cd "$target"
build=$(find . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c 1-16)
echo "$build" >BUILD
