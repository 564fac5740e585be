//! Holds real requests and responses to `docs/openapi.json`.
//!
//! It is stricter than the standard in one way: an object may have only the fields that are described.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use rekindle_e2e::Response;
use serde_json::Value;

use crate::fixture::Fixture;
use crate::table;

static DESCRIPTION: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap());

fn resolve(node: &Value) -> &Value {
    node["$ref"].as_str().map_or(node, |target| DESCRIPTION.pointer(&target[1..]).expect(target))
}

fn fields(node: &Value) -> impl Iterator<Item = (&String, &Value)> {
    node.as_object().into_iter().flatten()
}

fn items(node: &Value) -> impl Iterator<Item = &Value> {
    node.as_array().into_iter().flatten()
}

fn operation(method: &str, path: &str) -> Option<&'static Value> {
    let fits = |pattern: &str| {
        let is_same = |(wanted, given): (&str, &str)| wanted == given || wanted.starts_with('{');
        pattern.split('/').count() == path.split('/').count()
            && pattern.split('/').zip(path.split('/')).all(is_same)
    };
    fields(&DESCRIPTION["paths"]).find(|(pattern, _)| fits(pattern))?.1.get(method.to_lowercase())
}

fn schema_of(message: &Value) -> &Value {
    &resolve(message)["content"]["application/json"]["schema"]
}

fn validate(schema: &Value, value: &Value, at: &str) -> Result<(), String> {
    let schema = resolve(schema);
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let allows = |key, is_met: &dyn Fn(&Value) -> bool| schema.get(key).is_none_or(is_met);
    let is_sound = allows("type", &|kinds| kinds == kind || items(kinds).any(|it| it == kind))
        && allows("enum", &|choices| items(choices).any(|it| it == value))
        && allows("minimum", &|least| value.as_u64().is_none_or(|it| Some(it) >= least.as_u64()))
        && allows("maximum", &|most| value.as_u64() <= most.as_u64())
        && items(&schema["required"])
            .all(|name| !value.is_object() || value.get(name.as_str().unwrap()).is_some());
    if !is_sound {
        return Err(format!("{at} is {value}, which the description does not allow"));
    }
    if let Some(choices) = schema.get("anyOf") {
        let mut outcomes = items(choices).map(|choice| validate(choice, value, at));
        let first = outcomes.next().unwrap();
        return outcomes.fold(first, |so_far, next| next.or(so_far));
    }
    for (name, field) in fields(value).filter(|_| schema.get("type").is_some()) {
        let described = schema["properties"].get(name).or(schema.get("additionalProperties"));
        validate(
            described.ok_or(format!("{at}.{name} is not described"))?,
            field,
            &format!("{at}.{name}"),
        )?;
    }
    items(value).try_for_each(|item| validate(&schema["items"], item, at))
}

/// The response must be one that is described, and a request that succeeds too.
pub fn check(method: &str, path: &str, request: &str, response: &Response) -> Result<(), String> {
    let Some(operation) = operation(method, path) else {
        return (response.status == 400)
            .then_some(())
            .ok_or("the operation is not described".into());
    };
    let described = operation["responses"].get(response.status.to_string());
    validate(
        schema_of(described.ok_or("the status is not described")?),
        &response.body,
        "the response",
    )?;
    match serde_json::from_str(request) {
        Ok(body) if response.status < 300 => {
            validate(schema_of(&operation["requestBody"]), &body, "the request")
        }
        _ => Ok(()),
    }
}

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
    for (path, methods) in fields(&DESCRIPTION["paths"]) {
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
                    || path == "/snapshot/load"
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
