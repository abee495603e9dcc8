//! Which objects a manifest names. Everything else in it is skipped.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_saphyr::DuplicateKeyPolicy;

use crate::model::or_default;

const LARGEST: u64 = 64 << 20;
const STDIN: &str = "-";

#[derive(Debug, PartialEq)]
pub struct Manifest {
    pub group: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// `helm uninstall` does not delete it.
    pub kept_by_helm: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    api_version: Option<String>,
    kind: Option<String>,
    #[serde(deserialize_with = "or_default")]
    metadata: Metadata,
    items: Option<Vec<Document>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    #[serde(deserialize_with = "or_default")]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "helm.sh/resource-policy")]
    resource_policy: Option<String>,
}

/// Of a directory, as in kubectl: the YAML and JSON files directly inside it.
pub fn read(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    let files = if path.is_dir() { files_in(path).with_context(|| name(path))? } else { vec![path.to_owned()] };
    for file in files {
        manifests.extend(read_file(&file).with_context(|| name(&file))?);
    }
    // An empty pipe most likely means that the command before it failed.
    ensure!(!manifests.is_empty(), "{}: it names no objects", name(path));
    Ok(manifests)
}

fn name(path: &Path) -> String {
    if path == STDIN { "standard input".to_owned() } else { path.display().to_string() }
}

fn files_in(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json"));
    files.sort();
    Ok(files)
}

fn read_file(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let source: Box<dyn Read> = if path == STDIN { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let text = std::io::read_to_string(source.take(LARGEST + 1))?;
    ensure!(text.len() as u64 <= LARGEST, "it is larger than {} MiB", LARGEST >> 20);
    parse(&text)
}

fn parse(text: &str) -> anyhow::Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for (index, document) in documents(text)?.into_iter().enumerate() {
        document.collect(&mut manifests).with_context(|| format!("document {}", index + 1))?;
    }
    // kubectl deletes whatever the annotation says, so it counts only in what Helm printed.
    let from_helm = text.lines().any(|line| line.starts_with("# Source: "));
    manifests.iter_mut().for_each(|manifest| manifest.kept_by_helm &= from_helm);
    Ok(manifests)
}

fn documents(text: &str) -> anyhow::Result<Vec<Document>> {
    // jq prints one object after another, which is not YAML.
    if let Ok(documents) = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter().collect()
    {
        return Ok(documents);
    }
    // The size limit bounds the work; the default budget is too small for a chart with large CRDs.
    let budget = serde_saphyr::budget! { max_documents: usize::MAX, max_events: usize::MAX, max_nodes: usize::MAX };
    // kubectl and Helm take the last of two equal keys, and charts do repeat labels.
    let options =
        serde_saphyr::options! { with_snippet: false, budget: budget, duplicate_keys: DuplicateKeyPolicy::LastWins };
    Ok(serde_saphyr::from_str_multiple_with_options(text, options)?)
}

impl Document {
    fn collect(self, manifests: &mut Vec<Manifest>) -> anyhow::Result<()> {
        let Metadata { name, namespace, annotations } = self.metadata;
        let (api_version, kind, name) = match (self.api_version, self.kind, name) {
            (_, Some(kind), None) if kind.ends_with("List") => {
                return self.items.into_iter().flatten().try_for_each(|item| item.collect(manifests));
            }
            (Some(api_version), Some(kind), Some(name)) => (api_version, kind, name),
            (None, ..) => bail!("it has no apiVersion"),
            (_, None, _) => bail!("it has no kind"),
            (.., None) => bail!("it has no metadata.name"),
        };
        manifests.push(Manifest {
            group: crate::model::GroupResource::group_of(&api_version).to_owned(),
            kind,
            namespace: namespace.filter(|namespace| !namespace.is_empty()),
            name,
            kept_by_helm: annotations.resource_policy.is_some_and(|policy| policy.trim().eq_ignore_ascii_case("keep")),
        });
        Ok(())
    }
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
    fn only_in_helms_own_output_is_an_object_kept() {
        let kept = format!("{TWO}    helm.sh/resource-policy: keep\n");
        assert!(!parse(&kept).unwrap()[1].kept_by_helm);
        assert!(parse(&format!("---\n# Source: shop/templates/all.yaml\n{kept}")).unwrap()[1].kept_by_helm);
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
