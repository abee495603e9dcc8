//! Reads the files and directories of `-f`, as kubectl does.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytes;

use super::output;
use crate::model::Manifest;
use crate::report::prose::abridged;

const LARGEST: u64 = 64 << 20;
const STDIN: &str = "-";

/// What a directory holds.
#[derive(Default)]
struct Directory {
    manifests: Vec<PathBuf>,
    unentered: Vec<PathBuf>,
    kustomizations: Vec<PathBuf>,
    other_files: Vec<PathBuf>,
}

pub fn read(paths: &[PathBuf], recursive: bool) -> anyhow::Result<Vec<Manifest>> {
    let (mut manifests, mut empty) = (Vec::new(), Vec::new());
    for path in paths {
        let found = read_path(path, recursive)?;
        empty.extend(found.is_empty().then_some(path));
        manifests.extend(found);
    }
    for path in empty {
        let message = format!("{}: it names no objects", name(path));
        let is_pipe = path == Path::new(STDIN) || !path.is_file() && !path.is_dir();
        // An empty pipe most likely means that the command before it failed.
        ensure!(!manifests.is_empty() && !is_pipe, message);
        output::warning(message);
    }
    Ok(manifests)
}

/// Of a directory, as in kubectl: its YAML and JSON files, and those of its subdirectories only if `recursive`.
fn read_path(path: &Path, recursive: bool) -> anyhow::Result<Vec<Manifest>> {
    let mut directory = Directory::default();
    if path.is_dir() {
        directory.enter(path, recursive)?;
        directory.mention_skipped();
    } else {
        directory.manifests.push(path.to_owned());
    }
    let mut manifests = Vec::new();
    for file in directory.manifests {
        manifests.extend(read_file(&file).with_context(|| name(&file))?);
    }
    Ok(manifests)
}

fn name(path: &Path) -> String {
    let name = if path == STDIN { "standard input".into() } else { path.to_string_lossy() };
    name.replace(char::is_control, "\u{fffd}")
}

impl Directory {
    /// Like kubectl, it follows a link to a file but not one to a directory.
    fn enter(&mut self, path: &Path, recursive: bool) -> anyhow::Result<()> {
        let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> = entries.with_context(|| name(path))?;
        entries.sort();
        for entry in entries {
            let is_manifest = entry.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json");
            match entry.is_dir() {
                true if entry.is_symlink() => self.other_files.push(entry),
                true if recursive => self.enter(&entry, recursive)?,
                true => self.unentered.push(entry),
                false if is_manifest && is_for_kustomize(&entry) => self.kustomizations.push(entry),
                false if is_manifest => self.manifests.push(entry),
                false => self.other_files.push(entry),
            }
        }
        Ok(())
    }

    fn mention_skipped(&self) {
        let reasons = [
            (&self.unentered, "skipped subdirectories, which -R would read"),
            (&self.kustomizations, "skipped what may rename objects (pipe kubectl kustomize into -f - instead)"),
            (&self.other_files, "skipped what is not a .yaml, .yml or .json file"),
        ];
        for (paths, reason) in reasons.into_iter().filter(|(paths, _)| !paths.is_empty()) {
            output::warning(format_args!("{reason}: {}", abridged(paths.iter().map(|it| name(it)), 5, ", ")));
        }
    }
}

/// Flux's Kustomization, which is an object, is often saved under the same name.
fn is_for_kustomize(path: &Path) -> bool {
    let is_object = |manifest: &Manifest| manifest.group != "kustomize.config.k8s.io";
    path.file_stem().is_some_and(|stem| stem == "kustomization")
        && !read_file(path).is_ok_and(|manifests| manifests.iter().any(is_object))
}

