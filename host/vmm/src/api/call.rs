//! One call of an operation: what its handler is given, and how the answer finds its way back.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::http::{Request, Response};
use crate::config::{self, Config, LoadBody};
use crate::error::{Error, ensure};
use crate::log;
use crate::main_loop::{Handle, MainLoop, Reporter, Running, Step};
use crate::monitor::{Monitor, Outcome};

pub(super) struct Operation {
    /// The method and the path.
    pub name: &'static str,
    /// What Firecracker's metrics count it under, if anything.
    pub metric: &'static str,
    pub run: fn(&Call) -> Outcome,
}

impl Operation {
    /// `None` if the main thread is to answer, through `later`.
    pub fn call(
        &'static self,
        main_loop: &Handle,
        Request { method, path, body }: &Request,
        id: &str,
        later: impl Fn(Response) + Send + Sync + 'static,
    ) -> Option<Response> {
        let log = Arc::new(RequestLog {
            operation: self,
            path: path.clone(),
            is_deprecated: false.into(),
        });
        let monitor = &*main_loop.monitor;
        let kept = log.clone();
        let reporter: Reporter =
            Arc::new(move |monitor, outcome| later(kept.finish(monitor, outcome)));
        let call = Call { monitor, main_loop, id, body, log, reporter, is_deferred: false.into() };
        let outcome = match method == "GET" && !body.is_empty() {
            true => Err(Error::new("a GET request cannot have a body")),
            false => (self.run)(&call),
        };
        (!call.is_deferred.get()).then(|| call.log.finish(monitor, outcome))
    }
}

/// Logs and counts a request, on whichever thread answers it.
struct RequestLog {
    operation: &'static Operation,
    path: String,
    is_deprecated: AtomicBool,
}

impl RequestLog {
    fn finish(&self, monitor: &Monitor, outcome: Outcome) -> Response {
        let Operation { name, metric, .. } = self.operation;
        let path = &self.path;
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
    main_loop: &'a Handle,
    /// The one in the path.
    pub id: &'a str,
    body: &'a [u8],
    log: Arc<RequestLog>,
    reporter: Reporter,
    is_deferred: Cell<bool>,
}

impl Call<'_> {
    pub fn body<T: DeserializeOwned>(&self) -> Result<T, Error> {
        config::parse(self.body)
    }

    pub fn has_body(&self) -> bool {
        !self.body.is_empty()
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

    pub fn deprecated_if(&self, condition: bool, what: &str) {
        if condition {
            self.log.is_deprecated.store(true, Ordering::SeqCst);
            log::to_file(format_args!("{}: {what} is deprecated.", self.log.operation.name));
        }
    }

    /// Leaves the answer to the main thread.
    pub fn defer(
        &self,
        job: impl FnOnce(&mut MainLoop) -> Result<Step, Error> + Send + 'static,
    ) -> Outcome {
        self.main_loop.submit(Box::new(job), Some(self.reporter.clone()))?;
        self.is_deferred.set(true);
        Ok(None)
    }

    pub fn start(&self, snapshot: Option<LoadBody>) -> Outcome {
        self.main_loop.start(snapshot, Some(self.reporter.clone()))?;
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

    /// Puts the body in its `field` in the configuration.
    pub fn store<T: DeserializeOwned + Send + 'static>(
        &self,
        field: fn(&mut Config, T),
    ) -> Outcome {
        let body = self.body()?;
        self.configure(move |config| {
            field(config, body);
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

    pub fn ask(&self, question: fn(&Running) -> Result<Value, Error>) -> Outcome {
        self.after_start(move |running| Ok(Step::Done(Some(question(running)?))))
    }

    pub fn control(
        &self,
        work: impl FnOnce(&Running) -> Result<(), Error> + Send + 'static,
    ) -> Outcome {
        self.after_start(|running| work(running).map(|()| Step::Done(None)))
    }
}
