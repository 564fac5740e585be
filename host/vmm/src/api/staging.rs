//! `/rekindle/staging`. Only the daemon can answer, so each request waits for it on a thread.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rekindle_format::ImageRef;
use rekindle_proto::{ImageSpec, Refusal};
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::Response;
use super::{Mailbox, Promise, Reply};
use crate::config::parse;
use crate::error::{Error, ensure};
use crate::threads::{self, Role};

const MAX_WAITING: usize = 4;

/// Only the API's thread adds to it.
static WAITING: AtomicUsize = AtomicUsize::new(0);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Body {
    name: ImageRef,
    domain: Option<String>,
    origins: Option<Vec<String>>,
}

pub fn put(body: &[u8], daemon: &Path, mailbox: &Arc<Mailbox>) -> Result<Reply, Error> {
    let Body { name, domain, origins } = parse(body)?;
    let spec = ImageSpec { domain, origins: origins.unwrap_or_default(), ..ImageSpec::new(name) };
    let daemon = daemon.to_owned();
    later(mailbox, move || Ok(json!(rekindle_drive::stage(&spec, &daemon)?)))
}

pub fn get(daemon: &Path, mailbox: &Arc<Mailbox>) -> Result<Reply, Error> {
    let daemon = daemon.to_owned();
    later(mailbox, move || Ok(json!({ "jobs": rekindle_drive::staging(&daemon)? })))
}

fn later(
    mailbox: &Arc<Mailbox>,
    ask: impl FnOnce() -> Result<Value, Refusal> + Send + 'static,
) -> Result<Reply, Error> {
    let has_room = WAITING.load(Ordering::SeqCst) < MAX_WAITING;
    ensure!(has_room, "{MAX_WAITING} requests are waiting for the daemon already");
    let promise = Promise { response: Arc::default(), mailbox: mailbox.clone() };
    let reply = Reply::Later(promise.clone());
    WAITING.fetch_add(1, Ordering::SeqCst);
    let spawned = threads::spawn(Role::Staging, move || {
        let answer = ask().map_err(Error::Refused);
        WAITING.fetch_sub(1, Ordering::SeqCst);
        promise.keep(answer.map_or_else(Response::Fault, Response::Json));
    });
    spawned.map(|_| reply).inspect_err(|_| {
        WAITING.fetch_sub(1, Ordering::SeqCst);
    })
}
