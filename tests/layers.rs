//! Imports in `src/` point down a list of layers, and the files of a folder form no cycle.
//!
//! A folder's `mod.rs` counts as importing every file that it declares. So a file takes what it needs from its
//! sibling, and not from a re-export in `mod.rs`. Code that is compiled only for tests is left out.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree};

use crate::sandbox::repository;

const LAYERS: [&str; 16] = [
    "main",
    "cli",
    "app",
    "webhook",
    "reconcile",
    "registration",
    "review",
    "undo",
    "inventory",
    "controller",
    "server",
    "cluster",
    "report",
    "guard",
    "config",
    "model",
];

/// Names joined by `::`. A module's is counted from the crate's root.
type Path = Vec<String>;
/// The text of a file in `src/`, if there is one.
type Source<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
struct Module {
    /// Unset for a module that is written inside its parent.
    file: Option<String>,
    /// Every path that its code spells out.
    mentions: BTreeSet<Path>,
    /// What the names that it imports stand for.
    imports: BTreeMap<String, Path>,
}

struct Crate<'a> {
    source: Source<'a>,
    modules: BTreeMap<Path, Module>,
    /// The module that is being read.
    current: Path,
}

impl<'a> Crate<'a> {
    fn read(source: Source<'a>) -> Self {
        let mut this = Self { source, modules: BTreeMap::new(), current: Path::new() };
        this.read_file(&["main.rs".to_owned()]);
        this
    }

    fn read_file(&mut self, candidates: &[String]) {
        let found = candidates.iter().find_map(|name| Some((name, (self.source)(name)?)));
        let (name, text) = found.unwrap_or_else(|| panic!("found none of {candidates:?}"));
        self.module().file = Some(name.clone());
        self.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {name}: {error}")));
    }

    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let below = |name: &dyn ToString| [prefix, &[name.to_string()]].concat();
        let (path, name) = match tree {
            UseTree::Path(path) => return self.import(&below(&path.ident), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(prefix, tree)),
            UseTree::Name(name) if name.ident == "self" => (prefix.to_vec(), prefix.last().unwrap().clone()),
            UseTree::Name(name) => (below(&name.ident), name.ident.to_string()),
            UseTree::Rename(rename) => (below(&rename.ident), rename.rename.to_string()),
            UseTree::Glob(_) => (prefix.to_vec(), "*".to_owned()),
        };
        self.module().mentions.insert(path.clone());
        self.module().imports.insert(name, path);
    }

    /// The innermost module that `path` names when it is written in `from`. One of another crate gives `from`.
    fn resolve(&self, from: &Path, path: &[String]) -> Path {
        let imports = &self.modules[from].imports;
        let mut path = path.to_vec();
        // An import may itself start with an imported name, but `use time::time` leads nowhere.
        for _ in 0..imports.len() {
            let Some(target) = imports.get(&path[0]).filter(|target| target[0] != path[0]) else { break };
            path.splice(..1, target.clone());
        }
        let mut module = from.clone();
        for name in path {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.modules.contains_key(&[&module[..], std::slice::from_ref(&name)].concat()) => {
                    module.push(name)
                }
                _ => break,
            }
        }
        self.file_module(module)
    }

    fn file_module(&self, mut module: Path) -> Path {
        while self.modules[&module].file.is_none() {
            module.pop();
        }
        module
    }

    /// Each import that crosses from one file to another, as an edge in the folder where their paths part.
    fn edges(&self) -> Vec<Edge> {
        let mut edges = Vec::new();
        for (written_in, module) in &self.modules {
            let from = self.file_module(written_in.clone());
            let file = |module: &Path| self.modules[module].file.as_deref().unwrap();
            for path in &module.mentions {
                let to = self.resolve(written_in, path);
                let depth = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
                if from != to {
                    edges.push(Edge {
                        folder: from[..depth].to_vec(),
                        from: from.get(depth).cloned(),
                        to: to.get(depth).cloned(),
                        place: format!("{} imports {}", file(&from), file(&to)),
                    });
                }
            }
        }
        edges
    }
}

fn is_for_tests(attribute: &Attribute) -> bool {
    let Ok(list) = attribute.meta.require_list() else { return false };
    let condition = list.tokens.to_string().replace(' ', "");
    (list.path.is_ident("cfg") || list.path.is_ident("cfg_attr"))
        && (condition == "test" || condition.starts_with("test,") || condition.starts_with("all(test,"))
}

