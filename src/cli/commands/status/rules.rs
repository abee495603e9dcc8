//! Whether the rules protect anything.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::finding::{Finding, State};
use crate::cli::session::{CONCURRENT_CALLS, Session};
use crate::cluster::discovery::{Catalog, Resource};
use crate::config::{Config, Rule};
use crate::model::{GroupResource, Object, Role};
use crate::report::prose::abridged;

const CHECK: &str = "rules";

pub async fn check(session: &Session, config: &Config) -> Vec<Finding> {
    let (rules, catalog) = (&config.protection.rules, &session.catalog);
    let named = rules.iter().flat_map(|rule| rule.resources.iter().map(move |resource| (rule, resource)));
    let mut findings: Vec<_> = named.filter_map(|(rule, resource)| unserved(catalog, rule, resource)).collect();

    let served = rules.iter().filter(|rule| rule.resources.iter().any(|it| catalog.get(it).is_some()));
    let looks = stream::iter(served).map(async |rule| Ok((!matches_any(session, rule).await?).then_some(&rule.name)));
    let idle: kube::Result<Vec<_>> = looks.buffered(CONCURRENT_CALLS).try_collect().await;
    match idle.map(|idle| Vec::from_iter(idle.into_iter().flatten())) {
        Err(error) => findings.push(Finding::unknown(CHECK, &error)),
        Ok(idle) if !idle.is_empty() => {
            let message = format!("these rules match no object at present: {}", abridged(idle, 10, ", "));
            findings.push(Finding::new(CHECK, State::Note, message));
        }
        Ok(_) if !findings.is_empty() => {}
        Ok(_) if rules.is_empty() => {
            findings.push(Finding::new(CHECK, State::Ok, "there are none; the label protects"))
        }
        Ok(_) => findings.push(Finding::new(CHECK, State::Ok, format!("{}, and each matches an object", rules.len()))),
    }
    findings
}

fn unserved(catalog: &Catalog, rule: &Rule, resource: &GroupResource) -> Option<Finding> {
    if catalog.get(resource).is_some() {
        return None;
    }
    let names = format!("the rule {} names {resource}", rule.name);
    if catalog.unavailable.iter().any(|api| GroupResource::group_of(api) == resource.group) {
        return Some(Finding::new(CHECK, State::Unknown, format!("{names}, whose API does not answer")));
    }
    // A singular or a short name in that group, or else the same name in another.
    let meant = catalog.resolve(&resource.to_string()).or_else(|| catalog.resolve(&resource.plural));
    Some(Finding::new(CHECK, State::Fault, format!("{names}, which the cluster does not serve")).cure(match meant {
        Some(meant) => format!("if you meant {}, write that in protection.rules", meant.name),
        None => "install its CRD, or correct protection.rules with a name from `kubectl api-resources -o name`".into(),
    }))
}

/// Stops at the first page that has a match.
async fn matches_any(session: &Session, rule: &Rule) -> kube::Result<bool> {
    let mut namespaces = None;
    if !rule.namespace_selector.selects_all() {
        let selected =
            session.reader(&Resource::namespaces()).list(None, Some(&rule.namespace_selector.to_string())).await?;
        namespaces = Some(selected.iter().map(|it| it.name().to_owned()).collect::<HashSet<_>>());
    }
    let is_covered = |object: &Object| {
        let around = if object.role() == Role::Namespace { Some(object.name()) } else { object.namespace() };
        around.zip(namespaces.as_ref()).is_none_or(|(name, selected)| selected.contains(name))
    };
    for resource in rule.resources.iter().filter_map(|it| session.catalog.get(it)) {
        let mut pages = session.reader(resource).pages(None, Some(&rule.object_selector.to_string()));
        while let Some(page) = pages.try_next().await? {
            if page.objects.iter().any(is_covered) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
