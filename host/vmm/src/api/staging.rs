//! `/rekindle/staging`. Only the daemon can answer, so each request waits for it on a thread.

use std::path::Path;

use rekindle_disk::config::ImageSpec;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use crate::main_loop::Step;
use crate::monitor::Outcome;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Body {
    name: ImageRef,
    domain: Option<String>,
    origins: Option<Vec<String>>,
}

pub fn put(call: &Call) -> Outcome {
    let Body { name, domain, origins } = call.body()?;
    let spec = ImageSpec { domain, origins: origins.unwrap_or_default(), ..ImageSpec::new(name) };
    ask_daemon(call, move |daemon| Ok(json!(rekindle_disk::drive::stage(&spec, daemon)?)))
}

pub fn get(call: &Call) -> Outcome {
    ask_daemon(call, |daemon| Ok(json!({ "jobs": rekindle_disk::drive::staging(daemon)? })))
}

fn ask_daemon(
    call: &Call,
    ask: impl FnOnce(&Path) -> Result<Value, Refusal> + Send + 'static,
) -> Outcome {
    call.defer(|main| {
        let daemon = main.options.daemon_socket.clone();
        Ok(Step::wait_for(move || Ok(Some(ask(&daemon)?))))
    })
}
