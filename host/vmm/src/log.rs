//! The log, in Firecracker's format: `TIME [ID:THREAD:LEVEL:FILE:LINE] message`.
//!
//! A line that its reader has no room for is counted and dropped.

use std::fmt::{self, Write};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::SystemTime;

use rekindle_devices::counters::Counter;
use serde::Deserialize;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

use crate::FIRECRACKER_VERSION;
use crate::error::Error;
use crate::nonblocking::NonBlockingWriter;
use crate::sync::lock;

pub(crate) static MISSED_LINES: LazyLock<Counter> = LazyLock::new(Counter::default);
static LOG: LazyLock<Mutex<Log>> = LazyLock::new(Mutex::default);
/// For signal handlers, which can take no lock.
static RAW_FD: AtomicI32 = AtomicI32::new(libc::STDERR_FILENO);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Level(LevelFilter);

impl Default for Level {
    fn default() -> Self {
        Self(LevelFilter::INFO)
    }
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Ok(Self(match name.to_lowercase().as_str() {
            "off" => LevelFilter::OFF,
            "error" => LevelFilter::ERROR,
            "warn" | "warning" => LevelFilter::WARN,
            "info" => LevelFilter::INFO,
            "debug" => LevelFilter::DEBUG,
            "trace" => LevelFilter::TRACE,
            _ => {
                return Err(format!(
                    "{name} is none of Off, Error, Warning, Info, Debug and Trace"
                ));
            }
        }))
    }
}

/// The body of `PUT /logger`. What is absent stays as it was, except for the level.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub log_path: Option<PathBuf>,
    pub level: Option<Level>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
    pub module: Option<String>,
}

#[derive(Default)]
struct Log {
    id: String,
    stderr: Option<NonBlockingWriter>,
    file: Option<NonBlockingWriter>,
    level: Level,
    shows_level: bool,
    shows_origin: bool,
    module: String,
}

/// Logs to standard error, until [`configure`] says otherwise.
pub fn start(id: &str) {
    let stderr = NonBlockingWriter::inherited(io::stderr().as_fd()).ok();
    RAW_FD.store(stderr.as_ref().map_or(-1, |writer| writer.as_fd().as_raw_fd()), Ordering::SeqCst);
    *lock(&LOG) = Log { id: id.to_owned(), stderr, ..Log::default() };
    let _ = tracing::subscriber::set_global_default(LogSubscriber);
}

pub fn configure(settings: Settings) -> Result<(), Error> {
    let file = settings.log_path.map(|path| NonBlockingWriter::open("log", &path)).transpose()?;
    let mut log = lock(&LOG);
    log.level = settings.level.unwrap_or_default();
    log.shows_level = settings.show_level.unwrap_or(log.shows_level);
    log.shows_origin = settings.show_log_origin.unwrap_or(log.shows_origin);
    if let Some(module) = settings.module {
        log.module = module;
    }
    if let Some(file) = file {
        RAW_FD.store(file.as_fd().as_raw_fd(), Ordering::SeqCst);
        log.file = Some(file);
        drop(log);
        let ours = env!("CARGO_PKG_VERSION");
        tracing::info!("Running Firecracker v{FIRECRACKER_VERSION} (rekindle-vmm {ours})");
    }
    Ok(())
}

/// Says why the process fails, on standard error and in the log's file.
pub fn fatal(why: &str) {
    let mut log = lock(&LOG);
    log.stderr.as_mut().map(|stderr| stderr.try_write(format!("error: {why}\n").as_bytes()));
    if log.file.is_some() {
        drop(log);
        tracing::error!("{why}");
    }
}

/// For the lines that Firecracker's clients look for in a log file, and that would clutter a terminal.
pub fn to_file(line: fmt::Arguments) {
    let has_file = lock(&LOG).file.is_some();
    if has_file {
        tracing::info!("{line}");
    }
}

pub(crate) fn raw_fd() -> RawFd {
    RAW_FD.load(Ordering::SeqCst)
}

impl Log {
    fn line(&self, about: &Metadata, message: &str) -> String {
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let time = time.trim_end_matches('Z');
        let thread = std::thread::current();
        // Only the first thread has no name.
        let mut line = format!("{time} [{}:{}", self.id, thread.name().unwrap_or("main"));
        if self.shows_level {
            let _ = write!(line, ":{}", about.level());
        }
        if self.shows_origin {
            let _ = write!(line, ":{}:{}", about.file().unwrap_or("?"), about.line().unwrap_or(0));
        }
        // Messages quote their input, which must not be able to forge a line.
        line + "] " + &message.replace(char::is_control, " ") + "\n"
    }
}

/// Takes events, and ignores spans.
struct LogSubscriber;

impl Subscriber for LogSubscriber {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, about: &Metadata) -> bool {
        let log = lock(&LOG);
        *about.level() <= log.level.0 && about.target().starts_with(&log.module)
    }

    fn event(&self, event: &Event) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        let log = &mut *lock(&LOG);
        let line = log.line(event.metadata(), &message);
        let writer = log.file.as_mut().or(log.stderr.as_mut());
        if !writer.is_some_and(|writer| writer.try_write(line.as_bytes())) {
            MISSED_LINES.add(1);
        }
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
