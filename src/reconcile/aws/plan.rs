//! What one pass does with each resource of a survey.

use std::collections::{HashMap, HashSet};

use super::ownership::{Ownership, Spared, is_karpenter_node, is_protected};
use super::resource::{ControlPlane, Kind, Resource, Rule, Survey, Target};
use crate::report::prose::first_few;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Delete,
    /// Due, once AWS has let go of it.
    Wait(String),
    /// Due, but something that Holdfast leaves alone is in the way.
    Blocked(String),
    Spare(Spared),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub resource: Resource,
    pub verdict: Verdict,
    /// The IDs of the doomed resources that use it. It is not touched unless all of them went.
    pub after: Vec<String>,
    /// The rules of other groups that name it.
    pub revoke: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// In the order of deletion.
    pub entries: Vec<Entry>,
    /// Why nothing at all may be deleted.
    pub refusal: Option<String>,
}

impl Plan {
    pub fn doomed(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.verdict == Verdict::Delete)
    }

    /// Nothing is left to delete or to wait for.
    pub fn is_clean(&self) -> bool {
        self.refusal.is_none() && self.entries.iter().all(|entry| matches!(entry.verdict, Verdict::Spare(_)))
    }
}

pub fn plan(target: &Target, survey: &Survey) -> Plan {
    let ownership = Ownership::new(target, &survey.resources, survey.eks.is_some());
    let verdicts: HashMap<&str, Verdict> = (survey.resources.iter())
        .filter(|resource| ownership.concerns(resource))
        .map(|resource| (&*resource.id, judge(target, &ownership, resource)))
        .collect();
    let users = users(&survey.resources);
    let mut rules: HashMap<&str, Vec<Rule>> = HashMap::new();
    for rule in survey.rules.iter().filter(|rule| rule.peer != rule.group) {
        rules.entry(&rule.peer).or_default().push(rule.clone());
    }

    let mut entries = Vec::new();
    for resource in &survey.resources {
        let Some(mut verdict) = verdicts.get(&*resource.id).cloned() else { continue };
        let (doomed, staying): (Vec<&Resource>, Vec<&Resource>) = (users.get(&*resource.id).into_iter().flatten())
            .partition(|user| verdicts.get(&*user.id) == Some(&Verdict::Delete));
        if verdict == Verdict::Delete && !staying.is_empty() {
            verdict = held_by(&staying, &verdicts);
        }
        let after = doomed.iter().map(|user| user.id.clone()).collect();
        let revoke = rules.remove(&*resource.id).unwrap_or_default();
        entries.push(Entry { resource: resource.clone(), verdict, after, revoke });
    }
    entries.sort_by(|a, b| (a.resource.kind, &a.resource.id).cmp(&(b.resource.kind, &b.resource.id)));

    let refusal = refusal(target, survey, &entries);
    for entry in &mut entries {
        if refusal.is_some() && entry.verdict == Verdict::Delete {
            entry.verdict = Verdict::Blocked("the sweep is refused".to_owned());
        }
        if entry.verdict != Verdict::Delete {
            entry.revoke.clear();
        }
    }
    Plan { entries, refusal }
}

fn judge(target: &Target, ownership: &Ownership, resource: &Resource) -> Verdict {
    if resource.kind == Kind::Instance && may_be_inside(target, resource.vpc.as_ref()) {
        let whose = if is_karpenter_node(resource) { "a Karpenter node" } else { "a node" };
        return Verdict::Blocked(format!("{whose} of the cluster; Holdfast terminates no instances"));
    }
    ownership.spares(resource).map_or(Verdict::Delete, Verdict::Spare)
}

/// Who uses each target group and security group. A listed balancer stands for its own interfaces.
fn users(resources: &[Resource]) -> HashMap<&str, Vec<&Resource>> {
    let balancers: HashSet<&str> = (resources.iter())
        .filter(|resource| resource.kind.is_balancer())
        .map(|balancer| balancer.id.split_once(":loadbalancer/").map_or(&*balancer.id, |(_, path)| path))
        .collect();
    let mut users: HashMap<&str, Vec<&Resource>> = HashMap::new();
    for user in resources.iter().filter(|user| !balancer_of(user).is_some_and(|path| balancers.contains(path))) {
        for used in &user.uses {
            users.entry(used).or_default().push(user);
        }
    }
    users
}

