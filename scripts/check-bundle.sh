#!/bin/sh
# Build the front end in a scratch folder, and compare the result with the bundle that ships.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -a js "$scratch/js"
(cd "$scratch/js" && npm run --silent build)
if ! diff -rq "$scratch/trainwatch_widgets/static" trainwatch_widgets/static; then
    echo "The bundle is stale. Run 'make bundle' and commit trainwatch_widgets/static." >&2
    exit 1
fi
echo "The bundle is up to date."
