//! The main thread: it alone opens files, changes the configuration and owns the running VM.

mod attestation;
mod capture;
mod drives;
mod hotplug;
mod patches;
mod restore;
mod running;
mod save;
mod start;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Instant;

pub(crate) use patches::unfit;
pub(crate) use running::Running;
use serde_json::Value;

use crate::arch::Stop;
use crate::error::{Context, Error, ensure};
use crate::monitor::{Monitor, Outcome};
use crate::sandbox::Role;
use crate::start_record;
use crate::threads;

/// A client that hangs up leaves its job behind, so the API's connections are no bound.
const MAX_WAITING_JOBS: usize = 128;
const MAX_OPENERS: usize = 32;

/// Told of a job's outcome, once, on the main thread.
pub(crate) type Reporter = Arc<dyn Fn(&Monitor, Outcome) + Send + Sync>;
pub(crate) type Job = Box<dyn FnOnce(&mut MainLoop) -> Result<Step, Error> + Send>;

pub(crate) enum Step {
    Done(Option<Value>),
    /// Work that may wait for another process, and so gets a thread. It returns the job's rest.
    Blocking(Box<dyn FnOnce() -> Result<Job, Error> + Send>),
}

impl Step {
    /// Blocking work that leaves nothing for the main thread but to answer.
    pub fn wait_for(work: impl FnOnce() -> Outcome + Send + 'static) -> Self {
        Self::Blocking(Box::new(|| {
            let answer = work()?;
            Ok(Box::new(|_| Ok(Self::Done(answer))))
        }))
    }
}

enum Event {
    /// With nobody to tell, a failure ends the process.
    Job(Job, Option<Reporter>),
    Stop(Result<Stop, Error>),
}

/// How other threads reach the main thread, which runs their jobs in the order of arrival.
#[derive(Clone)]
pub struct Handle {
    pub monitor: Arc<Monitor>,
    events: SyncSender<Event>,
}

impl Handle {
    /// Returns at once.
    pub(crate) fn submit(&self, job: Job, reporter: Option<Reporter>) -> Result<(), Error> {
        let sent = self.events.try_send(Event::Job(job, reporter));
        sent.map_err(|_| Error::new("the monitor is ending, or too many requests are waiting"))
    }

    /// For a job that must not be lost. If it fails, the process ends.
    fn submit_waiting(&self, job: Job) {
        let _ = self.events.send(Event::Job(job, None));
    }

    /// Ends the process, unless it is ending already.
    pub(crate) fn stop(&self, outcome: Result<Stop, Error>) {
        let _ = self.events.send(Event::Stop(outcome));
    }
}

pub struct Options {
    pub daemon_socket: PathBuf,
    pub enable_pci: bool,
    pub boot_timer: bool,
    pub lossless_console: bool,
}

pub struct MainLoop {
    monitor: Arc<Monitor>,
    pub(crate) options: Options,
    events: SyncSender<Event>,
    inbox: Receiver<Event>,
    running: Option<Running>,
    /// Each opener holds a clone.
    openers: Arc<()>,
    /// Why the process ends, once the current job has been answered.
    fatal_error: Option<Error>,
}

impl MainLoop {
    pub fn new(id: String, metadata_limit: usize, options: Options) -> Result<Self, Error> {
        let (events, inbox) = mpsc::sync_channel(MAX_WAITING_JOBS);
        let monitor = Arc::new(Monitor::new(id, metadata_limit)?);
        monitor.reconfigure(|config| {
            config.has_pci = options.enable_pci;
            Ok(())
        })?;
        let openers = Arc::default();
        Ok(Self { monitor, options, events, inbox, running: None, openers, fatal_error: None })
    }

    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    pub fn handle(&self) -> Handle {
        Handle { monitor: self.monitor.clone(), events: self.events.clone() }
    }

    pub(crate) fn running(&mut self) -> Result<&mut Running, Error> {
        // A device that waits for the page would hold this thread up too.
        if let Some(why) = &self.monitor.state().missing_page {
            return Err(Error::new(format!(
                "the microVM is paused until it has a page of its memory: {why}"
            )));
        }
        self.running.as_mut().context("the microVM does not run")
    }

    /// Returns when the guest has stopped and its drives are closed.
    pub fn run(mut self, mut after_event: impl FnMut()) -> Result<(), Error> {
        let outcome = loop {
            if let ControlFlow::Break(outcome) = self.step() {
                break outcome;
            }
            after_event();
        };
        let had_started = self.running.take().is_some();
        self.poll_start_record(true);
        // This removes the vsock's socket.
        self.monitor.state().config = Arc::default();
        if had_started {
            self.monitor.metrics.write();
        }
        outcome.map(|stop| tracing::info!("{stop}"))
    }

    /// Waits for one event. It breaks with why the VM has ended.
    pub fn step(&mut self) -> ControlFlow<Result<String, Error>> {
        let (job, reporter) = match self.next_event() {
            Event::Job(job, reporter) => (job, reporter),
            Event::Stop(outcome) => {
                return ControlFlow::Break(outcome.map(|stop| stop.to_string()));
            }
        };
        let outcome = match job(self) {
            Ok(Step::Done(answer)) => Ok(answer),
            Ok(Step::Blocking(work)) => match self.spawn_opener(work, reporter.clone()) {
                Ok(()) => return ControlFlow::Continue(()),
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        match (reporter, outcome) {
            (Some(report), outcome) => report(&self.monitor, outcome),
            (None, Err(error)) => return ControlFlow::Break(Err(error)),
            (None, Ok(_)) => {}
        }
        match self.fatal_error.take() {
            Some(error) => ControlFlow::Break(Err(error)),
            None => ControlFlow::Continue(()),
        }
    }

    fn spawn_opener(
        &self,
        work: impl FnOnce() -> Result<Job, Error> + Send + 'static,
        reporter: Option<Reporter>,
    ) -> Result<(), Error> {
        ensure!(
            Arc::strong_count(&self.openers) <= MAX_OPENERS,
            "too many requests are waiting for other processes"
        );
        let events = self.events.clone();
        let counted = self.openers.clone();
        let open = move || {
            let rest = work().unwrap_or_else(|error| Box::new(|_| Err(error)));
            let _ = events.send(Event::Job(rest, reporter));
            drop(counted);
        };
        threads::spawn(Role::Opener, open).map(drop)
    }

    fn next_event(&self) -> Event {
        while self.poll_start_record(false) {
            if let Ok(event) = self.inbox.recv_timeout(start_record::POLL_INTERVAL) {
                return event;
            }
        }
        self.inbox.recv().expect("the main loop holds a sender")
    }

    /// Whether the guest is still starting.
    fn poll_start_record(&self, has_stopped: bool) -> bool {
        self.monitor.start_record().is_ok_and(|record| record.poll(Instant::now(), has_stopped))
    }
}
