//! `warn` mode and exemptions.

use serde_json::json;

use super::world::*;
use crate::sandbox::{Sandbox, eventually, merged};

#[test]
fn a_rule_in_warn_mode_allows_with_a_warning_an_event_and_a_count() {
    let sandbox = cluster();
    let map = config_map(&sandbox.namespace("trial"), "data").labelled("rule", "trial").create(&sandbox);
    let reply = sandbox.alice().delete(&map);
    mentions(&reply.warnings.join("\n"), &["Holdfast would refuse this", "rule trial", "kubectl annotate"]);
    reply.ok();
    eventually("there is an Event", || {
        sandbox.events(&map).iter().any(|event| event["reason"] == "DeletionWouldBeDenied")
    });
    assert_eq!(sandbox.replica().metric("holdfast_reviews_total", &[("rule", "trial"), ("verdict", "warned")]), 1.0);
}

#[test]
fn warn_mode_refuses_nothing_even_with_holdfast_down() {
    let sandbox =
        Sandbox::start(json!({"protection": {"mode": "warn", "rules": [{"name": "all", "resources": ["secrets"]}]}}));
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("warn"));
    let objects =
        alice.create_all(&[config_map(&ns, "a").protected(), config_map(&ns, "b").protected(), secret(&ns, "c")]);
    // A call that fails is ignored here, so the sandbox could not tell whether the API server has the caBundle yet.
    eventually("the API server reaches the webhook", || !alice.dry_run(&objects[1]).warnings.is_empty());
    for reply in
        [alice.dry_run(&namespace(&ns)), alice.patch(&objects[0], label(LABEL, None)), alice.dry_run(&objects[2])]
    {
        mentions(&reply.warnings.concat(), &["Holdfast would refuse this"]);
        reply.ok();
    }
    sandbox.kill_replicas();
    objects.iter().chain([&namespace(&ns)]).for_each(|object| drop(alice.delete(object).ok()));
}

#[test]
fn exempt_users_and_groups_need_no_confirmation() {
    let sandbox = cluster();
    let ns = sandbox.namespace("exempt");
    for (user, groups) in [("break-glass", &["developers"][..]), ("carol", &["developers", "firefighters"])] {
        let map = config_map(&ns, user).labelled(LABEL, "dual").create(&sandbox);
        refused(sandbox.admin().delete(&map), &[]);
        // The API server keeps an exempt user's requests from Holdfast, so only a direct review shows its own answer.
        let allows = |user: &str, groups: &[&str]| {
            let recorded = serde_json::from_str(include_str!("../fixtures/reviews/delete-configmap.json")).unwrap();
            let asker = json!({"username": user, "groups": groups});
            let request = json!({"namespace": ns, "name": name(&map), "userInfo": asker, "oldObject": map});
            let review = merged(recorded, json!({"request": request}));
            sandbox.review("/webhooks/validate", review.to_string()).ok()["response"]["allowed"] == true
        };
        assert!(allows(user, groups) && !allows("dave", &["developers"]));
        sandbox.admin().impersonate(user, groups).delete(&map).ok();
    }
}