/// Elastic Load Balancing describes its interfaces as `ELB <name>` or `ELB app/<name>/<id>`.
fn balancer_of(interface: &Resource) -> Option<&str> {
    interface.name.strip_prefix("ELB ").filter(|_| interface.kind == Kind::Interface)
}

/// A group in use keeps the rules that name it: revoking them would cut off whatever uses it.
fn held_by(staying: &[&Resource], verdicts: &HashMap<&str, Verdict>) -> Verdict {
    let is_kept = |id: &str| matches!(verdicts.get(id), Some(Verdict::Spare(reason)) if reason.is_deliberate());
    if let Some(kept) = staying.iter().find(|user| is_protected(user) || is_kept(&user.id)) {
        Verdict::Spare(Spared::NeededBy(kept.to_string()))
    } else if staying.iter().all(|user| balancer_of(user).is_some()) {
        Verdict::Wait(format!("AWS has yet to remove {}", first_few(staying, ", ")))
    } else {
        Verdict::Blocked(format!("used by {}", first_few(staying, ", ")))
    }
}

fn refusal(target: &Target, survey: &Survey, entries: &[Entry]) -> Option<String> {
    if let Some(eks) = &survey.eks
        && (target.control_plane == ControlPlane::Eks || may_be_inside(target, eks.vpc.as_ref()))
    {
        return Some(format!("the EKS cluster {} still exists", target.cluster));
    }
    let due = || entries.iter().filter(|entry| !matches!(entry.verdict, Verdict::Spare(_))).map(|e| &e.resource);
    if target.vpc.is_none() {
        return due().next().map(|_| {
            format!("the cluster's VPC is unknown, so these could be another cluster's: {}", first_few(due(), ", "))
        });
    }
    let nodes: Vec<_> = due().filter(|found| found.kind == Kind::Instance && !is_karpenter_node(found)).collect();
    (!nodes.is_empty()).then(|| format!("the cluster still has nodes: {}", first_few(nodes, ", ")))
}

fn may_be_inside(target: &Target, vpc: Option<&String>) -> bool {
    target.vpc.as_ref().zip(vpc).is_none_or(|(ours, its)| ours == its)
}

#[cfg(test)]
mod tests {
    use super::super::resource::{EksCluster, Tasks};
    use super::*;

    const OWNED: (&str, &str) = ("kubernetes.io/cluster/prod", "owned");
    const SHARED: (&str, &str) = ("kubernetes.io/cluster/prod", "shared");
    const SERVICE: (&str, &str) = ("kubernetes.io/service-name", "shop/web");
    const CONTROLLER: (&str, &str) = ("elbv2.k8s.aws/cluster", "prod");
    const CAPA: (&str, &str) = ("sigs.k8s.io/cluster-api-provider-aws/cluster/prod", "owned");
    const EKS: (&str, &str) = ("aws:eks:cluster-name", "prod");
    const CLAIM: (&str, &str) = ("kubernetes.io/created-for/pvc/name", "data");
    const PROTECTED: (&str, &str) = ("holdfast.dev/protected", "true");
    const OTHER: (&str, &str) = ("kubernetes.io/cluster/stage", "shared");
    const KARPENTER: (&str, &str) = ("karpenter.sh/nodepool", "default");

    fn target() -> Target {
        Target {
            cluster: "prod".into(),
            region: "eu-west-1".into(),
            vpc: Some("vpc-1".into()),
            control_plane: ControlPlane::Unknown,
            tasks: Tasks::all(true),
            has_namesake: false,
            provider_name: None,
            account_is_chosen: true,
        }
    }

    fn resource(kind: Kind, id: &str, tags: &[(&str, &str)]) -> Resource {
        let tags = tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let vpc = (kind != Kind::Volume).then(|| "vpc-1".to_owned());
        let name = if kind <= Kind::TargetGroup { id } else { "" }.to_owned();
        Resource { kind, id: id.into(), name, vpc, tags, ..Resource::default() }
    }