fn read_file(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let source: Box<dyn Read> = if path == STDIN { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    parse(&decode(source)?)
}

/// As in kubectl: UTF-16 by its byte order mark, and a stray byte in a comment does no harm.
fn decode(source: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    DecodeReaderBytes::new(source).take(LARGEST + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST, "it is larger than {} MiB", LARGEST >> 20);
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn parse(text: &str) -> anyhow::Result<Vec<Manifest>> {
    let mut manifests = Manifest::parse(text)?;
    // kubectl deletes whatever the annotation says, so it counts only in what Helm printed.
    let from_helm = text.lines().any(|line| line.starts_with("# Source: "));
    manifests.iter_mut().for_each(|manifest| manifest.kept_by_helm &= from_helm);
    Ok(manifests)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "\
apiVersion: v1
kind: Secret
metadata: {name: db, namespace: shop, labels: {a: b, a: c}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  annotations:
";

    fn names(text: &str) -> Vec<String> {
        let name = |it: Manifest| format!("{}.{} {}/{}", it.kind, it.group, it.namespace.unwrap_or_default(), it.name);
        parse(text).unwrap().into_iter().map(name).collect()
    }

    #[test]
    fn every_way_to_save_a_manifest_names_the_same_objects() {
        let list = r#"{"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db", "namespace": "shop"}},
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}]}"#;
        let stream = r#"{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db", "namespace": "shop"}}
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}"#;
        let spaced = format!("---\n# Source: empty.yaml\n---\n{TWO}---\n");
        for text in [TWO, &TWO.replace('\n', "\r\n"), &format!("\u{feff}{TWO}"), &spaced, list, stream] {
            assert_eq!(names(text), ["Secret. shop/db", "Deployment.apps /web"], "{text:?}");
        }
    }

    #[test]
    fn a_file_is_decoded_as_kubectl_decodes_it() {
        let marked = format!("\u{feff}{TWO}");
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for bytes in [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), [b"# caf\xe9\n", TWO.as_bytes()].concat()] {
            assert_eq!(names(&decode(&bytes[..]).unwrap()), names(TWO));
        }
    }

    #[test]
    fn the_items_of_a_typed_list_have_its_type() {
        let list = |kind: &str, rest: &str| format!("{{apiVersion: apps/v1, kind: {kind}, {rest}}}");
        let typed = list("DeploymentList", "items: [{metadata: {name: web}}]");
        assert_eq!(names(&typed), ["Deployment.apps /web"]);
        assert_eq!(names(&list("List", &format!("metadata: {{name: all}}, items: [{typed}]"))), names(&typed));
        assert_eq!(names(&list("DeploymentList", "items: null")), [""; 0]);
        assert_eq!(names(&list("AllowList", "metadata: {name: office}")), ["AllowList.apps /office"]);
        let untyped = parse(&typed.replace("DeploymentList", "List")).unwrap_err();
        assert_eq!(format!("{untyped:#}"), "document 1: item 1: it has no apiVersion");
    }

    #[test]
    fn only_in_helms_own_output_is_an_object_kept() {
        let kept = format!("{TWO}    helm.sh/resource-policy: keep\n");
        assert!(!parse(&kept).unwrap()[1].kept_by_helm);
        assert!(parse(&format!("---\n# Source: shop/templates/all.yaml\n{kept}")).unwrap()[1].kept_by_helm);
    }

    #[test]
    fn nothing_that_kubectl_takes_in_an_objects_body_stops_the_reading() {
        let bodies = [
            format!("spec:\n{}  replicas: 1\n", "  # old: true\n".repeat(100)),
            (0..70).map(|depth| format!("{}properties:\n", " ".repeat(depth))).collect(),
            format!("shared: &env {{a: b}}\nuses:\n{}", "- *env\n".repeat(500)),
            "data: {key: !!binary /w==}\n".to_owned(),
        ];
        for body in bodies {
            assert_eq!(names(&format!("{TWO}{body}")), names(TWO), "{body:.40}");
        }
    }

    #[test]
    fn a_long_manifest_is_read_whole() {
        assert_eq!(names(&format!("{TWO}---\n").repeat(600)).len(), 1200);
    }

    #[test]
    fn an_unusable_manifest_says_why() {
        let error = |text: &str| format!("{:#}", parse(text).unwrap_err());
        assert_eq!(error(&TWO.replace("  name: web\n", "")), "document 2: it has no metadata.name");
        assert!(error("kind: [\n").contains("line 1"));
    }
}
