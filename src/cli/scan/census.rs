//! What a scan remembers of the objects that it has seen. Of most, that is only a count and an owner.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::cli::claims;
use crate::cluster::discovery::Catalog;
use crate::config::published;
use crate::guard::safeguards::is_data;
use crate::guard::{Policy, gardener, has_copied_labels};
use crate::model::{
    GroupResource, LABEL, Labels, Loss, Mode, Object, Protection, Role, Safeguard, Source, resembles_the_label,
};
use crate::report::causes::Identity;

/// No real chain of owners is longer, but a cycle is.
const LONGEST_CHAIN: usize = 32;

pub struct Census<'a> {
    pub policy: &'a Policy,
    pub catalog: &'a Catalog,
    now: Timestamp,
    /// The one namespace that is scanned, if not all are.
    pub scope: Option<&'a str>,
    /// Holdfast is known not to be installed.
    pub absent: bool,
    /// The resources that could not be listed.
    pub unread: HashSet<GroupResource>,

    /// By UID: each object's controller, or else its first owner.
    owner_of: HashMap<String, String>,
    /// Every object that is an owner, by UID.
    owners: HashMap<String, Identity>,
    /// By namespace and name.
    stateful_sets: HashMap<(String, String), Identity>,
    /// Those that no controller made.
    workloads: Vec<Identity>,
    /// The UIDs of the objects whose protection is enforced.
    pub protected: HashSet<String>,
    /// And of those whose protection is not.
    pub unenforced: HashSet<String>,
    /// Those that look protected, but whose deletion no webhook sees.
    pub unenforceable: Vec<Identity>,
    pub matched_rules: HashSet<String>,
    pub near_misses: Vec<(Identity, String)>,
    /// The same for objects that have their labels from a template, by UID.
    pub copied_near_misses: Vec<(String, String)>,

    pub namespaces: HashMap<String, (Identity, Labels)>,
    /// By namespace.
    pub contents: HashMap<String, Tally>,
    pub kinds: BTreeMap<GroupResource, KindTally>,
    pub definitions: HashMap<GroupResource, Identity>,
    pub claims: Vec<SeenClaim>,
    /// The namespaces with claims of ephemeral volumes.
    pub with_scratch: BTreeSet<String>,
    /// By the UID of their claim.
    volumes: HashMap<String, SeenVolume>,
    /// Their UIDs, and whether the safeguards count them.
    pub nodes: Vec<(String, bool)>,
}

/// The objects of a namespace, or of a kind.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub loss: Loss,
    pub any_protected: bool,
    pub safeguarded: bool,
}

#[derive(Default)]
pub struct KindTally {
    pub kind: String,
    pub all: Tally,
    /// Of the objects with an operator's finalizer, how many are not protected.
    pub exposed: usize,
    /// One of those has an owner, whose controller probably deletes it as part of its work.
    pub any_owned: bool,
}

pub struct SeenClaim {
    pub identity: Identity,
    /// A protected workload that mounts it.
    pub mounted_by: Option<Identity>,
    bound: bool,
    bytes: u64,
    age: SignedDuration,
}

struct SeenVolume {
    uid: String,
    erases: bool,
    bytes: u64,
    age: SignedDuration,
}

impl<'a> Census<'a> {
    pub fn new(policy: &'a Policy, catalog: &'a Catalog, scope: Option<&'a str>, absent: bool, now: Timestamp) -> Self {
        Self {
            policy,
            catalog,
            now,
            scope,
            absent,
            unread: HashSet::new(),
            owner_of: HashMap::new(),
            owners: HashMap::new(),
            stateful_sets: HashMap::new(),
            workloads: Vec::new(),
            protected: HashSet::new(),
            unenforced: HashSet::new(),
            unenforceable: Vec::new(),
            matched_rules: HashSet::new(),
            near_misses: Vec::new(),
            copied_near_misses: Vec::new(),
            namespaces: HashMap::new(),
            contents: HashMap::new(),
            kinds: BTreeMap::new(),
            definitions: HashMap::new(),
            claims: Vec::new(),
            with_scratch: BTreeSet::new(),
            volumes: HashMap::new(),
            nodes: Vec::new(),
        }
    }

