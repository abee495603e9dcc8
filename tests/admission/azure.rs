//! What Azure deletes with a resource, although no owner reference says so.

use serde_json::{Value, json};

use super::world::{Building, annotation, cluster, config_map, namespace, paste, refused, secret, wait_refused};
use crate::sandbox::{Crd, Sandbox, object};

type Kind = (&'static str, &'static str, &'static str);

const GROUP: Kind = ("resources.azure.com/v1api20200601", "ResourceGroup", "resourcegroups");
const SERVER: Kind = ("sql.azure.com/v1api20211101", "Server", "servers");
const DATABASE: Kind = ("sql.azure.com/v1api20211101", "ServersDatabase", "serversdatabases");
const AKS: Kind = ("containerservice.azure.com/v1api20231001", "ManagedCluster", "managedclusters");
const POLICY: &str = "serviceoperator.azure.com/reconcile-policy";

/// A namespace, whose name is also that of a subscription.
struct Subscription<'a> {
    sandbox: &'a Sandbox,
    name: String,
}

impl<'a> Subscription<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        let crd = |(version, kind, plural): Kind| Crd::new(version, kind, plural).without_status().build();
        sandbox.install_crds(&[GROUP, SERVER, DATABASE, AKS].map(crd));
        Self { sandbox, name: sandbox.namespace("azure") }
    }

    fn id(&self, path: &str) -> String {
        format!("/subscriptions/{}/resourceGroups/{path}", self.name)
    }

    fn object(&self, (version, kind, _): Kind, name: &str) -> Value {
        object(version, kind, &self.name, name)
    }

    fn group(&self, name: &str) -> Value {
        self.object(GROUP, name).with(json!({"status": {"id": self.id(name)}}))
    }

    #[track_caller]
    fn assert_allowed(&self, root: &Value) {
        self.sandbox.alice().dry_run(root).ok();
    }
}

fn inside(id: &str) -> Value {
    json!({"spec": {"owner": {"armId": id}}})
}

#[test]
fn a_group_is_refused_while_it_would_take_a_protected_database_along() {
    let sandbox = cluster();
    let (azure, shop) = (Subscription::new(&sandbox), Subscription::new(&sandbox));
    let (admin, alice) = (sandbox.admin(), sandbox.alice());
    let owner = config_map(&azure.name, "cluster").create(&sandbox);
    let group = azure.group("prod").owned_by(&[&owner]).create(&sandbox);
    let bystanders = [azure.group("pro"), shop.group("prod")].map(|it| it.create(&sandbox));
    shop.object(SERVER, "odd").with(json!({"spec": {"owner": [1]}, "status": {"id": 2}})).protected().create(&sandbox);
    shop.object(SERVER, "orders").with(inside(&azure.id("PROD"))).protected().create(&sandbox);

    for root in [&group, &owner, &namespace(&azure.name)] {
        wait_refused(&sandbox, root);
        refused(alice.delete(root), &["ResourceGroup", "Server", "orders"]);
    }
    refused(alice.delete_with(&group, json!({"propagationPolicy": "Orphan"})), &["orders"]);
    bystanders.iter().for_each(|group| azure.assert_allowed(group));

    // The object's policy counts, or else its namespace's.
    admin.patch(&namespace(&azure.name), annotation(POLICY, "skip")).ok();
    azure.assert_allowed(&group);
    admin.patch(&group, annotation(POLICY, "detach-on-delete")).ok();
    azure.assert_allowed(&owner);
    admin.patch(&group, annotation(POLICY, "manage")).ok();

    paste(&alice, &refused(alice.delete(&group), &["orders"]));
    alice.delete(&group).ok();
}

#[test]
fn what_lies_deeper_counts_too_but_not_a_secret_that_stays() {
    let sandbox = cluster();
    let azure = Subscription::new(&sandbox);
    let (group, server_id) = (azure.group("prod").create(&sandbox), azure.id("prod/providers/Microsoft.Sql/servers/s"));
    let server = azure.object(SERVER, "s").with(inside(&azure.id("prod"))).with(json!({"status": {"id": server_id}}));
    let server = server.create(&sandbox);
    let password = secret(&azure.name, "password").owned_by(&[&server]).protected().create(&sandbox);
    wait_refused(&sandbox, &server);
    azure.assert_allowed(&group);
    sandbox.admin().confirm(&password);

    let by_name = azure.object(DATABASE, "by-name").owned_by(&[&server]).protected().create(&sandbox);
    wait_refused(&sandbox, &group);
    refused(sandbox.alice().delete_with(&server, json!({"propagationPolicy": "Orphan"})), &["by-name"]);
    sandbox.admin().confirm(&by_name);
    azure.assert_allowed(&group);

    azure.object(DATABASE, "by-id").with(inside(&server_id)).protected().create(&sandbox);
    wait_refused(&sandbox, &server);
    refused(sandbox.alice().delete(&group), &["by-id"]);
}

#[test]
fn a_managed_cluster_takes_its_group_of_nodes_along() {
    let sandbox = cluster();
    let azure = Subscription::new(&sandbox);
    let group = azure.group("prod").create(&sandbox);
    for (name, spec, nodes) in [
        ("named", json!({"nodeResourceGroup": "nodes"}), "nodes"),
        ("plain", json!({"location": "westeurope"}), "MC_prod_plain_westeurope"),
    ] {
        let aks = azure.object(AKS, name).with(inside(&azure.id("prod"))).with(json!({"spec": spec})).create(&sandbox);
        azure.assert_allowed(&aks);
        azure.object(SERVER, name).with(inside(&azure.id(nodes))).protected().create(&sandbox);
        wait_refused(&sandbox, &aks);
    }
    wait_refused(&sandbox, &group);
}
