//! Every link within the manual leads to a file, and to a heading in it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::sandbox::repository;

#[test]
fn links_and_anchors_resolve() {
    let pages = ["README.md", "certs", "docs"].into_iter().flat_map(|it| pages(&repository(it)));
    let links: Vec<_> = pages.flat_map(|page| links(&page).into_iter().map(move |it| (page.clone(), it))).collect();
    assert!(!links.is_empty());
    let broken: Vec<_> = links.iter().filter(|(page, link)| !resolves(page, link)).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

fn pages(path: &Path) -> Vec<PathBuf> {
    match path.is_dir() {
        true => fs::read_dir(path).unwrap().flat_map(|entry| pages(&entry.unwrap().path())).collect(),
        false => Vec::from_iter(path.extension().filter(|it| *it == "md").map(|_| path.to_owned())),
    }
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn links(page: &Path) -> Vec<String> {
    let text = prose(page);
    let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(str::to_owned).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let has_anchor = || prose(&target).lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor);
    target.exists() && (anchor.is_empty() || has_anchor())
}

/// As GitHub makes it.
fn anchor_of(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    title.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
}