    fn using(groups: &[&str], user: Resource) -> Resource {
        Resource { uses: groups.iter().map(ToString::to_string).collect(), ..user }
    }

    fn elsewhere(resource: Resource) -> Resource {
        Resource { vpc: Some("vpc-2".into()), ..resource }
    }

    fn group() -> Resource {
        resource(Kind::SecurityGroup, "sg-1", &[OWNED])
    }

    fn survey(resources: &[Resource]) -> Survey {
        let rule = |group: &str| Rule { group: group.into(), peer: "sg-1".into(), ..Rule::default() };
        Survey { resources: resources.to_vec(), rules: vec![rule("sg-1"), rule("sg-nodes")], ..Survey::default() }
    }

    /// The entry of the first resource.
    fn entry(target: &Target, resources: &[Resource]) -> Option<Entry> {
        plan(target, &survey(resources)).entries.into_iter().find(|entry| entry.resource.id == resources[0].id)
    }

    fn verdict(resources: &[Resource]) -> Option<Verdict> {
        entry(&target(), resources).map(|entry| entry.verdict)
    }

    #[test]
    fn tags_decide_what_goes() {
        let (delete, spare) = (|| Some(Verdict::Delete), |reason| Some(Verdict::Spare(reason)));
        for (kind, tags, expected) in [
            (Kind::ClassicBalancer, &[OWNED, SERVICE][..], delete()),
            (Kind::GatewayBalancer, &[CONTROLLER], delete()),
            (Kind::TargetGroup, &[CONTROLLER], delete()),
            (Kind::SecurityGroup, &[OWNED, (EKS.0, ""), (PROTECTED.0, "false")], delete()),
            (Kind::Interface, &[("cluster.k8s.amazonaws.com/name", "prod")], delete()),
            (Kind::Volume, &[OWNED, CLAIM], delete()),
            (Kind::NetworkBalancer, &[OWNED], spare(Spared::NotForAService)),
            (Kind::TargetGroup, &[OWNED, (SERVICE.0, "")], spare(Spared::NotForAService)),
            (Kind::NetworkBalancer, &[SHARED, CONTROLLER], spare(Spared::Shared)),
            (Kind::SecurityGroup, &[(OWNED.0, "")], spare(Spared::Shared)),
            (Kind::SecurityGroup, &[OWNED, CAPA], spare(Spared::Capa)),
            (Kind::SecurityGroup, &[OWNED, EKS], spare(Spared::Eks)),
            (Kind::SecurityGroup, &[OWNED, OTHER], spare(Spared::OtherCluster("stage".into()))),
            (Kind::Volume, &[OWNED, CLAIM, (PROTECTED.0, "")], spare(Spared::Protected)),
            (Kind::Volume, &[OWNED], spare(Spared::NotForAClaim)),
            (Kind::ClassicBalancer, &[SERVICE, ("kubernetes.io/cluster/prod-2", "owned")], None),
            (Kind::SecurityGroup, &[(CONTROLLER.0, "Prod")], None),
        ] {
            assert_eq!(verdict(&[resource(kind, "x", tags)]), expected, "{kind:?} {tags:?}");
        }
    }

    #[test]
    fn only_the_clusters_vpc_is_swept() {
        assert_eq!(verdict(&[elsewhere(group())]), Some(Verdict::Spare(Spared::OtherVpc("vpc-2".into()))));
        assert_eq!(verdict(&[Resource { vpc: None, ..group() }]), Some(Verdict::Spare(Spared::NoVpc)));
    }

    #[test]
    fn an_untagged_interface_goes_only_if_detached_and_all_its_groups_are_the_clusters() {
        let interface = |groups| using(groups, resource(Kind::Interface, "eni-1", &[]));
        let beside_groups = |it| verdict(&[it, group(), resource(Kind::SecurityGroup, "sg-capa", &[CAPA])]);
        assert_eq!(beside_groups(interface(&["sg-1", "sg-capa"])), Some(Verdict::Delete));
        let foreign = Verdict::Spare(Spared::ForeignGroup("sg-db".into()));
        assert_eq!(beside_groups(interface(&["sg-1", "sg-db"])), Some(foreign));
        let managed = Resource { service_managed: true, ..interface(&["sg-1"]) };
        assert_eq!(beside_groups(managed), Some(Verdict::Spare(Spared::ServiceManaged)));
        assert_eq!(beside_groups(Resource { attached: true, ..interface(&["sg-1"]) }), None);
        assert_eq!(beside_groups(interface(&[])), None);
    }

