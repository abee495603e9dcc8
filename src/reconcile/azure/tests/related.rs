use super::super::aso::{AsoObject, NETWORK};
use super::super::related::{cluster_links, gather, resource_links};
use super::super::report::{forecasts, hazards};
use super::*;

/// All that a pass would do and say, in no particular order.
fn outcome(situation: Situation<'_>) -> (Vec<String>, Option<Readiness>) {
    let plan = plan(situation);
    let mut notes = plan.unpruned;
    notes.extend(plan.steps.into_iter().map(|step| step.note));
    notes.extend(forecasts(situation).into_iter().map(|forecast| forecast.note));
    notes.extend(hazards(situation, jiff::Timestamp::UNIX_EPOCH).into_iter().map(|hazard| hazard.note));
    notes.sort();
    (notes, plan.readiness)
}

impl World {
    fn related(&self) -> (Vec<Arc<Cluster>>, Vec<Arc<AsoObject>>) {
        let (cluster, clusters, resources) = self.parsed();
        gather(
            &cluster,
            |link| clusters.iter().filter(|c| cluster_links(c).contains(link)).cloned().collect(),
            |link| resources.iter().filter(|r| resource_links(r).contains(link)).cloned().collect(),
        )
    }

    /// Checked at every step of every scenario.
    pub(super) fn assert_the_related_objects_suffice(&self, whole: Situation<'_>) {
        let (clusters, resources) = self.related();
        assert_eq!(outcome(Situation { topology: &Topology::new(clusters, resources), ..whole }), outcome(whole));
    }
}

#[test]
fn a_pass_gathers_nothing_of_clusters_that_only_share_its_namespace_and_its_hub() {
    let peered = json!({"spec": {"networkSpec": {"vnet": {"peerings": [{"resourceGroup": "hub"}]}}}});
    let resources =
        [group("rg"), child(&NETWORK, "vnet", "rg"), database(json!({"name": "rg"})), foreign(group("hub"))];
    let mut world = World::new(with(cluster(), peered.clone()), resources);
    for name in (0..50).map(|number| format!("spoke-{number}")) {
        let place = json!({"metadata": {"namespace": "ns", "name": name, "uid": name}});
        world.neighbours.push(with(with(neighbour(json!({})), place), peered.clone()));
        world.resources.extend([group(&name), child(&NETWORK, &name, &name)].map(foreign));
    }
    let (clusters, resources) = world.related();
    assert_eq!(clusters.iter().map(|cluster| cluster.name()).collect::<Vec<_>>(), ["infra"]);
    assert_eq!(resources.iter().map(|resource| resource.name()).collect::<Vec<_>>(), ["rg", "db", "vnet"]);
}