    /// Namespaces must come first, since their labels decide what covers their contents.
    pub fn add(&mut self, object: Object) {
        if object.is_beyond_saving() {
            return;
        }
        self.note_owner(&object);
        let enforced = self.note_protection(&object);
        let protected = !enforced.is_empty();
        let in_scope = self.is_in_scope(&object);
        if in_scope {
            // A storage driver's finalizers say nothing that the data's own row does not.
            if object.role() != Role::Volume {
                self.count(&object, &enforced);
            }
            match near_miss(&object).filter(|_| !protected) {
                Some(slip) if has_copied_labels(&object) => {
                    self.copied_near_misses.push((object.uid().to_owned(), slip))
                }
                slip => self.near_misses.extend(slip.map(|slip| ((&object).into(), slip))),
            }
        }
        let identity = || Identity::from(&object);
        self.workloads.extend((claims::is_workload(&object) && !has_copied_labels(&object)).then(identity));
        match (object.role(), object.claim()) {
            (Role::Namespace, _) if in_scope => {
                self.namespaces.insert(object.name().to_owned(), (identity(), object.metadata.labels.clone()));
            }
            (Role::Definition, _) => _ = self.definitions.insert(GroupResource::from_name(object.name()), identity()),
            (Role::Claim, _) if has_copied_labels(&object) => {
                self.with_scratch.extend(object.metadata.namespace.clone())
            }
            (Role::Claim, _) => {
                let (bound, bytes) = (object.bound_volume.is_some(), object.bytes);
                self.claims.push(SeenClaim {
                    identity: identity(),
                    mounted_by: None,
                    bound,
                    bytes,
                    age: object.age(self.now),
                });
            }
            (Role::Volume, Some(claim)) => {
                let (uid, erases) = (object.uid().to_owned(), object.erased_with().is_some());
                let volume = SeenVolume { uid, erases, bytes: object.bytes, age: object.age(self.now) };
                self.volumes.insert(claim.uid.clone(), volume);
            }
            _ if object.is_node() && in_scope => {
                self.nodes.push((object.uid().to_owned(), self.counts_for_safeguards(&object)));
            }
            _ if object.resource.is("apps", "statefulsets") => {
                let place = (object.namespace().unwrap_or_default().to_owned(), object.name().to_owned());
                self.stateful_sets.insert(place, identity());
            }
            _ => {}
        }
    }

    /// For one namespace, cluster-scoped objects are read only because they may own or back what is in it.
    fn is_in_scope(&self, object: &Object) -> bool {
        let name = (object.role() == Role::Namespace).then(|| object.name());
        self.scope.is_none() || self.scope == object.namespace().or(name)
    }

    fn labels_around(&self, object: &Object) -> Option<&Labels> {
        self.namespaces.get(object.namespace()?).map(|(_, labels)| labels)
    }

    fn note_owner(&mut self, object: &Object) {
        let owners = &object.metadata.owners;
        let Some(owner) = owners.iter().find(|owner| owner.controller).or(owners.first()) else { return };
        // The garbage collector does not follow a reference to an unknown kind, or from outside to a namespaced one.
        let resource = self.catalog.of_kind(owner.group(), &owner.kind);
        let Some(resource) = resource.filter(|it| !it.namespaced || object.namespace().is_some()) else { return };
        self.owner_of.insert(object.uid().to_owned(), owner.uid.clone());
        self.owners.entry(owner.uid.clone()).or_insert_with(|| Identity {
            resource: resource.name.to_string(),
            kind: owner.kind.clone(),
            namespace: object.namespace().filter(|_| resource.namespaced).map(str::to_owned),
            name: owner.name.clone(),
            uid: owner.uid.clone(),
        });
    }

