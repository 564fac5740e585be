//! Finds a request's operation, and hands it what it needs. Nothing here waits.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::http::{Request, Response};
use super::operations::{OPERATIONS, Operation};
use crate::config::{self, Config, LoadBody};
use crate::error::{Error, ensure};
use crate::main_loop::{MainLoop, Running};
use crate::monitor::{Monitor, Outcome, Reporter, Step};

/// `None` if the main thread is to answer, through `later`.
pub fn route(
    monitor: &Monitor,
    request: &Request,
    later: impl Fn(Response) + Send + Sync + 'static,
) -> Option<Response> {
    let Request { method, path, body } = request;
    let found =
        OPERATIONS.iter().find_map(|operation| Some((operation, operation.find_id(request)?)));
    let Some((operation, id)) = found else {
        return Some(Error::new(format!("{method} {path} is not supported")).into());
    };
    let ticket = Arc::new(Ticket { operation, path: path.clone(), is_deprecated: false.into() });
    let kept = ticket.clone();
    let reporter: Reporter = Arc::new(move |monitor, outcome| later(kept.close(monitor, outcome)));
    let call = Call { monitor, id, body, ticket, reporter, is_deferred: false.into() };
    let outcome = match method == "GET" && !body.is_empty() {
        true => Err(Error::new("a GET request cannot have a body")),
        false => (operation.run)(&call),
    };
    (!call.is_deferred.get()).then(|| call.ticket.close(monitor, outcome))
}

impl Operation {
    /// `None` if the request is for another operation. The ID is empty if the path has none.
    fn find_id<'a>(&self, request: &'a Request) -> Option<&'a str> {
        let (method, pattern) = self.name.split_once(' ')?;
        let mut given = request.path.split('/').filter(|segment| !segment.is_empty());
        let mut id = "";
        for expected in pattern.split('/').filter(|segment| !segment.is_empty()) {
            match given.next()? {
                segment if expected.starts_with('{') => id = segment,
                segment if segment == expected => {}
                _ => return None,
            }
        }
        (method == request.method && given.next().is_none()).then_some(id)
    }
}

/// What outlives a request, to log and count it.
struct Ticket {
    operation: &'static Operation,
    path: String,
    is_deprecated: AtomicBool,
}

impl Ticket {
    fn close(&self, monitor: &Monitor, outcome: Outcome) -> Response {
        let (Operation { name, metric, .. }, path) = (self.operation, &self.path);
        let method = name.split(' ').next().unwrap_or_default();
        let group = format!("{}_api_requests", method.to_lowercase());
        monitor.metrics.count(&group, &format!("{metric}_count"));
        match &outcome {
            Ok(Some(_)) => tracing::debug!("{method} {path}: answered"),
            Ok(None) => tracing::info!("{method} {path}: done"),
            Err(error) => {
                monitor.metrics.count(&group, &format!("{metric}_fails"));
                tracing::error!("{method} {path}: {error}");
            }
        }
        let is_deprecated = self.is_deprecated.load(Ordering::SeqCst);
        if is_deprecated {
            monitor.metrics.count("deprecated_api", "deprecated_http_api_calls");
        }
        Response { outcome, is_deprecated }
    }
}

/// One request, on the API's thread.
pub(super) struct Call<'a> {
    pub monitor: &'a Monitor,
    /// The one in the path.
    pub id: &'a str,
    body: &'a [u8],
    ticket: Arc<Ticket>,
    reporter: Reporter,
    is_deferred: Cell<bool>,
}

impl Call<'_> {
    pub fn body<T: DeserializeOwned>(&self) -> Result<T, Error> {
        config::parse(self.body)
    }

    pub fn any_json(&self) -> Result<Value, Error> {
        config::parse_any(self.body)
    }

    /// `id` is the value of the body's `field`.
    pub fn check_id(&self, field: &str, id: &str) -> Result<(), Error> {
        ensure!(id == self.id, "`{field}` differs from the ID in the path, {}", self.id);
        let is_allowed = |c: char| c.is_alphanumeric() || c == '_';
        ensure!(id.chars().all(is_allowed), "`{field}` must be letters, digits and underscores");
        Ok(())
    }

    pub fn deprecated_if(&self, condition: bool) {
        self.ticket.is_deprecated.store(condition, Ordering::SeqCst);
    }

    /// Leaves the answer to the main thread.
    pub fn defer(
        &self,
        job: impl FnOnce(&mut MainLoop) -> Result<Step, Error> + Send + 'static,
    ) -> Outcome {
        self.monitor.submit(Box::new(job), Some(self.reporter.clone()))?;
        self.is_deferred.set(true);
        Ok(None)
    }

    pub fn start(&self, snapshot: Option<LoadBody>) -> Outcome {
        self.monitor.start(snapshot, Some(self.reporter.clone()))?;
        self.is_deferred.set(true);
        Ok(None)
    }

    /// Jobs keep their order, so `work` comes before any start.
    pub fn before_start(
        &self,
        work: impl FnOnce(&Monitor) -> Result<(), Error> + Send + 'static,
    ) -> Outcome {
        self.monitor.phase().ensure_configuring()?;
        self.defer(|main| work(main.monitor()).map(|()| Step::Done(None)))
    }

    pub fn configure(
        &self,
        change: impl FnOnce(&mut Config) -> Result<(), Error> + Send + 'static,
    ) -> Outcome {
        self.before_start(|monitor| monitor.reconfigure(change))
    }

    /// Puts the body in its `place` in the configuration.
    pub fn store<T: DeserializeOwned + Send + 'static>(
        &self,
        place: fn(&mut Config, T),
    ) -> Outcome {
        let body = self.body()?;
        self.configure(move |config| {
            place(config, body);
            Ok(())
        })
    }

    pub fn after_start(
        &self,
        work: impl FnOnce(&Running) -> Result<Step, Error> + Send + 'static,
    ) -> Outcome {
        self.monitor.phase().ensure_started()?;
        self.defer(|main| work(main.running()?))
    }

    pub fn control(
        &self,
        work: impl FnOnce(&Running) -> Result<(), Error> + Send + 'static,
    ) -> Outcome {
        self.after_start(|running| work(running).map(|()| Step::Done(None)))
    }
}
