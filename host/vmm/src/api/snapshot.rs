//! `/snapshot` and `/rekindle/memory`.

use serde_json::json;

use super::call::Call;
use crate::config::{CreateBody, LoadBody};
use crate::error::Error;
use crate::monitor::Outcome;

pub fn create(call: &Call) -> Outcome {
    let body: CreateBody = call.body()?;
    call.control(move |vm| vm.save(&body))
}

pub fn load(call: &Call) -> Outcome {
    let body: LoadBody = call.body()?;
    call.deprecated_if(body.is_deprecated());
    call.start(Some(body))
}

pub fn memory_status(call: &Call) -> Outcome {
    let state = call.monitor.state();
    let why =
        || Error::new("the microVM's memory is not fetched on demand from a published snapshot");
    let mut status = json!(state.memory.as_ref().ok_or_else(why)?.status());
    status["paused_because"] = json!(state.missing_page);
    Ok(Some(status))
}
