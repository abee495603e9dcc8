//! etcd, kube-apiserver and kube-controller-manager.
//!
//! Each control plane claims a loopback network `127.N.0.0/16`, so all can use the same ports:
//! its own processes are at `127.N.0.1`, replicas in `127.N.1.0/24`, and ClusterIPs in `127.N.16.0/20`.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use data_encoding::{BASE64, HEXLOWER};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{scratch, tool};
use super::{Authority, Client, Http, Process, Run, audit, authority, eventually, merged, object};

// Below the ephemeral range, and away from the defaults that a local cluster may hold on every address.
const CLAIM_PORT: u16 = 12378;
const ETCD_PORT: u16 = 12379;
const ETCD_PEER_PORT: u16 = 12380;
const API_PORT: u16 = 16443;

/// Users and their groups.
const USERS: [(&str, &str); 4] =
    [("admin", "system:masters"), ("alice", "developers"), ("bob", "developers"), ("guest", "guests")];

const CONTROLLERS: &str = "namespace,garbagecollector,serviceaccount,serviceaccount-token,clusterrole-aggregation,\
    deployment,replicaset,statefulset,replicationcontroller,job,ttl-after-finished,endpoint,endpointslice,\
    persistentvolume-binder,pvc-protection,pv-protection,ephemeral-volume";

/// What a cluster with nodes needs otherwise. These flags come last, so they win.
#[derive(Default)]
pub struct Variation {
    /// More names for the API server's certificate.
    pub api_server_names: &'static [&'static str],
    pub api_server: &'static str,
    pub controllers: &'static str,
}

/// Fields drop in order: processes first, then their files, then their addresses.
pub struct ControlPlane {
    /// In the order of their start.
    processes: Mutex<Vec<Process>>,
    clients: HashMap<&'static str, Client>,
    authority: Authority,
    variation: Variation,
    dir: TempDir,
    network: u8,
    _claim: TcpListener,
}

