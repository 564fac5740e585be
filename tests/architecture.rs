//! Holds the crates' manifests to the table in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use rekindle_e2e::project_root;
use serde_json::Value;

fn cargo(arguments: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(arguments.split(' ')).current_dir(project_root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each folder in the table, and the last column's names.
fn table() -> BTreeMap<String, BTreeSet<String>> {
    let page = std::fs::read_to_string(project_root().join("docs/architecture.md")).unwrap();
    let rows = page.lines().skip_while(|line| *line != "| Folder | Job | May use |").skip(2);
    let row = |line: &str| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let names = cells[3].split(", ").filter(|name| !name.is_empty()).map(str::to_owned);
        (cells[1].trim_matches('`').to_owned(), names.collect())
    };
    rows.take_while(|line| line.starts_with('|')).map(row).collect()
}

#[test]
fn each_crate_uses_only_what_the_table_allows() {
    let table = table();
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --no-deps --format-version 1")).unwrap();
    let mut checked = 0;
    for package in metadata["packages"].as_array().unwrap() {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let folder = manifest.parent().unwrap().strip_prefix(project_root()).unwrap();
        let allowed = folder.ancestors().find_map(|row| table.get(row.to_str().unwrap()));
        let allowed = allowed.unwrap_or_else(|| panic!("the table lacks {}", folder.display()));
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        let shipped = dependencies.filter(|dependency| dependency["kind"] != "dev");
        for path in shipped.filter_map(|dependency| dependency["path"].as_str()) {
            let name = path.rsplit('/').next().unwrap();
            let is_allowed = allowed.contains(name) || allowed.contains("any");
            assert!(is_allowed, "{} may not use {name}", folder.display());
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn each_folder_in_the_table_exists() {
    for folder in table().keys() {
        assert!(project_root().join(folder).is_dir(), "there is no {folder}");
    }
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
