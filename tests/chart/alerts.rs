//! The chart's alerts, evaluated by a real Prometheus that scrapes the real server.

use std::collections::BTreeSet;

use serde_json::json;

use super::{items, only};
use crate::sandbox::process::tool;
use crate::sandbox::{Crd, Helm, Http, Launch, NAME, NAMESPACE, Process, Run, Sandbox, eventually, object, protected};

struct Prometheus {
    api: Http,
    _process: Process,
}

impl Prometheus {
    /// Stands in for the Operator: loads the release's rules, less their waiting times, and labels the target.
    fn start(sandbox: &Sandbox) -> Self {
        let mut rules = only(&sandbox.release(Helm::V4).manifest(), "PrometheusRule")["spec"].clone();
        for rule in rules["groups"][0]["rules"].as_array_mut().unwrap() {
            rule.as_object_mut().unwrap().remove("for");
        }
        let target = sandbox.replica().admin_address();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{
                "job_name": NAME,
                "static_configs": [{"targets": [target], "labels": {"namespace": NAMESPACE}}],
            }],
        });
        for (name, content) in [("rules.yaml", rules), ("prometheus.yml", config)] {
            std::fs::write(sandbox.dir().join(name), content.to_string()).unwrap();
        }
        let address = (target.ip(), 19090).into();
        let run = Run::new(tool("prometheus"), &[&format!("--web.listen-address={address}")]).dir(sandbox.dir());
        let (process, api) = (run.spawn(&sandbox.dir().join("prometheus.log")), Http::plain(address));
        process.wait_until("Prometheus is ready", || api.get("/-/ready").is_ok());
        Self { api, _process: process }
    }

    /// Waits until every rule evaluates, and these alerts fire and no others.
    #[track_caller]
    fn fires(&self, expected: &[&str]) {
        eventually(&format!("exactly {expected:?} fire"), || {
            let reply = self.api.get("/api/v1/rules").ok();
            let rules = || items(&reply["data"]["groups"][0]["rules"]);
            let firing = rules().filter(|rule| rule["state"] == "firing").filter_map(|rule| rule["name"].as_str());
            let firing: BTreeSet<_> = firing.collect();
            match rules().find(|rule| rule["health"] != "ok") {
                Some(rule) => Err(rule.to_string()),
                None if rules().count() > 0 && firing == expected.iter().copied().collect() => Ok(()),
                None => Err(format!("{firing:?}")),
            }
        });
    }
}

#[test]
fn each_fault_fires_its_alert_and_a_healthy_server_none() {
    let sandbox = Sandbox::bare();
    let widgets = Crd::new("example.com/v1", "Widget", "widgets").build();
    let alerts = Crd::new("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules").build();
    sandbox.install_crds(&[widgets.clone(), alerts]);
    let rules = json!([{"name": "widgets", "resources": ["widgets.example.com"]}]);
    let values = json!({"prometheusRule": {"enabled": true}, "protection": {"rules": rules}});
    sandbox.release(Helm::V4).install(&values).ok();
    sandbox.start_replicas(&Launch::default());
    let (admin, prometheus) = (sandbox.admin(), Prometheus::start(&sandbox));
    prometheus.fires(&[]);

    admin.delete(&widgets).ok();
    prometheus.fires(&["HoldfastRuleNamesUnknownResource"]);
    sandbox.install_crds(&[widgets]);
    prometheus.fires(&[]);

    // The series of a refused update begins at 1, and here it never increases.
    let map = admin.create(&protected(object("v1", "ConfigMap", &sandbox.namespace("alerts"), "prices"))).ok();
    assert_eq!(admin.patch(&map, json!({"metadata": {"labels": null}})).code, 403);
    prometheus.fires(&["HoldfastDenied"]);

    let rights = object("rbac.authorization.k8s.io/v1", "RoleBinding", NAMESPACE, "holdfast-certificates");
    admin.delete(&rights).ok();
    eventually("Holdfast cannot replace its Secret", || {
        admin.delete(&object("v1", "Secret", NAMESPACE, "holdfast-tls"));
        sandbox.replica().metric("holdfast_certificate_errors_total", &[]) > 0.0
    });
    prometheus.fires(&["HoldfastDenied", "HoldfastCertificateFailing"]);

    // A denial outlives the replica that counted it.
    sandbox.kill_replicas();
    prometheus.fires(&["HoldfastDown", "HoldfastDenied", "HoldfastCertificateFailing"]);
}