    #[test]
    fn a_doomed_group_follows_its_balancer_and_takes_other_groups_rules_along() {
        let arn = "arn:aws:elasticloadbalancing:r:1:loadbalancer/net/web/1";
        let balancer = using(&["sg-1"], resource(Kind::NetworkBalancer, arn, &[CONTROLLER]));
        let interface = using(&["sg-1"], resource(Kind::Interface, "eni-1", &[]));
        let interface = Resource { name: "ELB net/web/1".into(), attached: true, ..interface };

        let doomed = entry(&target(), &[group(), balancer, interface.clone()]).unwrap();
        assert_eq!((doomed.verdict, doomed.after), (Verdict::Delete, vec![arn.to_owned()]));
        assert_eq!(doomed.revoke.iter().map(|rule| &*rule.group).collect::<Vec<_>>(), ["sg-nodes"]);

        let lingering = "AWS has yet to remove network-interface eni-1 (ELB net/web/1)";
        assert_eq!(verdict(&[group(), interface]), Some(Verdict::Wait(lingering.into())));
    }

    #[test]
    fn a_group_in_use_keeps_the_rules_that_name_it() {
        let used_by =
            |tags| entry(&target(), &[group(), using(&["sg-1"], resource(Kind::ClassicBalancer, "lb", tags))]);
        let (blocked, kept) = (used_by(&[]).unwrap(), used_by(&[OWNED, SERVICE, PROTECTED]).unwrap());
        assert_eq!(blocked.verdict, Verdict::Blocked("used by classic-load-balancer lb".into()));
        assert_eq!(kept.verdict, Verdict::Spare(Spared::NeededBy("classic-load-balancer lb".into())));
        assert_eq!(used_by(&[PROTECTED]).unwrap().verdict, kept.verdict);
        assert_eq!((blocked.revoke, kept.revoke), (vec![], vec![]));
    }

    #[test]
    fn volumes_stay_without_the_opt_in_or_beside_a_namesake() {
        let volume = || resource(Kind::Volume, "vol-1", &[OWNED, CLAIM]);
        let under = |target| entry(&target, &[volume()]).unwrap().verdict;
        assert_eq!(under(Target { tasks: Tasks::all(false), ..target() }), Verdict::Spare(Spared::VolumesOff));
        assert_eq!(under(Target { has_namesake: true, ..target() }), Verdict::Spare(Spared::Namesake));
        let node = elsewhere(resource(Kind::Instance, "i-1", &[OWNED]));
        assert_eq!(verdict(&[volume(), node]), Some(Verdict::Spare(Spared::Namesake)));
    }

    #[test]
    fn in_an_account_that_nobody_chose_volumes_go_only_if_the_vpc_is_there() {
        let (target, volume) =
            (Target { account_is_chosen: false, ..target() }, resource(Kind::Volume, "v", &[OWNED, CLAIM]));
        let beside = |other| entry(&target, &[volume.clone(), other]).unwrap().verdict;
        let default_group = resource(Kind::SecurityGroup, "sg-default", &[]);
        assert_eq!(beside(default_group.clone()), Verdict::Delete);
        assert_eq!(beside(elsewhere(default_group)), Verdict::Spare(Spared::VpcUnseen));
    }

    #[test]
    fn the_providers_group_under_another_name_neither_spares_nor_dooms_an_interface() {
        let target = Target { provider_name: Some("capi".into()), ..target() };
        let nodes =
            resource(Kind::SecurityGroup, "sg-n", &[("sigs.k8s.io/cluster-api-provider-aws/cluster/capi", "owned")]);
        let verdict = |groups| {
            let interface = using(groups, resource(Kind::Interface, "eni-1", &[]));
            entry(&target, &[interface, group(), nodes.clone()]).map(|entry| entry.verdict)
        };
        assert_eq!((verdict(&["sg-1", "sg-n"]), verdict(&["sg-n"])), (Some(Verdict::Delete), None));
    }

