//! The objects that bear on one cluster, so that a pass costs nothing for all the others.
//!
//! Caches index each object by its *links*: the keys under which a related object looks for it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::aso::{AsoObject, SUBNET};
use super::cluster::Cluster;
use crate::controller::Key;

fn in_group(azure_name: &str) -> Key {
    Key::new("group", &azure_name.to_lowercase())
}

fn owned_by(uid: &str) -> Key {
    Key::new("owner", uid)
}

fn named(namespace: &str, name: &str) -> Key {
    Key::new(&format!("named/{namespace}"), name)
}

fn under(namespace: &str, parent: &str) -> Key {
    Key::new(&format!("under/{namespace}"), parent)
}

/// Where other clusters look for it: in every group that it uses.
pub fn cluster_links(cluster: &Cluster) -> Vec<Key> {
    cluster.groups_in_use().map(in_group).collect()
}

/// An object that has one of these links brings the cluster a pass when it changes. Peers are left out, or each
/// spoke of a hub would wake all the others.
pub fn followed_links(cluster: &Cluster) -> Vec<Key> {
    let (namespace, specs) = (cluster.namespace(), cluster.group_specs());
    let groups = specs.iter().flat_map(|spec| {
        [in_group(&spec.azure_name), named(namespace, &spec.object_name), under(namespace, &spec.object_name)]
    });
    groups.chain(cluster.node_group().map(in_group)).chain([owned_by(cluster.uid())]).collect()
}

pub fn resource_links(resource: &AsoObject) -> Vec<Key> {
    let mut links = vec![named(resource.namespace(), resource.name())];
    links.extend(resource.spec.owner.name.iter().map(|parent| under(resource.namespace(), parent)));
    links.extend(resource.owners().iter().map(|owner| owned_by(&owner.uid)));
    links.extend(resource.groups().map(in_group));
    links
}

/// All that a `Topology` may look up about `cluster`, given the objects that have a link. They are in order of
/// UID, so that a note names the same object in every pass.
pub fn gather(
    cluster: &Cluster,
    clusters_at: impl Fn(&Key) -> Vec<Arc<Cluster>>,
    resources_at: impl Fn(&Key) -> Vec<Arc<AsoObject>>,
) -> (Vec<Arc<Cluster>>, Vec<Arc<AsoObject>>) {
    // Peerings are not followed: through a hub, they lead to every cluster.
    let mut due = vec![owned_by(cluster.uid())];
    due.extend(cluster.group_specs().iter().map(|spec| named(cluster.namespace(), &spec.object_name)));
    let mut groups: HashSet<Key> = cluster.networks().take(1).map(|(group, _)| in_group(group)).collect();
    due.extend(cluster.node_group().map(in_group));
    groups.extend(cluster.node_group().map(in_group));
    let (mut followed, mut resources) = (HashSet::new(), BTreeMap::new());
    while let Some(link) = due.pop() {
        if !followed.insert(link.clone()) {
            continue;
        }
        for resource in resources_at(&link) {
            let (namespace, name) = (resource.namespace(), resource.name());
            let network = resource.spec.owner.name.iter().filter(|_| resource.is(&SUBNET));
            due.extend([named(namespace, name), under(namespace, name)]);
            due.extend(network.map(|network| named(namespace, network)));
            let places = resource.groups().map(in_group).chain(resource.node_group().as_deref().map(in_group));
            for place in places {
                due.push(place.clone());
                groups.insert(place);
            }
            resources.insert(resource.uid().to_owned(), resource);
        }
    }
    let clusters: BTreeMap<_, _> = groups.iter().flat_map(clusters_at).map(|c| (c.uid().to_owned(), c)).collect();
    (clusters.into_values().collect(), resources.into_values().collect())
}