    /// Returns what would refuse a deletion of the object.
    fn note_protection(&mut self, object: &Object) -> Vec<Protection> {
        let mut protections = self.policy.protections(object, self.labels_around(object));
        protections.extend(gardener::protection_of(self.policy, object).filter(|_| !self.absent));
        for protection in &protections {
            if let Source::Rule(name) = &protection.source {
                self.matched_rules.insert(name.clone());
            }
        }
        if object.resource.escapes_admission() {
            self.unenforceable.extend((!protections.is_empty() && self.is_in_scope(object)).then(|| object.into()));
            return Vec::new();
        }
        let is_marked = !protections.is_empty();
        protections.retain(|protection| !self.absent && protection.mode == Mode::Enforce);
        if !protections.is_empty() {
            self.protected.insert(object.uid().to_owned());
        } else if is_marked && self.is_in_scope(object) {
            self.unenforced.insert(object.uid().to_owned());
        }
        protections
    }

    fn counts_for_safeguards(&self, object: &Object) -> bool {
        self.policy.watches(&object.resource) && self.policy.safeguards().counts(object, self.now)
    }

    fn count(&mut self, object: &Object, enforced: &[Protection]) {
        let protected = !enforced.is_empty();
        let counts = self.policy.safeguards().covers(self.labels_around(object)) && self.counts_for_safeguards(object);
        // An instance gets no review of its own when its CRD goes.
        let holds_its_crd = self.policy.watches(&object.resource) && enforced.iter().any(|it| it.cascade);
        let (for_namespace, for_crd) =
            (self.enforces(Safeguard::NamespacesWithData), self.enforces(Safeguard::CrdsInUse));

        if let Some(namespace) = object.namespace() {
            let loss = if is_data(object) { Loss::of_content(object) } else { Loss::default() };
            self.contents.entry(namespace.to_owned()).or_default().add(Tally {
                loss,
                any_protected: protected,
                safeguarded: for_namespace && counts && !loss.is_empty(),
            });
        }
        let tally = self.kinds.entry(object.resource.clone());
        let tally = tally.or_insert_with(|| KindTally { kind: object.kind.clone(), ..KindTally::default() });
        tally.all.add(Tally {
            loss: Loss::of_instance(object),
            any_protected: holds_its_crd,
            safeguarded: for_crd && counts,
        });
        if object.bound_volume.is_none() && object.has_operators_finalizer() && !protected {
            tally.exposed += 1;
            tally.any_owned |= !object.metadata.owners.is_empty();
        }
    }

    pub fn enforces(&self, safeguard: Safeguard) -> bool {
        self.policy.safeguard_mode(safeguard) == Some(Mode::Enforce)
    }

