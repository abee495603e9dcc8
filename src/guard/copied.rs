//! Objects that get their labels from a controller's template. Protecting those would only stall the controller.
//!
//! The chart's `holdfast.cel.labelled` has the same table, so that these objects pass while Holdfast is down.

use crate::model::Object;

/// Whether a controller makes and replaces this object, labels included.
pub fn has_copied_labels(object: &Object) -> bool {
    let owners = &object.metadata.owners;
    let controller = owners.iter().find(|owner| owner.controller);
    let owned_by = |kinds: &[&str]| owners.iter().any(|owner| kinds.contains(&owner.kind.as_str()));
    match (object.resource.group.as_str(), object.resource.plural.as_str()) {
        ("", "endpoints") | ("discovery.k8s.io", "endpointslices") | ("cilium.io", "ciliumidentities") => true,
        ("", "pods") | ("apps", "replicasets" | "controllerrevisions") | ("batch", "jobs") => controller.is_some(),
        // An ephemeral claim is named <pod>-<volume>. A StatefulSet's is <template>-<pod>, and its Pod
        // also becomes its controller during a scale-down.
        ("", "persistentvolumeclaims") => controller.is_some_and(|owner| {
            owner.kind == "Pod"
                && object.name().starts_with(&format!("{}-", owner.name))
                && !object.name().ends_with(&format!("-{}", owner.name))
        }),
        ("cilium.io", "ciliumendpoints") => owned_by(&["Pod"]),
        ("cert-manager.io", "certificates" | "certificaterequests")
        | ("acme.cert-manager.io", "orders" | "challenges") => {
            owned_by(&["Ingress", "Gateway", "Certificate", "CertificateRequest", "Order"])
        }
        ("velero.io", "backups") => object.label("velero.io/schedule-name").is_some(),
        _ => false,
    }
}
