#!/bin/sh
# Prints a directory as an image of one layer, for this machine's architecture. The archive is both an OCI layout and
# what `docker load` reads. The same files give the same bytes.
#
#   image.sh DIRECTORY NAME:TAG CONFIG_JSON >ARCHIVE
set -eu
root=$1 name=$2 settings=$3
type=application/vnd.oci.image

case $(uname -m) in
x86_64) architecture=amd64 ;;
aarch64) architecture=arm64 ;;
*) architecture=$(uname -m) ;;
esac
platform="\"architecture\": \"$architecture\", \"os\": \"linux\""

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/layout/blobs/sha256"

pack() {
    tar --create --directory "$1" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --transform 's|^\./||S' .
}

digest() {
    sha256sum <"$work/$1" | cut -d ' ' -f 1
}

# store FILE MEDIA_TYPE: adds a blob, and prints the fields of its descriptor.
store() {
    ln "$work/$1" "$work/layout/blobs/sha256/$(digest "$1")"
    echo "\"mediaType\": \"$type.$2\", \"digest\": \"sha256:$(digest "$1")\", \"size\": $(wc -c <"$work/$1")"
}

pack "$root" >"$work/files"
gzip --fast --no-name <"$work/files" >"$work/layer"
layer=$(store layer layer.v1.tar+gzip)

cat >"$work/config" <<JSON
{$platform, "config": $settings, "rootfs": {"type": "layers", "diff_ids": ["sha256:$(digest files)"]}}
JSON
config=$(store config config.v1+json)

cat >"$work/manifest" <<JSON
{"schemaVersion": 2, "mediaType": "$type.manifest.v1+json", "config": {$config}, "layers": [{$layer}]}
JSON
manifest=$(store manifest manifest.v1+json)

cat >"$work/layout/index.json" <<JSON
{"schemaVersion": 2, "manifests": [{$manifest, "platform": {$platform}, "annotations": {
  "org.opencontainers.image.ref.name": "${name#*:}", "io.containerd.image.name": "docker.io/library/$name"}}]}
JSON
cat >"$work/layout/manifest.json" <<JSON
[{"Config": "blobs/sha256/$(digest config)", "RepoTags": ["$name"], "Layers": ["blobs/sha256/$(digest layer)"]}]
JSON
echo '{"imageLayoutVersion": "1.0.0"}' >"$work/layout/oci-layout"
pack "$work/layout"