impl Visit<'_> for Crate<'_> {
    fn visit_item(&mut self, item: &Item) {
        let attributes = match item {
            Item::Const(item) => &item.attrs[..],
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            Item::Mod(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            _ => &[],
        };
        if !attributes.iter().any(is_for_tests) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(function) if function.attrs.iter().any(is_for_tests)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.current.push(item.ident.to_string());
        self.module();
        let stem = self.current.join("/");
        match item.content {
            Some(_) => visit::visit_item_mod(self, item),
            None => self.read_file(&[format!("{stem}.rs"), format!("{stem}/mod.rs")]),
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&[], &item.tree);
    }

    /// `pub(super)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.module().mentions.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        if !is_for_tests(attribute) {
            visit::visit_attribute(self, attribute);
        }
    }

    /// The inside of a macro or an attribute, where serde's paths are strings.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut text = String::new();
        for token in tokens.clone() {
            match token {
                TokenTree::Group(group) => {
                    self.visit_token_stream(&group.stream());
                    text.push(' ');
                }
                TokenTree::Punct(punct) if punct.as_char() == ':' => text.push(':'),
                token if text.ends_with("::") => text += &token.to_string(),
                token => text += &format!(" {}", token.to_string().trim_matches('"')),
            }
        }
        for word in text.split(' ').filter(|word| word.contains("::")) {
            self.module().mentions.insert(word.split("::").map(str::to_owned).collect());
        }
    }
}

/// Between two members of a folder: files or subfolders. `None` is its `mod.rs`, or in `src/` itself `main.rs`.
struct Edge {
    folder: Path,
    from: Option<String>,
    to: Option<String>,
    place: String,
}

impl Edge {
    fn points_up(&self) -> bool {
        let rank = |member: &Option<String>| {
            let name = member.as_deref().unwrap_or("main");
            LAYERS.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("{name} is not among the layers"))
        };
        rank(&self.to) < rank(&self.from)
    }

    /// The `mod.rs` is left out of the way back, so that one import from it does not accuse all the others.
    fn closes_a_cycle(&self, edges: &[Edge]) -> bool {
        let (mut reached, mut next) = (BTreeSet::new(), vec![&self.to]);
        while let Some(member) = next.pop() {
            if member.is_some() && reached.insert(member) {
                let onward = edges.iter().filter(|edge| edge.folder == self.folder && edge.from == *member);
                next.extend(onward.map(|edge| &edge.to));
            }
        }
        self.to.is_none() || reached.contains(&self.from)
    }
}

fn faults(source: Source) -> BTreeSet<String> {
    let edges = Crate::read(source).edges();
    let fault = |edge: &Edge| match edge.folder.join("/").as_str() {
        "" => edge.points_up().then(|| format!("{}, from a higher layer", edge.place)),
        folder => edge.closes_a_cycle(&edges).then(|| format!("{}, a cycle in {folder}", edge.place)),
    };
    edges.iter().filter_map(fault).collect()
}

#[test]
fn imports_point_down_and_no_folder_has_a_cycle() {
    let faults = faults(&|name| std::fs::read_to_string(repository("src").join(name)).ok());
    assert!(faults.is_empty(), "\n{}", Vec::from_iter(faults).join("\n"));
}

#[test]
fn a_fault_is_found_however_the_import_is_written() {
    // The code is that of guard/low.rs, which guard/high.rs imports.
    let found = |code: &str| {
        let files = BTreeMap::from([
            ("main.rs", "mod cli; mod guard; mod model;"),
            ("cli.rs", "use crate::guard::High;"),
            ("model.rs", ""),
            ("guard/mod.rs", "mod high; mod low; mod other; pub use high::High; pub use other::Other;"),
            ("guard/high.rs", "use super::low::Low;"),
            ("guard/other.rs", ""),
            ("guard/low.rs", code),
        ]);
        Vec::from_iter(faults(&|name| files.get(name).map(|text| text.to_string()))).join("\n")
    };
    for code in [
        "use crate::{cli::Args, model::Object};",
        "use super::super::cli::*;",
        "fn f() { crate::cli::run() }",
        "fn f() { json!({\"a\": [crate::cli::NAME]}) }",
        "#[serde(with = \"crate::cli::codec\")] struct A;",
        "use crate::Root;",
    ] {
        assert!(found(code).contains("from a higher layer"), "{code}");
    }
    for code in [
        "use super::high::High;",
        "use super::Other;",
        "use crate::guard::high as up;",
        "mod inner { type A = Vec<super::super::high::High>; }",
    ] {
        assert!(found(code).contains("a cycle in guard"), "{code}");
    }
    for code in [
        "use super::other::Other; use crate::model::{self, Object}; use time::time; pub(super) struct Low;",
        "mod inner { use super::Low; }",
        "#[cfg(test)] mod tests { use crate::cli::Args; }",
    ] {
        assert_eq!(found(code), "", "{code}");
    }
}