    /// The owners above the object with this UID, nearest first.
    pub fn ancestors<'c>(&'c self, uid: &str) -> impl Iterator<Item = &'c Identity> + use<'c, 'a> {
        let owner = move |uid: &str| self.owners.get(self.owner_of.get(uid)?);
        std::iter::successors(owner(uid), move |identity| owner(&identity.uid)).take(LONGEST_CHAIN)
    }

    /// A claim's owners. A StatefulSet's claims usually have none, but are named `TEMPLATE-SET-ORDINAL`.
    pub fn holders(&self, claim: &Identity) -> Vec<&Identity> {
        let by_reference: Vec<_> = self.ancestors(&claim.uid).collect();
        let by_name = || {
            let (stem, _) = claim.name.rsplit_once('-').filter(|(_, ordinal)| ordinal.parse::<u32>().is_ok())?;
            let mut names = stem.match_indices('-').map(|(at, _)| &stem[at + 1..]);
            names.find_map(|name| self.stateful_sets.get(&(claim.namespace.clone()?, name.to_owned())))
        };
        match by_name().filter(|_| by_reference.is_empty()) {
            Some(set) => [set].into_iter().chain(self.ancestors(&set.uid)).collect(),
            None => by_reference,
        }
    }

    /// The topmost protected one of `object` and its owners.
    pub fn protector<'c>(&'c self, object: &'c Identity) -> Option<&'c Identity> {
        [object].into_iter().chain(self.ancestors(&object.uid)).filter(|it| self.protected.contains(&it.uid)).last()
    }

    /// The namespace of a claim, if it is protected and deleting the claim alone would still erase data.
    pub fn protected_namespace(&self, claim: &SeenClaim) -> Option<&Identity> {
        let (namespace, _) = self.namespaces.get(claim.identity.namespace.as_ref()?)?;
        (self.protected.contains(&namespace.uid) && self.erased_with(claim).is_some()).then_some(namespace)
    }

    /// The protected workloads that may mount an unprotected claim. Only their specs can tell.
    pub fn workloads_to_read(&self) -> Vec<Identity> {
        let exposed = self.claims.iter().filter(|claim| !self.protects(claim));
        let namespaces: HashSet<_> = exposed.map(|claim| &claim.identity.namespace).collect();
        let beside = self.workloads.iter().filter(|it| namespaces.contains(&it.namespace));
        beside.filter(|it| self.protector(it).is_some()).cloned().collect()
    }

    pub fn note_mounts(&mut self, workload: &Identity, spec: &Value) {
        let beside = self.claims.iter_mut().filter(|claim| claim.identity.namespace == workload.namespace);
        for claim in beside.filter(|claim| claims::mounts(&workload.name, spec, &claim.identity.name)) {
            claim.mounted_by = Some(workload.clone());
        }
    }

    /// The size and age of the volume that is erased with this claim.
    pub fn erased_with(&self, claim: &SeenClaim) -> Option<(u64, SignedDuration)> {
        // `Delete` is the default policy.
        let assumed = claim.bound && self.unread.iter().any(|resource| Role::of(resource) == Role::Volume);
        match self.volumes.get(&claim.identity.uid) {
            Some(volume) => volume.erases.then_some((volume.bytes, volume.age)),
            None => assumed.then_some((claim.bytes, claim.age)),
        }
    }

    pub fn protects(&self, claim: &SeenClaim) -> bool {
        let volume = self.volumes.get(&claim.identity.uid);
        self.protected.contains(&claim.identity.uid) || volume.is_some_and(|it| self.protected.contains(&it.uid))
    }

    /// Without the right to list CRDs, the group's name must tell.
    pub fn is_custom(&self, resource: &GroupResource) -> bool {
        let guesses = self.unread.iter().any(|it| Role::of(it) == Role::Definition);
        self.definitions.contains_key(resource)
            || guesses && resource.group.contains('.') && !resource.group.ends_with(".k8s.io")
    }

    pub fn serves(&self, resource: &GroupResource) -> bool {
        self.catalog.get(resource).is_some()
    }
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.loss += other.loss;
        self.any_protected |= other.any_protected;
        self.safeguarded |= other.safeguarded;
    }
}

/// What was probably meant to be the label.
fn near_miss(object: &Object) -> Option<String> {
    let mistyped = object.metadata.labels.keys().find(|key| *key != LABEL && resembles_the_label(key));
    let as_label = mistyped.map(|key| format!("the label {key}, not {LABEL}"));
    let annotation = object.metadata.annotations.lookalike.as_ref();
    let annotation = annotation.filter(|key| *key != published::PROTECTION || !object.resource.escapes_admission());
    let is_ignored = object.resource.is("", "pods") && has_copied_labels(object);
    let on_pods = object.label(LABEL).filter(|value| is_ignored && *value != "false");
    as_label
        .or(annotation.map(|key| format!("{key} as an annotation, not a label")))
        .or(on_pods.map(|_| "the label only on its Pods, where it has no effect".to_owned()))
}
