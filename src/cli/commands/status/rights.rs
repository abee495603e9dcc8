//! Whether Holdfast still has the rights that the chart gave it. One right stands for each role.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;

use super::finding::{Finding, State};
use crate::cli::release::Release;
use crate::cli::session::{Session, TIMEOUT};
use crate::cluster::client::within;
use crate::config::Config;
use crate::model::GroupResource;
use crate::registration::drift;
use crate::report::prose::abridged;

const CHECK: &str = "rights";

struct Right {
    verb: &'static str,
    resource: GroupResource,
    in_own_namespace: bool,
    name: Option<String>,
}

fn needed(release: &Release, config: &Config) -> Vec<Right> {
    let right = |verb, resource: &str| Right {
        verb,
        resource: GroupResource::from_name(resource),
        in_own_namespace: false,
        name: None,
    };
    let mut rights = vec![right("create", "events.events.k8s.io")];
    let roots =
        ["namespaces", "persistentvolumeclaims", "persistentvolumes", "customresourcedefinitions.apiextensions.k8s.io"];
    rights.extend(roots.map(|resource| right("list", resource)));
    if release.floor().is_some_and(drift::is_checkable) {
        let [_, second, _] = drift::names(&release.name);
        let admitted = Some(format!("{}-admitted", release.name));
        rights.extend([
            Right {
                name: Some(second),
                ..right("update", "validatingwebhookconfigurations.admissionregistration.k8s.io")
            },
            Right { name: admitted, in_own_namespace: true, ..right("patch", "configmaps") },
        ]);
    }
    if config.undo.enabled {
        rights.extend([
            Right { in_own_namespace: true, ..right("delete", "secrets") },
            right("patch", "persistentvolumes"),
        ]);
    }
    rights
}

pub async fn check(session: &Session, release: &Release, config: &Config) -> Finding {
    let rights = needed(release, config);
    let granted = match try_join_all(rights.iter().map(|right| is_granted(session, release, right))).await {
        Ok(granted) => granted,
        Err(error) => return Finding::unknown(CHECK, &error),
    };
    let lacking = rights.iter().zip(granted).filter(|(_, granted)| !granted);
    let lacking: Vec<_> = lacking.map(|(right, _)| format!("{} {}", right.verb, right.resource)).collect();
    if lacking.is_empty() {
        return Finding::new(CHECK, State::Ok, "Holdfast has the rights that it needs");
    }
    let message = format!("Holdfast has lost rights: it may not {}", abridged(lacking, 3, ", "));
    Finding::new(CHECK, State::Fault, message).cure(release.upgrade())
}

async fn is_granted(session: &Session, release: &Release, right: &Right) -> kube::Result<bool> {
    let Release { namespace, name, .. } = release;
    let spec = SubjectAccessReviewSpec {
        user: Some(format!("system:serviceaccount:{namespace}:{name}")),
        groups: Some(vec![
            "system:authenticated".to_owned(),
            "system:serviceaccounts".to_owned(),
            format!("system:serviceaccounts:{namespace}"),
        ]),
        resource_attributes: Some(ResourceAttributes {
            verb: Some(right.verb.to_owned()),
            group: Some(right.resource.group.clone()),
            resource: Some(right.resource.plural.clone()),
            namespace: right.in_own_namespace.then(|| namespace.clone()),
            name: right.name.clone(),
            ..ResourceAttributes::default()
        }),
        ..SubjectAccessReviewSpec::default()
    };
    let (api, review) = (Api::all(session.client.clone()), SubjectAccessReview { spec, ..Default::default() });
    let answer: SubjectAccessReview = within(TIMEOUT, api.create(&PostParams::default(), &review)).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