impl ControlPlane {
    pub fn start(variation: Variation) -> Self {
        let (network, _claim) = eventually("a loopback network is free", || {
            let network = fastrand::u8(1..=254);
            TcpListener::bind(SocketAddr::from(([127, network, 0, 1], CLAIM_PORT))).map(|claim| (network, claim))
        });
        let (processes, clients) = Default::default();
        let authority = Authority::generate();
        let mut plane = Self { processes, clients, authority, variation, dir: scratch(), network, _claim };
        plane.write_keys();
        plane.add_users();
        plane.start_etcd();
        plane.start_controllers_after(plane.start_api_server());

        let binding = object("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "", "developers");
        let rights = json!({
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "Group", "name": "developers"}],
        });
        plane.client("admin").create(&merged(binding, rights)).ok();
        eventually("developers have their rights", || {
            plane.client("alice").request("GET", "/api/v1/namespaces/kube-node-lease", None).is_ok()
        });
        plane
    }

    pub fn client(&self, user: &str) -> Client {
        self.clients[user].clone()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    pub fn api_address(&self) -> SocketAddr {
        self.address(API_PORT)
    }

    pub fn pod_address(&self, index: usize, port: u16) -> SocketAddr {
        SocketAddr::from(([127, self.network, 1, u8::try_from(index + 1).expect("too many replicas")], port))
    }

    pub fn api_server_pid(&self) -> u32 {
        self.processes.lock()[1].pid()
    }

    pub fn restart_api_server(&self) {
        let mut processes = self.processes.lock();
        processes[1].kill();
        processes[1] = self.start_api_server();
    }

    /// A kubeconfig with one context for each user and token.
    pub fn kubeconfig(&self, server: SocketAddr, tokens: &[(&str, &str)], current: &str, namespace: &str) -> String {
        let authority = BASE64.encode(self.authority.pem().as_bytes());
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority-data": authority});
        let users = tokens.iter().map(|(name, token)| json!({"name": name, "user": {"token": token}}));
        let contexts = tokens.iter().map(
            |(name, _)| json!({"name": name, "context": {"cluster": "sandbox", "user": name, "namespace": namespace}}),
        );
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": users.collect::<Value>(),
            "contexts": contexts.collect::<Value>(),
            "current-context": current,
        });
        config.to_string()
    }

    fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::from(([127, self.network, 0, 1], port))
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        std::fs::write(&path, content).unwrap();
        // Helm warns about a kubeconfig that others can read.
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        path
    }

    fn write_keys(&self) {
        // 127.0.0.1 is where a relay in front of the API server listens.
        let names = ["kube-apiserver", &self.api_address().ip().to_string(), "127.0.0.1"];
        let pair = self.authority.issue(&[&names, self.variation.api_server_names].concat());
        let identity = json!({
            "client-certificate": self.write("apiserver.crt", pair.certificate),
            "client-key": self.write("apiserver.key", pair.key),
        });
        let webhook_users = json!({"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": identity}]});
        let admission = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "AdmissionConfiguration",
            "plugins": [{"name": "ValidatingAdmissionWebhook", "configuration": {
                "apiVersion": "apiserver.config.k8s.io/v1",
                "kind": "WebhookAdmissionConfiguration",
                "kubeConfigFile": self.write("webhook-users.json", webhook_users.to_string()),
            }}],
        });
        self.write("client-ca.crt", self.authority.pem());
        self.write("admission.json", admission.to_string());
        self.write("audit-policy.json", audit::policy().to_string());

        // RSA, as in most clusters: it signs the same claims alike, which undo must reckon with.
        let signer = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        self.write("tokens.key", signer.serialize_pem());
        self.write("tokens.pub", signer.public_key_pem());
    }

    /// Tokens are random, since anyone on this machine can reach the port.
    fn add_users(&mut self) {
        let secrets = USERS.map(|_| {
            let mut bytes = [0; 16];
            aws_lc_rs::rand::fill(&mut bytes).unwrap();
            HEXLOWER.encode(&bytes)
        });
        let tokens: Vec<_> = USERS.iter().zip(&secrets).map(|((user, _), token)| (*user, token.as_str())).collect();
        let http = Http::tls(self.api_address(), "kube-apiserver", authority::trusting(&self.authority.pem()));
        let mut table = String::new();
        for ((user, group), token) in USERS.into_iter().zip(&secrets) {
            table += &format!("{token},{user},{user},{group}\n");
            let kubeconfig = self.kubeconfig(self.api_address(), &tokens, user, "default");
            let kubeconfig = self.write(&format!("{user}.kubeconfig"), kubeconfig);
            self.clients.insert(user, Client::new(http.clone(), token, kubeconfig));
        }
        self.write("tokens.csv", table);
    }

    /// Runs a tool in the control plane's directory, with flags separated by white space.
    fn spawn(&self, name: &str, flags: &str) -> Process {
        let flags: Vec<_> = flags.split_whitespace().collect();
        let program = match std::env::var_os("KUBERNETES_BIN") {
            Some(other_version) if name.starts_with("kube-") => Path::new(&other_version).join(name),
            _ => tool(name),
        };
        // Trades memory for CPU time, which several control planes on one machine run out of first.
        let mut run = Run::new(program, &flags).dir(self.dir()).env("GOGC", "200");
        if cfg!(target_arch = "aarch64") {
            run = run.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        run.spawn(&self.dir().join(format!("{name}.log")))
    }

    fn start_etcd(&self) {
        let (client, peer) = (self.address(ETCD_PORT), self.address(ETCD_PEER_PORT));
        let flags = format!(
            "--data-dir=etcd --unsafe-no-fsync --logger=zap --log-level=error
             --listen-client-urls=http://{client} --advertise-client-urls=http://{client}
             --listen-peer-urls=http://{peer} --initial-advertise-peer-urls=http://{peer}
             --initial-cluster=default=http://{peer}"
        );
        let etcd = self.spawn("etcd", &flags);
        etcd.wait_until("etcd listens", || TcpStream::connect(client).is_ok());
        self.processes.lock().push(etcd);
    }

    fn start_api_server(&self) -> Process {
        let (ip, etcd, network) = (self.api_address().ip(), self.address(ETCD_PORT), self.network);
        let flags = format!(
            "--etcd-servers=http://{etcd} --bind-address={ip} --advertise-address={ip} --secure-port={API_PORT}
             --endpoint-reconciler-type=none --service-cluster-ip-range=127.{network}.16.0/20
             --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=client-ca.crt
             --token-auth-file=tokens.csv --authorization-mode=RBAC --admission-control-config-file=admission.json
             --service-account-issuer=https://kubernetes.default.svc
             --service-account-key-file=tokens.pub --service-account-signing-key-file=tokens.key
             --audit-policy-file=audit-policy.json --audit-log-path={} --audit-log-maxsize=10000 {}",
            audit::LOG,
            self.variation.api_server
        );
        let server = self.spawn("kube-apiserver", &flags);
        server.wait_until("the API server is ready", || self.client("admin").request("GET", "/readyz", None).is_ok());
        server
    }

    fn start_controllers_after(&self, api_server: Process) {
        let flags = format!(
            "--kubeconfig=admin.kubeconfig --secure-port=0 --leader-elect=false --controllers={CONTROLLERS}
             --use-service-account-credentials --service-account-private-key-file=tokens.key
             --kube-api-qps=1000 --kube-api-burst=2000 {}",
            self.variation.controllers
        );
        self.processes.lock().extend([api_server, self.spawn("kube-controller-manager", &flags)]);
    }
}
