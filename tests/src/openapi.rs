//! Holds real requests and responses to `docs/openapi.json`.
//!
//! It is stricter than the standard in one way: an object may have only the fields that are described.

use std::sync::LazyLock;

use serde_json::Value;

use crate::Response;

/// Where the routes of `rekindle api` start. All others are the monitor's.
pub const VMS: &str = "/rekindle/vms";

pub static DESCRIPTION: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../docs/openapi.json")).unwrap());

pub fn resolve(node: &Value) -> &Value {
    node["$ref"].as_str().map_or(node, |target| DESCRIPTION.pointer(&target[1..]).expect(target))
}

pub fn fields(node: &Value) -> impl Iterator<Item = (&String, &Value)> {
    node.as_object().into_iter().flatten()
}

pub fn items(node: &Value) -> impl Iterator<Item = &Value> {
    node.as_array().into_iter().flatten()
}

pub fn operation(method: &str, path: &str) -> Option<&'static Value> {
    let fits = |pattern: &str| {
        let is_same = |(wanted, given): (&str, &str)| wanted == given || wanted.starts_with('{');
        pattern.split('/').count() == path.split('/').count()
            && pattern.split('/').zip(path.split('/')).all(is_same)
    };
    fields(&DESCRIPTION["paths"]).find(|(pattern, _)| fits(pattern))?.1.get(method.to_lowercase())
}

pub fn schema_of(message: &Value) -> &Value {
    &resolve(message)["content"]["application/json"]["schema"]
}

pub fn validate(schema: &Value, value: &Value, at: &str) -> Result<(), String> {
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
