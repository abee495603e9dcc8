//! Gardener's deletion protection: a fixed set of resources, and a boolean annotation that never lapses.

use std::sync::Arc;

use super::confirmation::Problem;
use super::policy::{Policy, Protection, Source};
use super::verdict::{Act, Verdict};
use crate::model::{GroupResource, Level};
use crate::model::{Object, Role, parse_bool};

/// Marks the CRDs that Gardener protects, with the value `true`.
pub const LABEL: &str = "gardener.cloud/deletion-protected";
/// Written beside a confirmation, for people. Nothing reads it.
pub const TIMESTAMP: &str = "gardener.cloud/timestamp";

/// Gardener registers bastions too, but always lets them go.
const EXTENSIONS: [&str; 11] = [
    "backupbuckets",
    "backupentries",
    "containerruntimes",
    "controlplanes",
    "dnsrecords",
    "extensions",
    "infrastructures",
    "networks",
    "operatingsystemconfigs",
    "selfhostedshootexposures",
    "workers",
];

/// Whether Gardener's webhook judges deletions of this resource at this version.
pub fn judges(resource: &GroupResource, version: &str) -> bool {
    match (resource.group.as_str(), version) {
        ("apiextensions.k8s.io", "v1" | "v1beta1") => Role::of(resource) == Role::Definition,
        ("druid.gardener.cloud", "v1alpha1") => resource.plural == "etcds",
        ("extensions.gardener.cloud", "v1alpha1") => EXTENSIONS.contains(&resource.plural.as_str()),
        _ => false,
    }
}

/// Whether a deletion of `object` is sent to Gardener's webhook and judged there.
pub fn covers(object: &Object, version: &str) -> bool {
    judges(&object.resource, version) && (object.role() != Role::Definition || object.label(LABEL) == Some("true"))
}

pub fn check(object: &Object) -> Result<(), Problem> {
    match object.metadata.annotations.gardener_confirmation.as_deref().map(parse_bool) {
        Some(Some(true)) => Ok(()),
        Some(Some(false)) | None => Err(Problem::Absent),
        Some(None) => Err(Problem::Malformed),
    }
}

pub fn protection(policy: &Policy) -> Protection {
    Protection { source: Source::Gardener, level: Level::Gardener, mode: policy.mode(), cascade: false }
}

/// All of `objects` must be confirmed, terminating or not, whoever asks.
pub fn judge(policy: &Policy, objects: &[Arc<Object>]) -> Verdict {
    let mut verdict = Verdict::new(Act::Delete);
    for object in objects {
        verdict.weigh(object, &[protection(policy)], |_| check(object), Vec::new);
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::examples::object;

    #[test]
    fn only_gos_spellings_of_true_confirm() {
        let confirms = |text: &str| {
            let mut worker = object("workers.extensions.gardener.cloud", "a/x");
            worker.metadata.annotations.gardener_confirmation = Some(text.to_owned());
            check(&worker).is_ok()
        };
        assert!(["1", "t", "T", "TRUE", "true", "True"].into_iter().all(confirms));
        assert!(!["", "yes", "tRue", " true", "true\n", "false", "0"].into_iter().any(confirms));
    }

    #[test]
    fn the_version_counts_and_bastions_and_clusters_do_not() {
        let judged = |name, version| judges(&GroupResource::from_name(name), version);
        assert!(judged("workers.extensions.gardener.cloud", "v1alpha1"));
        assert!(!judged("workers.extensions.gardener.cloud", "v1"));
        assert!(!judged("bastions.extensions.gardener.cloud", "v1alpha1"));
        assert!(!judged("clusters.extensions.gardener.cloud", "v1alpha1"));
    }
}
