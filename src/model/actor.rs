//! Who sent a request.

const SHARED_IDENTITY: &str = "system:kube-controller-manager";
const IN_KUBE_SYSTEM: &str = "system:serviceaccount:kube-system:";
const COLLECTOR: &str = "generic-garbage-collector";
const SCHEDULER: &str = "system:kube-scheduler";

#[derive(Clone, Debug, Default)]
pub struct Actor {
    pub username: String,
    pub groups: Vec<String>,
}

impl Actor {
    pub fn named(username: &str) -> Self {
        Self { username: username.to_owned(), groups: Vec::new() }
    }

    /// Kubernetes' controllers, and the add-ons that run beside them.
    pub fn is_in_kube_system(&self) -> bool {
        self.username.starts_with(IN_KUBE_SYSTEM) || self.username == SHARED_IDENTITY
    }

    /// Kubernetes' controllers alone. People have accounts in kube-system too, under other names.
    pub fn is_controller(&self) -> bool {
        let endings = ["-controller", "-collector", "-binder", "-cleaner"];
        self.username == SHARED_IDENTITY
            || self.is_in_kube_system() && endings.iter().any(|ending| self.username.ends_with(ending))
    }

    /// The garbage collector, and the controllers that empty a namespace and reclaim a volume.
    pub fn carries_deletions_on(&self) -> bool {
        let names = [COLLECTOR, "namespace-controller", "persistent-volume-binder"];
        self.username == SHARED_IDENTITY
            || self.username.strip_prefix(IN_KUBE_SYSTEM).is_some_and(|name| names.contains(&name))
    }

    /// Where Kubernetes' controllers share one identity, any of them may be the garbage collector.
    pub fn may_collect_garbage(&self) -> bool {
        self.username == SHARED_IDENTITY || self.username.strip_prefix(IN_KUBE_SYSTEM) == Some(COLLECTOR)
    }

    /// The API server, and the controllers that only clear away what has expired.
    pub fn only_tidies_up(&self) -> bool {
        let names = [
            "ttl-after-finished-controller",
            "cronjob-controller",
            "token-cleaner",
            "legacy-service-account-token-cleaner",
        ];
        self.username == "system:apiserver"
            || self.username.strip_prefix(IN_KUBE_SYSTEM).is_some_and(|name| names.contains(&name))
    }

    pub fn binds_volumes(&self) -> bool {
        self.is_in_kube_system() || self.username == SCHEDULER
    }

    /// The scheduler deletes Pods only to preempt them, and the node controller only to clear a tainted node.
    pub fn only_evicts(&self) -> bool {
        self.username == SCHEDULER || self.username.strip_prefix(IN_KUBE_SYSTEM) == Some("node-controller")
    }
}
