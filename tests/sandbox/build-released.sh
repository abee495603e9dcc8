#!/bin/sh
# Puts the last release into .local/released, for the tests of upgrades: its `holdfast` and its `charts/holdfast`.
set -eu

commit=7f138f7c119a940fd65b34d0b3e8632d7fa9bde8

cd "$(dirname "$0")/../.."
released=$PWD/.local/released
[ "$(cat "$released/commit" 2>/dev/null)" = "$commit" ] && exit

if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "The tests upgrade from commit $commit, which this checkout lacks." >&2
    echo "In a shallow clone, run 'git fetch --unshallow'. Without git's history, clone the repository." >&2
    exit 1
fi

echo "Building the last release into .local/released" >&2
rm -rf "$released"
mkdir -p "$released/source"
git archive "$commit" | tar -x -m -C "$released/source"

# With the same features and build directory, it needs no dependency compiled again. Its lock file keeps every version.
sed -n '/^# One feature set/,$p' Cargo.toml >>"$released/source/Cargo.toml"
CARGO_BUILD_BUILD_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_BUILD_BUILD_DIR
# Cargo tells two builds of one package apart by their profiles, and not by their directories.
CARGO_INCREMENTAL=0 cargo build --manifest-path "$released/source/Cargo.toml" --no-default-features \
    --target-dir "$released/source/target" --config profile.dev.package.holdfast.strip=true

cp -R "$released/source/target/debug/holdfast" "$released/source/charts" "$released"
rm -rf "$released/source"
echo "$commit" >"$released/commit"
