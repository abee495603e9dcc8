#!/bin/sh
# Lays out the files of Holdfast's image. The Dockerfile and dist.sh both run this.
#
#   root.sh BINARY DIRECTORY
set -eu
binary=$1 root=$2
umask 022

install -D -m 755 "$binary" "$root/usr/local/bin/holdfast"
install -D -m 644 "$(dirname "$0")/../LICENSE" "$root/licenses/LICENSE"

# glibc, because musl's allocator is slow. The loader in the image knows no LD_LIBRARY_PATH.
env -u LD_LIBRARY_PATH ldd "$binary" | sed -n 's|^[^/]*\(/.*\) (0x.*|\1|p' | while read -r library; do
    install -D -m 755 "$library" "$root$library"
done

# The roots by which it trusts AWS, from where Debian, Fedora or SUSE keeps them.
for roots in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem; do
    [ ! -f "$roots" ] || exec install -D -m 644 "$roots" "$root/etc/ssl/certs/ca-certificates.crt"
done
echo "this machine has no root certificates: install ca-certificates" >&2
exit 1
