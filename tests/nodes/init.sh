#!/bin/sh
# PID 1 inside the namespaces that run.sh made. It sets up a machine with no way out, and runs the test.
set -eu

if [ $$ != 1 ] || ! grep -q '^ *0  *1000000 ' /proc/self/uid_map; then
    echo "This would change the machine that it runs on. Use 'make test-nodes'." >&2
    exit 1
fi

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 -o ro cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run

# The bridge has no ports. It holds the API server's address, and the route without which no packet sets out for a Service.
ip link set lo up
ip link add cluster up type bridge
ip address add 10.0.0.1/24 dev cluster
ip route add default dev cluster
echo 1 >/proc/sys/net/ipv4/ip_forward

mkdir .local/bin
ln -s "$PWD"/.local/cluster/bin/* "$PWD"/.local/nodes/bin/* .local/bin

# Serves as the workload, and as the container that holds each Pod's namespaces.
install -D .local/bin/busybox /tmp/busybox/bin/busybox
.local/bin/busybox --list | grep -vx busybox | while read -r name; do ln -s busybox "/tmp/busybox/bin/$name"; done
packaging/image.sh /tmp/busybox busybox:local \
    '{"User": "65532:65532", "Env": ["PATH=/bin"], "Cmd": ["sleep", "infinity"]}' >/tmp/busybox.tar

# Not by exec: this shell stays to reap orphans.
CARGO_MANIFEST_DIR=$PWD HOLDFAST_BIN=$PWD/dist/holdfast ./nodes </dev/null || exit
