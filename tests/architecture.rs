//! Holds the source to `docs/architecture.md`: which folder and crate may use which, and no circles.

#[path = "architecture/circles.rs"]
mod circles;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use rekindle_e2e::project_root;
use serde_json::Value;

/// The other top-level folders that each may use, in its tests and build scripts too.
fn folders_below(folder: &str) -> &'static [&'static str] {
    match folder {
        "images" | "server" => &[],
        "vmm-device" | "recovery-vm" => &["images"],
        "host" => &["vmm-device", "images", "server", "recovery-vm"],
        "tests" => &["host", "vmm-device", "images", "server", "recovery-vm"],
        "benches" => &["tests", "host", "vmm-device", "images"],
        _ => panic!("{folder} has no place among the top-level folders"),
    }
}

fn cargo(arguments: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(arguments.split(' ')).current_dir(project_root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn packages() -> Vec<Value> {
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --no-deps --format-version 1")).unwrap();
    metadata["packages"].as_array().unwrap().clone()
}

fn relative(path: &Value) -> Option<PathBuf> {
    Some(Path::new(path.as_str()?).strip_prefix(project_root()).unwrap().to_owned())
}

fn folder_of(package: &Value) -> PathBuf {
    relative(&package["manifest_path"]).unwrap().parent().unwrap().to_owned()
}

/// The folders of a crate and of one that it uses, and whether that is for its tests only.
fn dependencies() -> Vec<(PathBuf, PathBuf, bool)> {
    let mut all = Vec::new();
    for package in packages() {
        for dependency in package["dependencies"].as_array().unwrap() {
            let is_dev = dependency["kind"] == "dev";
            all.extend(relative(&dependency["path"]).map(|to| (folder_of(&package), to, is_dev)));
        }
    }
    assert!(!all.is_empty());
    all
}

fn page() -> String {
    std::fs::read_to_string(project_root().join("docs/architecture.md")).unwrap()
}

/// Each crate in the page's table, and the names in its last column.
fn table() -> BTreeMap<PathBuf, BTreeSet<String>> {
    let page = page();
    let rows = page.lines().skip_while(|line| !line.starts_with("| Crate |")).skip(2);
    let row = |line: &str| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let names = cells[4].split(", ").filter(|name| !name.is_empty()).map(str::to_owned);
        (cells[1].trim_matches('`').into(), names.collect())
    };
    rows.take_while(|line| line.starts_with('|')).map(row).collect()
}

#[test]
fn dependencies_between_top_level_folders_point_down() {
    for (user, used, _) in dependencies() {
        let [from, to] = [&user, &used].map(|path| path.iter().next().unwrap().to_str().unwrap());
        assert!(from == to || folders_below(from).contains(&to), "{user:?} may not use {used:?}");
    }
}

#[test]
fn the_table_has_each_crate_and_what_it_uses() {
    let is_product = |folder: &Path| !folder.starts_with("tests") && !folder.starts_with("benches");
    let mut found =
        BTreeMap::from_iter(packages().iter().map(|it| (folder_of(it), BTreeSet::new())));
    for (user, used, _) in dependencies().into_iter().filter(|(.., is_dev)| !is_dev) {
        found
            .get_mut(&user)
            .unwrap()
            .insert(used.file_name().unwrap().to_str().unwrap().to_owned());
    }
    found.retain(|folder, _| is_product(folder));
    assert_eq!(table(), found);
}

#[test]
fn no_files_form_a_circle() {
    let mut checked = 0;
    for package in packages().iter().filter(|package| !folder_of(package).starts_with("tests")) {
        let targets = package["targets"].as_array().unwrap().iter();
        for target in targets.filter(|it| it["kind"][0] == "lib" || it["kind"][0] == "bin") {
            let found = circles::circles(Path::new(target["src_path"].as_str().unwrap()));
            assert!(found.is_empty(), "these files use one another: {found:#?}");
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn a_circle_is_found_through_re_exports() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let root = folder.path().join("lib.rs");
    write("lib.rs", "mod a; mod b; pub use a::A;");
    write("a.rs", "pub struct A(Option<Box<super::b::B>>);");
    write("b.rs", "pub struct B;");
    assert!(circles::circles(&root).is_empty());

    write("b.rs", "use crate::A; pub struct B(A);");
    let [a, b] = ["a.rs", "b.rs"].map(|name| folder.path().join(name));
    assert_eq!(circles::circles(&root), [[(a.clone(), b.clone()), (b, a)].into()].into());
}

#[test]
fn the_monitor_links_no_async_runtime_no_tls_and_no_reader_of_file_systems() {
    let tree = cargo("tree --package rekindle-vmm --edges normal --prefix none");
    let linked: BTreeSet<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(linked.contains("kvm-ioctls"));
    for name in [
        "tokio",
        "async-std",
        "smol",
        "rustls",
        "openssl-sys",
        "native-tls",
        "tss-esapi",
        "ext4-view",
    ] {
        assert!(!linked.contains(name), "the monitor links {name}");
    }
}
