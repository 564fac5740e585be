//! What each route does. None waits for the daemon, an origin or the guest.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::http::{Request, Response};
use super::{Mailbox, Promise, Reply, staging};
use crate::FIRECRACKER_VERSION;
use crate::config::{BootSourceBody, DriveBody, MachineBody, OtherFields, parse};
use crate::error::{Error, ensure};
use crate::monitor::Monitor;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ActionBody {
    action_type: String,
    #[serde(flatten)]
    others: OtherFields,
}

pub fn route(monitor: &Monitor, request: &Request, mailbox: &Arc<Mailbox>) -> Reply {
    try_route(monitor, request, mailbox).unwrap_or_else(|error| Reply::Now(Response::Fault(error)))
}

fn try_route(monitor: &Monitor, request: &Request, mailbox: &Arc<Mailbox>) -> Result<Reply, Error> {
    let Request { method, path, body } = request;
    ensure!(method != "GET" || body.is_empty(), "a GET request cannot have a body");
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let json = |value| Ok(Reply::Now(Response::Json(value)));
    match (method.as_str(), segments.as_slice()) {
        ("GET", []) => {
            return json(json!({
                "id": monitor.id(),
                "state": if monitor.is_running() { "Running" } else { "Not started" },
                "vmm_version": FIRECRACKER_VERSION,
                "app_name": "Rekindle",
            }));
        }
        ("GET", ["machine-config"]) => return json(monitor.config().machine.to_json()),
        ("PUT", ["machine-config"]) => {
            let machine = parse::<MachineBody>(body)?.check()?;
            monitor.configure(|config| {
                config.machine = machine;
                Ok(())
            })?;
        }
        ("PATCH", ["machine-config"]) => {
            let patch: MachineBody = parse(body)?;
            monitor.configure(|config| {
                config.machine = patch.apply_to(config.machine)?;
                Ok(())
            })?;
        }
        ("PUT", ["boot-source"]) => {
            let source = parse::<BootSourceBody>(body)?.check()?;
            monitor.configure(|config| {
                config.set_boot_source(source);
                Ok(())
            })?;
        }
        ("PUT", ["drives", id]) => {
            let drive: DriveBody = parse(body)?;
            ensure!(drive.drive_id == *id, "`drive_id` differs from the ID in the path, {id}");
            let drive = drive.check()?;
            monitor.configure(|config| config.set_drive(drive))?;
        }
        ("GET", ["rekindle", "start"]) => return json(monitor.start_record()?.get()),
        ("GET", ["rekindle", "drives", id]) => return json(json!(monitor.drive_status(id)?)),
        ("GET", ["rekindle", "staging"]) => return staging::get(&monitor.daemon_socket, mailbox),
        ("PUT", ["rekindle", "staging"]) => {
            return staging::put(body, &monitor.daemon_socket, mailbox);
        }
        ("PUT", ["actions"]) => return act(monitor, &parse(body)?, mailbox),
        _ => return Err(Error::new(format!("{method} {path} is not supported"))),
    }
    Ok(Reply::Now(Response::Done))
}

fn act(monitor: &Monitor, action: &ActionBody, mailbox: &Arc<Mailbox>) -> Result<Reply, Error> {
    action.others.refuse(&[])?;
    let kind = &action.action_type;
    ensure!(kind == "InstanceStart", "the `action_type` {kind} is not supported");
    let promise = Promise { response: Arc::default(), mailbox: mailbox.clone() };
    let reply = Reply::Later(promise.clone());
    monitor.start(Box::new(|outcome| {
        promise.keep(outcome.map_or_else(Response::Fault, |()| Response::Done));
    }))?;
    Ok(reply)
}
