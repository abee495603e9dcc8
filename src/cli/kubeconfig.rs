//! From the user's kubeconfig to a client, as in kubectl.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use kube::client::{Body, ClientBuilder};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::util::MapRequestLayer;

use super::plugin;
use crate::cluster::kubeconfig;
use crate::cluster::token::Bearer;

/// Not `Config::infer`, which in a Pod answers any fault in a kubeconfig with the Pod's own cluster.
/// Also returns the context's name.
pub async fn load(path: Option<PathBuf>, context: Option<String>) -> anyhow::Result<(Config, Option<String>)> {
    let paths = path.map_or_else(existing_paths, |path| vec![path]);
    if paths.is_empty() {
        let own = Config::incluster().ok().filter(|_| context.is_none());
        return Ok((own.context("there is none at KUBECONFIG or ~/.kube/config")?, None));
    }
    let mut merged = Kubeconfig::default();
    for path in paths {
        merged = merged.merge(kubeconfig::read(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?)?;
    }
    let name = context.clone().or(merged.current_context.clone());
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    Ok((Config::from_custom_kubeconfig(merged, &options).await?, name))
}

/// kubectl skips those that are missing.
fn existing_paths() -> Vec<PathBuf> {
    let mut paths: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    paths.retain(|path| path.exists());
    paths
}

pub fn client(mut config: Config) -> anyhow::Result<Client> {
    let from_file = Bearer::take_file(&mut config.auth_info)?;
    let bearer = from_file.or(plugin::take(&mut config.auth_info)?).map(Arc::new);
    let authorize = move |request: http::Request<Body>| match &bearer {
        Some(bearer) => bearer.authorize(request, Timestamp::now()),
        None => request,
    };
    // A cluster that is down should say so now, rather than after minutes of retries.
    config.default_retry = false;
    // kube's errors already include their causes.
    let builder = ClientBuilder::try_from(config).map_err(|error| anyhow!("{error}"))?;
    Ok(builder.with_layer(&MapRequestLayer::new(authorize)).build())
}
