#!/usr/bin/env bash
# Runs the test program where it cannot change the host: in namespaces of its own, as users that the host does not have.
#
#   run.sh PROGRAM
#
# The inner root is the host's user 1000000. With `unshare --map-root-user` it would be the host's root, and a kubelet
# would then set the host's sysctls. Root is needed only to change to that user, and to write the ID maps.
#
# Each process of the chain dies with its parent, and the kernel ends all others with the inner PID 1. Their files are
# on a tmpfs, so nothing is left to clean up, even after SIGKILL.
set -euo pipefail
program=$(realpath "$1")
cd "$(dirname "$0")/../.."

if [ "$(id -u)" != 0 ]; then
    echo "The test under real kubelets needs root." >&2
    exit 1
fi

# The first line of input says that the maps are written. Only an exec after that gives the inner root its
# capabilities. That clears the signal which --kill-child set, so setpriv sets it again.
wait_for_maps='read -r _ && exec setpriv --pdeathsig KILL sh -ec "$@"'
# The rest of the input is the files, since that user may not be allowed to read the checkout.
unpack='mount -t tmpfs tmpfs /tmp; mkdir /tmp/checkout; cd /tmp/checkout; tar -x --no-same-owner; exec tests/nodes/init.sh'

exec {input}> >(
    cd /
    exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin \
        setpriv --reuid 1000000 --regid 1000000 --clear-groups --pdeathsig KILL \
        unshare --user --mount --net --pid --cgroup --uts --ipc --fork --kill-child \
        sh -c "$wait_for_maps" sh "$unpack"
)
boundary=$!

while [ "/proc/$boundary/ns/user" -ef /proc/self/ns/user ]; do sleep 0.05; done
echo '0 1000000 65536' >"/proc/$boundary/uid_map"
echo '0 1000000 65536' >"/proc/$boundary/gid_map"

echo >&"$input"
tar -c --dereference --mode=a+rX README.md docs charts dist packaging tests/nodes .local/nodes/{bin,lib,cni} \
    .local/cluster/bin/{etcd,helm,kubectl,kubelet,kube-{apiserver,controller-manager,scheduler,proxy}} \
    -C "$(dirname "$program")" "$(basename "$program")" >&"$input"
exec {input}>&-
wait "$boundary"
