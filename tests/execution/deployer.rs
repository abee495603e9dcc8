//! Stands in for a deployer. It follows the job protocol, one step at a time as a test directs.

use serde_json::{Value, json};

use super::installation::Installation;
use super::{is_terminating, merged, text};
use crate::sandbox::eventually;

pub struct Deployer<'a>(pub &'a Installation);

pub fn template_of(item: &Value) -> &str {
    text(&item["metadata"]["labels"]["execution.landscaper.gardener.cloud/name"])
}

/// A deployer works on an item while its two job IDs differ.
pub fn is_triggered(item: &Value) -> bool {
    item["status"]["jobID"] != item["status"]["jobIDFinished"]
}

impl Deployer<'_> {
    /// The only item of this template.
    #[track_caller]
    pub fn item(&self, template: &str) -> Value {
        let items: Vec<_> = self.0.items().into_iter().filter(|item| template_of(item) == template).collect();
        assert_eq!(items.len(), 1, "items of {template}");
        items[0].clone()
    }

    /// Waits until the items of these templates, as in `a b`, are triggered, and checks that no other is.
    #[track_caller]
    pub fn expect(&self, templates: &str) -> Vec<Value> {
        let wanted: Vec<_> = templates.split_whitespace().collect();
        let triggered = eventually(&format!("{templates} are triggered"), || {
            let mut items: Vec<_> = self.0.items().into_iter().filter(is_triggered).collect();
            items.sort_by_key(|item| template_of(item).to_owned());
            if items.len() >= wanted.len() { Ok(items) } else { Err(self.0.status()) }
        });
        assert_eq!(triggered.iter().map(template_of).collect::<Vec<_>>(), wanted);
        assert!(triggered.iter().all(|item| item["status"]["jobID"] == self.0.job()));
        triggered
    }

    /// Installs these waves of items, as in `a b, c`, checking that each is triggered alone.
    #[track_caller]
    pub fn install(&self, waves: &str) {
        for wave in waves.split(',') {
            self.expect(wave).iter().for_each(|item| self.finish(item, "Succeeded", json!({})));
        }
    }

    #[track_caller]
    pub fn uninstall(&self, waves: &str) {
        for wave in waves.split(',') {
            self.expect(wave).iter().for_each(|item| self.release(item));
        }
    }

    /// Ends the item's job, with `more` in its status.
    #[track_caller]
    pub fn finish(&self, item: &Value, phase: &str, more: Value) {
        assert_eq!(is_terminating(item), phase == "DeleteFailed", "{phase} does not fit {item}");
        let now = format!("{:.0}", jiff::Timestamp::now());
        let mut status = json!({
            "phase": phase,
            "jobIDFinished": item["status"]["jobID"],
            "observedGeneration": item["metadata"]["generation"],
            "transitionTimes": {"initTime": now, "finishedTime": now},
        });
        if phase != "Succeeded" {
            status["lastError"] = json!({
                "operation": "Deploy", "reason": "Broken", "message": "the chart is broken",
                "lastTransitionTime": now, "lastUpdateTime": now,
            });
        }
        self.0.api.patch_status(item, json!({"status": merged(status, more)})).ok();
    }

    /// What a deployer does after it has uninstalled.
    #[track_caller]
    pub fn release(&self, item: &Value) {
        assert!(is_terminating(item), "not deleted: {item}");
        self.0.api.patch(item, json!({"metadata": {"finalizers": null}})).ok();
    }
}
