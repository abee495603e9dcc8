//! The part of the estate that bears on one cluster, so that a pass costs nothing for all the others.
//!
//! Caches index each object by its *links*: the keys under which a related object looks for it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::aso::{Resource, SUBNET};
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

/// An object that has one of these links too brings the cluster a pass when it changes.
pub fn cluster_links(cluster: &Cluster) -> Vec<Key> {
    let (namespace, specs) = (cluster.namespace(), cluster.group_specs());
    let objects = specs.iter().flat_map(|s| [named(namespace, &s.object_name), under(namespace, &s.object_name)]);
    cluster.groups_in_use().map(in_group).chain(objects).chain([owned_by(cluster.uid())]).collect()
}

pub fn resource_links(resource: &Resource) -> Vec<Key> {
    let mut links = vec![named(resource.namespace(), resource.name())];
    links.extend(resource.spec.owner.name.iter().map(|parent| under(resource.namespace(), parent)));
    links.extend(resource.owners().iter().map(|owner| owned_by(&owner.uid)));
    links.extend(resource.groups().map(in_group));
    links
}

/// All that an `Estate` may look up about `cluster`, given the objects that have a link. They are in order of
/// UID, so that a note names the same object in every pass.
pub fn gather(
    cluster: &Cluster,
    clusters_at: impl Fn(&Key) -> Vec<Arc<Cluster>>,
    resources_at: impl Fn(&Key) -> Vec<Arc<Resource>>,
) -> (Vec<Arc<Cluster>>, Vec<Arc<Resource>>) {
    // Peerings are not followed: through a hub, they lead to every cluster.
    let mut due = vec![owned_by(cluster.uid())];
    due.extend(cluster.group_specs().iter().map(|spec| named(cluster.namespace(), &spec.object_name)));
    let mut groups: HashSet<Key> = cluster.networks().take(1).map(|(group, _)| in_group(group)).collect();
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
            due.extend(resource.groups().map(in_group));
            groups.extend(resource.groups().map(in_group));
            resources.insert(resource.uid().to_owned(), resource);
        }
    }
    let clusters: BTreeMap<_, _> = groups.iter().flat_map(clusters_at).map(|c| (c.uid().to_owned(), c)).collect();
    (clusters.into_values().collect(), resources.into_values().collect())
}
