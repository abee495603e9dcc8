//! Reads kubeconfigs, and follows one in a mounted Secret, whose token or certificate is replaced from time to time.

use std::fs::File;
use std::path::{Path, PathBuf, is_separator};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use encoding_rs_io::DecodeReaderBytes;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::time::sleep;

use super::client::{first_line, from_config};
use crate::model::yaml;

const INTERVAL: Duration = Duration::from_secs(2);

/// Not `Kubeconfig::read_from`, which fails on a long block of comments, such as a cluster that was commented out.
pub fn read(path: &Path) -> anyhow::Result<Kubeconfig> {
    let text = File::open(path).and_then(|file| std::io::read_to_string(DecodeReaderBytes::new(file)));
    let documents = yaml::documents(&text?, Default::default())?;
    let mut config = documents.into_iter().try_fold(Kubeconfig::default(), Kubeconfig::merge)?;

    // As in kubectl, a relative path starts at the kubeconfig, and a bare command is looked up in PATH.
    let clusters = config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    let users = config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut());
    let of_users = users.flat_map(|user| {
        let command = user.exec.as_mut().and_then(|it| it.command.as_mut()).filter(|it| it.contains(is_separator));
        [user.client_certificate.as_mut(), user.client_key.as_mut(), user.token_file.as_mut(), command]
    });
    let directory = path.parent().context("it is not a file")?;
    for file in clusters.map(|cluster| cluster.certificate_authority.as_mut()).chain(of_users).flatten() {
        *file = directory.join(&*file).to_string_lossy().into_owned();
    }
    Ok(config)
}

pub struct FollowedKubeconfig {
    path: PathBuf,
    /// Why there is no client, until the file was first usable.
    current: Arc<ArcSwap<Result<Client, String>>>,
}

impl FollowedKubeconfig {
    /// A file that is missing or unusable fails the client's calls, and nothing else.
    pub async fn open(path: PathBuf) -> Self {
        Self { current: Arc::new(ArcSwap::from_pointee(load(&path).await)), path }
    }

    pub fn client(&self) -> Client {
        let current = self.current.clone();
        let send = move |request| {
            let client = Result::clone(&current.load());
            async move { client.map_err(|why| kube::Error::Service(why.into()))?.send(request).await }
        };
        Client::new(tower::service_fn(send), "default")
    }

    /// Runs until dropped. The last usable kubeconfig stays in use.
    pub async fn follow(self) {
        // The kubelet writes all of a Secret's files anew, so this also notices a change in one that the kubeconfig names.
        let version = async || tokio::fs::metadata(&self.path).await.and_then(|file| file.modified()).ok();
        let (mut loaded, mut last_error) = (None, None);
        loop {
            let found = version().await;
            if found.is_none() || found != loaded {
                match load(&self.path).await {
                    Ok(client) => {
                        self.current.store(Arc::new(Ok(client)));
                        (loaded, last_error) = (found, None);
                        tracing::info!(path = %self.path.display(), "loaded the kubeconfig");
                    }
                    Err(error) if last_error.as_ref() == Some(&error) => {}
                    Err(error) => {
                        tracing::warn!(error, "waiting for a usable kubeconfig");
                        last_error = Some(error);
                    }
                }
            }
            sleep(INTERVAL).await;
        }
    }
}

async fn load(path: &Path) -> Result<Client, String> {
    let connect = async {
        let config = Config::from_custom_kubeconfig(read(path)?, &KubeConfigOptions::default()).await?;
        from_config(config)
    };
    connect.await.map_err(|error| format!("cannot use the kubeconfig {}: {}", path.display(), first_line(&error)))
}
