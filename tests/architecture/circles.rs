//! Finds circles between the source files of one crate.
//!
//! A file depends on the one that defines a name which it uses, through any re-exports. Declaring a
//! module or re-exporting from it is no use of it, and neither is anything in a test.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemUse, UseTree, Visibility};

type Name = Vec<String>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// By the name that each gets here.
    imports: BTreeMap<String, Name>,
    uses: Vec<Name>,
}

/// The modules by their paths, each of which starts with `crate`.
#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

/// Each set of files that all reach one another, as the dependencies within it.
pub fn circles(crate_root: &Path) -> BTreeSet<BTreeSet<(PathBuf, PathBuf)>> {
    let mut parsed = Crate::default();
    parsed.add(vec!["crate".to_owned()], crate_root, crate_root.parent().unwrap());
    let mut edges = BTreeSet::new();
    for (path, module) in &parsed.0 {
        let used = module.uses.iter().filter_map(|name| parsed.resolve(path, name));
        let files = used.filter(|(_, is_item)| *is_item).map(|(owner, _)| &parsed.0[&owner].file);
        edges.extend(files.filter(|file| **file != module.file).map(|file| (&module.file, file)));
    }
    let reach = BTreeMap::from_iter(parsed.0.values().map(|module| {
        let mut reached = BTreeSet::new();
        let mut due = vec![&module.file];
        while let Some(file) = due.pop() {
            let next = edges.iter().filter(|edge| edge.0 == file).map(|edge| edge.1);
            due.extend(next.filter(|next| reached.insert(*next)));
        }
        (&module.file, reached)
    }));
    let circle_of = |file: &PathBuf| {
        let within = edges
            .iter()
            .filter(|(from, to)| reach[file].contains(from) && reach[to].contains(file));
        BTreeSet::from_iter(within.map(|&(from, to)| (from.clone(), to.clone())))
    };
    reach.keys().map(|file| circle_of(file)).filter(|circle| !circle.is_empty()).collect()
}

impl Crate {
    fn add(&mut self, path: Name, file: &Path, folder: &Path) {
        let syntax = syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap();
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        for item in &syntax.items {
            match item {
                Item::Mod(child) if is_for_tests(&child.attrs) => {}
                Item::Mod(child) if child.content.is_none() => {
                    let name = child.ident.to_string();
                    let folder = folder.join(&name);
                    let files = [folder.with_extension("rs"), folder.join("mod.rs")];
                    let file = files.iter().find(|file| file.exists()).unwrap();
                    self.add([path.clone(), vec![name]].concat(), file, &folder);
                }
                _ => module.visit_item(item),
            }
        }
        self.0.insert(path, module);
    }

    /// The module that `name` is in `from`, or that defines it as an item. `None` for another crate's.
    fn resolve(&self, from: &Name, name: &[String]) -> Option<(Name, bool)> {
        let mut at = from.clone();
        for (index, segment) in name.iter().enumerate() {
            let child = [at.clone(), vec![segment.clone()]].concat();
            let import = self.0[&at].imports.get(segment);
            // A function may have the name of the module that it is imported from.
            let is_module =
                self.0.contains_key(&child) && (import.is_none() || index + 1 < name.len());
            at = match (segment.as_str(), import) {
                ("crate", _) => vec![segment.clone()],
                ("super", _) => at[..at.len() - 1].to_vec(),
                ("self", _) => at,
                _ if is_module => child,
                (_, Some(import)) if import[0] == *segment && !self.0.contains_key(&child) => {
                    return None;
                }
                (_, Some(import)) => match self.resolve(&at, import)? {
                    (module, false) => module,
                    item => return Some(item),
                },
                _ => return (index > 0).then_some((at, true)),
            };
        }
        Some((at, false))
    }
}

impl Module {
    fn import(&mut self, mut name: Name, tree: &UseTree, is_use: bool) {
        let (ident, alias) = match tree {
            UseTree::Path(path) => {
                name.push(path.ident.to_string());
                return self.import(name, &path.tree, is_use);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(name.clone(), tree, is_use));
            }
            UseTree::Glob(_) => return self.uses.push([name, vec!["*".to_owned()]].concat()),
            UseTree::Name(plain) => (&plain.ident, None),
            UseTree::Rename(renamed) => (&renamed.ident, Some(renamed.rename.to_string())),
        };
        name.extend((ident != "self").then(|| ident.to_string()));
        self.uses.extend(is_use.then(|| name.clone()));
        self.imports.insert(alias.unwrap_or_else(|| name[name.len() - 1].clone()), name);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.import(Vec::new(), &item.tree, matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.uses.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}
