//! The ways to say which objects a command is about.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{fails_in_one_line, items};
use crate::admission::world::*;
use crate::sandbox::{Output, Sandbox, object};

fn directory(sandbox: &Sandbox, name: &str, files: &[(&str, Vec<u8>)]) -> PathBuf {
    let root = sandbox.dir().join(name);
    for (path, content) in files {
        let path = root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    root
}

fn column(output: &Output, field: &str) -> Vec<Value> {
    items(output).iter().map(|item| item[field].clone()).collect()
}

#[test]
fn subdirectories_are_read_with_r_and_whatever_is_skipped_is_named() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("recursive"));
    let maps = alice.create_all(&[config_map(&ns, "top"), config_map(&ns, "deep").protected()]);
    let [top, deep] = [0, 1].map(|index| maps[index].to_string().into_bytes());
    let root =
        directory(&sandbox, &ns, &[("top.json", top), ("db/prod.yaml/deep.yml", deep), ("old.yaml.bak", vec![])]);
    std::os::unix::fs::symlink(&root, root.join("loop")).unwrap();
    let run = |words: &[&str]| alice.holdfast(&[words, &["-f", root.to_str().unwrap(), "-o", "json"]].concat());

    let shallow = run(&["check"]);
    assert_eq!((shallow.code, column(&shallow, "name")), (0, vec![json!("top")]));
    mentions(&shallow.stderr, &["-R would read", "/db", "old.yaml.bak", "/loop"]);
    let whole = run(&["check", "-R"]);
    assert_eq!((whole.code, column(&whole, "verdict")), (1, vec![json!("refused"), json!("passes")]));
    assert!(!whole.stderr.contains("/db"), "{whole}");

    mentions(&run(&["confirm", "--cascade", "--yes"]).stderr, &["-R would read"]);
    assert_eq!(column(&run(&["confirm", "--cascade", "--yes", "-R"]), "name"), ["deep"]);
}

#[test]
fn the_api_servers_own_list_is_read_even_as_powershell_saves_it() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("typed"));
    config_map(&ns, "data").protected().create(&sandbox);
    let list = alice.kubectl(&["get", "--raw", &alice.collection_path("v1", "ConfigMap", &ns)]).ok();
    let saved: Vec<_> = format!("\u{feff}{list}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let run = |words: &[&str]| alice.command("holdfast", &[words, &["-f", "-"]].concat()).stdin(saved.clone()).run();

    mentions(&run(&["check"]).stdout, &[&format!("ConfigMap {ns}/data: refused")]);
    assert_eq!(run(&["confirm", "--yes"]).ok(), "Confirmed 1 object.\n");
}

#[test]
fn what_is_not_installed_or_not_there_does_not_stop_the_rest() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("uninstalled"));
    let map = config_map(&ns, "data").protected().create(&sandbox);
    let monitor = object("monitoring.example.com/v1", "Monitor", &ns, "web");
    let manifest = format!("{monitor}\n{}\n{map}", config_map(&ns, "absent"));
    let run = |words: &[&str]| {
        alice.command("holdfast", &[words, &["-f", "-", "-o", "json"]].concat()).stdin(manifest.clone()).run()
    };

    let checked = run(&["check"]);
    assert_eq!(checked.code, 2);
    assert_eq!(column(&checked, "verdict"), ["not-found", "not-found", "refused"]);
    assert_eq!(run(&["check", "--ignore-not-found"]).code, 1);

    let confirmed = run(&["confirm", "--yes"]);
    assert_eq!((confirmed.code, column(&confirmed, "name")), (2, vec![json!("data")]));
    mentions(&confirmed.stderr, &["no kind \"Monitor\"", "absent: not found"]);
    run(&["check", "--ignore-not-found"]).ok();
}

#[test]
fn a_selector_picks_objects_of_several_types() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("selector"));
    let objects = [config_map(&ns, "a"), secret(&ns, "b")].map(|it| it.labelled("app", "shop").protected());
    alice.create_all(&objects);
    config_map(&ns, "other").protected().create(&sandbox);
    let run = |words: &[&str]| alice.holdfast(&[words, &["-n", &ns, "-o", "json"]].concat());

    assert_eq!(column(&run(&["check", "cm,secret", "-l", "app=shop"]), "verdict"), ["refused"; 2]);
    assert_eq!(column(&run(&["confirm", "cm,secret", "-l", "app in (shop)", "--yes"]), "name"), ["a", "b"]);
    run(&["check", "cm,secret", "-l", "app=shop"]).ok();
    object("v1", "Pod", &ns, "a").labelled("app", "shop").with(json!({"spec": pod_spec()})).create(&sandbox);
    assert_eq!(column(&run(&["check", "all,cm", "-l", "app=shop"]), "kind"), ["Pod", "ConfigMap"]);
    assert_eq!(column(&run(&["check", "pod,cm", "a"]), "kind"), ["Pod", "ConfigMap"]);
    run(&["check", "cm", "-l", "app=shpo", "--ignore-not-found"]).ok();
    for command in ["check", "confirm"] {
        fails_in_one_line(run(&[command, "cm", "-l", "app=shpo"]), "match \"app=shpo\"");
        fails_in_one_line(run(&[command, "cm", "-l", ""]), "is empty");
        fails_in_one_line(run(&[command, "cm", "-l", "app in"]), "cannot list configmaps");
        fails_in_one_line(run(&[command, "cm/a", "-l", "app=shop"]), "no names");
    }
}

#[test]
fn a_namespace_that_does_not_exist_is_not_called_empty() {
    fails_in_one_line(cluster().alice().holdfast(&["list", "-n", "shpo"]), "namespace \"shpo\" not found");
}

#[test]
fn a_kustomization_or_an_empty_file_does_not_stop_the_rest() {
    let sandbox = cluster();
    let (alice, ns) = (sandbox.alice(), sandbox.namespace("gitops"));
    let map = config_map(&ns, "data").create(&sandbox).to_string().into_bytes();
    let files = [
        ("base/kustomization.yaml", b"resources: [map.yaml]".to_vec()),
        ("base/map.yaml", map),
        ("empty.yaml", b"# nothing yet".to_vec()),
        ("flux/kustomization.yaml", config_map(&ns, "an-object").create(&sandbox).to_string().into_bytes()),
    ];
    let root = directory(&sandbox, &ns, &files);
    let [root, empty] = [root.clone(), root.join("empty.yaml")].map(|path| path.to_str().unwrap().to_owned());

    let checked = alice.holdfast(&["check", "-R", "-f", &root, "-f", &empty, "-o", "json"]);
    assert_eq!((checked.code, column(&checked, "name")), (0, vec![json!("data"), json!("an-object")]));
    mentions(&checked.stderr, &["kubectl kustomize", "base/kustomization.yaml", "empty.yaml: it names no objects"]);
    fails_in_one_line(alice.holdfast(&["check", "-f", &empty]), "names no objects");
    let piped = alice.command("holdfast", &["check", "-f", &format!("{root}/flux"), "-f", "-"]).stdin(Vec::new()).run();
    fails_in_one_line(piped, "standard input: it names no objects");
}
