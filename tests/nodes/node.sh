#!/bin/sh
# One node: containerd and a kubelet, in mount and UTS namespaces of their own. All nodes share one network.
#
#   KUBECONFIG=FILE IMAGE=NAME node.sh NUMBER
set -eu
name=node-$1 address=10.0.0.1$1 pods=10.244.$1.0/24

if ! grep -q '^ *0  *1000000 ' /proc/self/uid_map; then
    echo "This would change the machine that it runs on. Use 'make test-nodes'." >&2
    exit 1
fi

ip address add "$address/24" dev cluster
for directory in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs "$directory"
done
mount --make-rshared /

mkdir /run/cni
cat >/run/cni/pods.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "0.0.0.0/0"}]}}
]}
JSON

# Nothing here may write to cgroups, so resource limits are not enforced.
cat >/run/containerd.toml <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:local"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {bin_dir = "$PWD/.local/nodes/cni", conf_dir = "/run/cni"}
TOML
cat >/run/kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $address
healthzPort: 0
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
localStorageCapacityIsolation: false
failSwapOn: false
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/volume-plugins
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
YAML

containerd --config /run/containerd.toml --log-level warn &
until ctr version >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.1
done
ctr --namespace k8s.io images import /tmp/busybox.tar
ctr --namespace k8s.io images import dist/holdfast-image.tar
# In place of a push and a pull.
ctr --namespace k8s.io images tag "docker.io/library/${IMAGE##*/}" "$IMAGE"

exec kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --hostname-override "$name" --node-ip "$address"
