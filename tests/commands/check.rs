use serde_json::json;

use super::{fails_in_one_line, items};
use crate::admission::world::*;
use crate::sandbox::{holdfast_binary, object, repository};

#[test]
fn a_deletable_object_passes_and_stays_in_place() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("check"));
    let objects = alice.create_all(&[config_map(&ns, "plain"), config_map(&ns, "confirmed").protected()]);
    alice.confirm(&objects[1]);

    let expected = format!("ConfigMap {ns}/plain: passes\nConfigMap {ns}/confirmed: passes\n");
    for words in [["cm", "plain", "confirmed"].as_slice(), &["ConfigMap/plain", "configmaps/confirmed"]] {
        assert_eq!(alice.holdfast(&[&["check", "-n", &ns], words].concat()).ok(), expected);
    }
    alice.holdfast(&["check", "ns", &ns, "--cascade=foreground"]).ok();
    objects.iter().chain([&namespace(&ns)]).for_each(|object| assert_untouched(&sandbox, object));
}

#[test]
fn blockers_are_drawn_as_a_tree_or_given_as_json() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("tree"));
    let top = config_map(&ns, "top").create(&sandbox);
    let middle = config_map(&ns, "middle").owned_by(&[&top]).create(&sandbox);
    secret(&ns, "near").labelled("tier", "critical").owned_by(&[&top]).create(&sandbox);
    secret(&ns, "far").protected().owned_by(&[&middle]).create(&sandbox);
    let check = |more: &[&str]| alice.holdfast(&[&["check", "cm/top", "-n", &ns], more].concat());
    crate::sandbox::eventually("both blockers are known", || {
        items(&check(&["-o", "json"]))[0]["blockers"][1].is_object()
    });

    let output = check(&[]);
    let expected = format!(
        "\
ConfigMap {ns}/top: refused
├─ ConfigMap {ns}/middle
│  └─ Secret {ns}/far
│       protected by label holdfast.dev/protected=true, and it has no confirmation
└─ Secret {ns}/near
     protected by rule critical, and it has no confirmation
"
    );
    assert_eq!((output.code, output.stdout), (1, expected));
    assert_eq!(items(&check(&["-o", "json"]))[0]["verdict"], "refused");
    check(&["--cascade=orphan"]).ok();
}

#[test]
fn a_helm_manifest_tells_whether_an_uninstall_would_be_refused() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("release"));
    alice.helm(&["install", "shop", repository("tests/fixtures/shop").to_str().unwrap(), "-n", &ns]).ok();
    let piped = |command: &str| alice.sh(&format!("helm get manifest shop -n {ns} | holdfast {command} -n {ns} -f -"));

    let output = piped("check");
    assert_eq!(output.code, 1);
    mentions(&output.stdout, &["settings: passes", "orders: refused"]);
    mentions(&output.stderr, &["archive is left out"]);
    piped("confirm --cascade --yes").ok();
    piped("check").ok();
    alice.helm(&["uninstall", "shop", "-n", &ns]).ok();
}

#[test]
fn what_holdfast_did_not_review_does_not_pass() {
    let sandbox = cluster();
    let ns = sandbox.namespace("unreviewed");
    object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "", &ns).create(&sandbox);
    let never_sent = format!("mutatingwebhookconfiguration/{ns}");
    config_map(&ns, "data").protected().create(&sandbox);
    for words in [[never_sent.as_str()].as_slice(), &["cm/data", "--as", "break-glass", "--as-group", "developers"]] {
        let output = sandbox.alice().holdfast(&[&["check", "-n", &ns], words].concat());
        assert_eq!(output.code, 2);
        mentions(&output.stdout, &["Holdfast did not review"]);
    }
}