    #[test]
    fn a_node_refuses_the_sweep_but_a_karpenter_node_only_holds_it_open() {
        let beside = |node| plan(&target(), &survey(&[group(), node]));
        let running = beside(resource(Kind::Instance, "i-1", &[SHARED, CAPA]));
        assert_eq!(running.refusal.as_deref(), Some("the cluster still has nodes: instance i-1"));
        assert_eq!(running.doomed().count(), 0);
        assert_eq!(beside(elsewhere(resource(Kind::Instance, "i-1", &[OWNED]))).doomed().count(), 1);

        let orphan = resource(Kind::Instance, "i-1", &[OWNED, KARPENTER]);
        assert_eq!(beside(orphan.clone()).doomed().count(), 1);
        assert!(!plan(&target(), &survey(&[orphan])).is_clean());
    }

    #[test]
    fn an_eks_cluster_refuses_the_sweep_unless_it_is_provably_another_one() {
        for (control_plane, vpc, refused) in [
            (ControlPlane::Unknown, Some("vpc-1"), true),
            (ControlPlane::Unknown, None, true),
            (ControlPlane::Unknown, Some("vpc-2"), false),
            (ControlPlane::Eks, Some("vpc-2"), true),
        ] {
            let survey = Survey { eks: Some(EksCluster { vpc: vpc.map(Into::into) }), ..Survey::default() };
            assert_eq!(!plan(&Target { control_plane, ..target() }, &survey).is_clean(), refused, "{vpc:?}");
        }
    }

    #[test]
    fn without_a_vpc_nothing_goes_and_only_an_empty_account_is_clean() {
        let target = Target { vpc: None, ..target() };
        let refused = plan(&target, &survey(&[group()]));
        assert!(refused.refusal.as_ref().is_some_and(|text| text.contains("VPC is unknown")));
        assert_eq!(refused.doomed().count(), 0);
        assert!(plan(&target, &survey(&[])).is_clean());
    }

    #[test]
    fn whatever_the_account_holds_nothing_foreign_or_in_use_is_doomed() {
        let seed = fastrand::u64(..);
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let kinds = [Kind::ClassicBalancer, Kind::TargetGroup, Kind::Interface, Kind::SecurityGroup, Kind::Volume];
        let mut doomed_in_all = 0;
        for _ in 0..500 {
            let resources: Vec<_> = (0..12)
                .map(|index| {
                    let mut tags = vec![OWNED, SERVICE, CLAIM, CONTROLLER];
                    tags.retain(|_| random.u8(..4) > 0);
                    tags.extend([SHARED, CAPA, EKS, PROTECTED, OTHER].into_iter().filter(|_| random.u8(..12) == 0));
                    let mut found = resource(kinds[index % kinds.len()], &index.to_string(), &tags);
                    if matches!(found.kind, Kind::ClassicBalancer | Kind::Interface) {
                        found.uses.push(["3", "8"][random.usize(..2)].to_owned());
                    }
                    if found.kind != Kind::Volume && random.u8(..8) == 0 { elsewhere(found) } else { found }
                })
                .collect();
            let plan = plan(&target(), &survey(&resources));
            let mut gone = HashSet::new();
            for Entry { resource, .. } in plan.doomed() {
                assert_ne!(resource.vpc.as_deref(), Some("vpc-2"));
                for (key, value) in [SHARED, CAPA, EKS, PROTECTED, OTHER] {
                    assert_ne!(resource.tag(key), Some(value), "{resource:?}");
                }
                let mut users = resources.iter().filter(|user| user.uses.contains(&resource.id));
                assert!(users.all(|user| gone.contains(&user.id)), "{resource:?}");
                gone.insert(resource.id.clone());
            }
            doomed_in_all += gone.len();
        }
        assert!(doomed_in_all > 500);
    }
}
