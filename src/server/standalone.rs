//! Serving with no cluster at all, as on a laptop.

use std::path::PathBuf;

use kube::Client;

pub const REASON: &str = "no kubeconfig or ServiceAccount was found";

/// Whether anything points at a cluster. If it does and is broken, that is an error and not a laptop.
pub fn cluster_is_configured() -> bool {
    let mut places: Vec<PathBuf> = match std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()) {
        Some(paths) => std::env::split_paths(&paths).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        places.push("/var/run/secrets/kubernetes.io/serviceaccount/token".into());
    }
    places.iter().any(|path| path.metadata().is_ok_and(|file| file.len() > 0))
}

/// A client whose every call fails and says why.
pub fn client() -> Client {
    let refuse = |_| std::future::ready(Err::<http::Response<kube::client::Body>, _>(REASON));
    Client::new(tower::service_fn(refuse), "default")
}
