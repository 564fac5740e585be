//! Holds `docs/openapi.json` to what the monitor does.

use std::collections::BTreeSet;

use rekindle_e2e::openapi::{DESCRIPTION, VMS, fields, items, operation, resolve, schema_of};
use serde_json::Value;

use crate::fixture::Fixture;
use crate::table;

/// The fields that `schema` describes at any depth, each with the address of its description.
fn described_fields(schema: &'static Value) -> Vec<(*const Value, &'static String)> {
    let schema = resolve(schema);
    let own = Vec::from_iter(fields(&schema["properties"]));
    let parts =
        own.iter().map(|(_, part)| *part).chain(items(&schema["anyOf"])).chain(schema.get("items"));
    parts
        .flat_map(described_fields)
        .chain(own.iter().map(|&(name, part)| (&raw const *part, name)))
        .collect()
}

/// So the description has no operation, and no field of a request, that the monitor lacks.
pub fn the_table_uses_all_that_is_described(_: &Fixture) {
    let steps = Vec::from_iter(table::sequences().into_iter().flat_map(|sequence| sequence.steps));
    let (mut all, mut used) = (BTreeSet::new(), BTreeSet::new());
    for (path, methods) in fields(&DESCRIPTION["paths"]).filter(|(path, _)| !path.starts_with(VMS))
    {
        for (method, described) in fields(methods).filter(|(key, _)| *key != "parameters") {
            let is_use =
                |step: &&table::Step| operation(&step.method, &step.path) == Some(described);
            let uses = Vec::from_iter(steps.iter().filter(is_use));
            assert!(!uses.is_empty(), "the table lacks {method} {path}");
            for field @ (_, name) in described_fields(schema_of(&described["requestBody"])) {
                all.insert(field);
                // These need a guest with a driver, and a second process. Other cases have those.
                let is_elsewhere = method == "patch"
                    && ["amount_mib", "requested_size_mib", "acknowledge_on_stop"]
                        .contains(&name.as_str())
                    || ["/snapshot/load", "/rekindle/capture"].contains(&path.as_str())
                    || path.starts_with("/rekindle/patches/");
                let has_it = |step: &&table::Step| step.body.contains(&format!("\"{name}\""));
                if is_elsewhere || uses.iter().filter(|step| step.ours.status < 300).any(has_it) {
                    used.insert(field);
                }
            }
        }
    }
    assert!(all == used, "no request in the table succeeds with {:?}", &all - &used);
}
