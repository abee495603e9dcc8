//! Filling a sandbox.

use serde_json::Value;

use crate::load::settle;
use crate::sandbox::client::in_parallel;
use crate::sandbox::{Crd, Sandbox, eventually, object, owned_by, protected};

/// Creates `count` objects without keeping them.
pub fn create(sandbox: &Sandbox, count: usize, build: impl Fn(usize) -> Value + Sync) {
    let admin = sandbox.admin();
    in_parallel(&Vec::from_iter(0..count), |&index| drop(admin.create(&build(index)).ok()));
}

/// Gives a new owner a protected dependent. Once the owner's deletion is refused, the inventory has caught up.
pub fn wait_for_inventory(sandbox: &Sandbox, api_version: &str, kind: &str) {
    let (admin, namespace) = (sandbox.admin(), sandbox.namespace("marker"));
    let owner = admin.create(&object("v1", "ConfigMap", &namespace, "owner")).ok();
    admin.create(&protected(owned_by(&owner, object(api_version, kind, &namespace, "dependent")))).ok();
    eventually("the inventory has caught up", || admin.dry_run(&owner).code == 403);
    settle(sandbox);
}

/// Installs `count` CRDs, ten to a group, and waits until the inventory follows them.
pub fn install_crds(sandbox: &Sandbox, count: usize) {
    let names = |i: usize| (format!("group{}.example.com/v1", i / 10), format!("Kind{i}"), format!("kind{i}s"));
    let crds = (0..count).map(names).map(|(api_version, kind, plural)| Crd::new(&api_version, &kind, &plural).build());
    sandbox.install_crds(&Vec::from_iter(crds));
    let (api_version, kind, _) = names(count - 1);
    wait_for_inventory(sandbox, &api_version, &kind);
}