#[test]
fn each_mistake_gets_one_clear_line() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("mistakes"));
    config_map(&ns, "data").create(&sandbox);
    let broken = sandbox.dir().join("broken.kubeconfig");
    std::fs::write(&broken, "clusters: 7\nusers: [{name: a, user: {token: hunter2}}]\n").unwrap();
    for command in ["check", "confirm"] {
        let run = |words: &[&str]| alice.holdfast(&[&[command, "-n", &ns], words].concat());
        fails_in_one_line(run(&["confgmap/data"]), "no resource type \"confgmap\"");
        fails_in_one_line(run(&["cm/absent"]), "\"absent\" not found");
        fails_in_one_line(run(&["cm/"]), "not an object's name");
        fails_in_one_line(run(&["cm"]), "TYPE/NAME");
        fails_in_one_line(run(&["cm/data", "--context", "guest"]), "User \"guest\" cannot");
        fails_in_one_line(run(&["cm/data", "--context", "absent"]), "absent");
        fails_in_one_line(run(&["cm/data", "--kubeconfig", "absent.yaml"]), "absent.yaml");
        fails_in_one_line(run(&["cm/data", "--kubeconfig", broken.to_str().unwrap()]), "line 1");
        fails_in_one_line(run(&["-f", "absent.yaml"]), "absent.yaml: No such file");
        fails_in_one_line(run(&["-f", "-"]), "names no objects");
    }
    let output = alice.holdfast(&["check", "cm/absent", "-n", &ns, "--ignore-not-found", "-o", "json"]);
    assert_eq!((output.code, &items(&output)[0]["verdict"]), (0, &json!("passes")));
}

#[test]
fn it_takes_flags_before_the_command_a_directory_and_a_kubeconfig_list_with_a_gap() {
    let sandbox = cluster();
    let ns = sandbox.namespace("habits");
    let manifests = sandbox.dir().join(&ns);
    std::fs::create_dir(&manifests).unwrap();
    let map = config_map(&ns, "data").create(&sandbox);
    for (name, content) in
        [("map.json", config_map("", name(&map)).to_string()), ("off.yaml", "# none".into()), ("notes.txt", "[".into())]
    {
        std::fs::write(manifests.join(name), content).unwrap();
    }
    let line = format!("KUBECONFIG=absent:$KUBECONFIG holdfast -n {ns} check -f {}", manifests.display());
    assert_eq!(sandbox.alice().sh(&line).ok(), format!("ConfigMap {ns}/data: passes\n"));
    fails_in_one_line(sandbox.alice().holdfast(&["-n", &ns, "completion", "bash"]), "does not take");
}

#[test]
fn it_works_as_a_kubectl_plugin_and_completes_in_shells() {
    let sandbox = cluster();
    let ns = sandbox.namespace("plugin");
    let plugins = sandbox.dir().join(&ns);
    std::fs::create_dir(&plugins).unwrap();
    std::os::unix::fs::symlink(holdfast_binary(), plugins.join("kubectl-holdfast")).unwrap();
    let script = format!("PATH=\"$1:$PATH\" kubectl holdfast check ns/{ns}");
    mentions(&sandbox.alice().command("sh", &["-c", &script, "sh", plugins.to_str().unwrap()]).run().ok(), &["passes"]);
    mentions(&sandbox.alice().holdfast(&["completion", "bash"]).ok(), &["--cascade"]);
}

#[test]
fn every_command_reads_an_object_whose_name_a_url_would_mangle() {
    let sandbox = cluster();
    for name in ["team:a b?#", "CN=shop,O=eu"] {
        object("rbac.authorization.k8s.io/v1", "ClusterRole", "", name).create(&sandbox);
        let target = format!("clusterrole/{name}");
        for words in [["protect", &target, "--reason", "on call"].as_slice(), &["confirm", &target, "--yes"]] {
            sandbox.alice().holdfast(words).ok();
        }
        let checked = sandbox.alice().holdfast(&["check", &target]);
        assert!(!checked.stderr.contains("warning"), "{checked}");
        mentions(&checked.ok(), &["passes", "on call"]);
    }
}
