//! Results go to standard output; progress, warnings and errors to standard error. A reader that
//! has gone away is no reason to stop, so nothing here fails.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use rekindle_daemon::LogFormat;
use rekindle_disk::config::ByteSize;
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::error::CommandResult;

/// Between two plain lines of progress, and before the first.
const LINE_EVERY: Duration = Duration::from_secs(2);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Standard error, for lines that must not run into a progress bar. Each write is one line, whatever
/// a name or an origin has put in it.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes).trim_end().replace(char::is_control, " ") + "\n";
        let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn ours(level: Level) -> Targets {
    Targets::new().with_default(Level::ERROR).with_target("rekindle", level)
}

/// For a service.
pub fn keep_log(format: LogFormat) {
    let lines = tracing_subscriber::fmt().with_writer(|| Stderr).with_target(false);
    match format {
        LogFormat::Text => lines.finish().with(ours(Level::INFO)).init(),
        LogFormat::Json => {
            let lines = lines.json().flatten_event(true).with_span_list(false);
            lines.finish().with(ours(Level::INFO)).init();
        }
    }
}

/// For a command, which leaves an origin's faults to its last line.
pub fn show_warnings() {
    let lines = tracing_subscriber::fmt().with_writer(|| Stderr).with_target(false).without_time();
    lines
        .finish()
        .with(ours(Level::WARN).with_target("rekindle_disk::repairer", Level::ERROR))
        .init();
}

pub fn note(line: &str) {
    let _ = Stderr.write_all(line.as_bytes());
}

pub fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
}

#[derive(Args)]
pub struct ReportFormat {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

impl ReportFormat {
    /// The report of a command that has succeeded.
    pub fn finish(&self, facts: &impl Serialize, text: &str) -> CommandResult {
        self.print(facts, text);
        Ok(ExitCode::SUCCESS)
    }

    pub fn print(&self, facts: &impl Serialize, text: &str) {
        match self.json.then(|| serde_json::to_string(facts)) {
            Some(Ok(json)) => say(&json),
            Some(Err(why)) => note(&format!("rekindle: the report cannot be JSON ({why}): {text}")),
            None => say(text),
        }
    }
}

/// A bar on a terminal, and now and then a plain line elsewhere.
pub struct Progress {
    bar: Option<ProgressBar>,
    last_line: (Instant, String),
}

impl Progress {
    pub fn new() -> Self {
        let template = "{bar:30} {percent:>3}% {bytes}/{total_bytes} {wide_msg}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = || BARS.add(ProgressBar::new(1).with_style(style));
        Self {
            bar: io::stderr().is_terminal().then(bar),
            last_line: (Instant::now(), String::new()),
        }
    }

    /// `done` and `total` are bytes; a `total` of zero means that there is no telling.
    pub fn show(&mut self, what: &str, done: u64, total: u64) {
        if let Some(bar) = &self.bar {
            if bar.message() != what || bar.length() != Some(total.max(1)) {
                bar.set_length(total.max(1));
                bar.set_message(what.to_owned());
            }
            return bar.set_position(done);
        }
        if self.last_line.0.elapsed() < LINE_EVERY {
            return;
        }
        let line = match (done * 100).checked_div(total) {
            Some(percent) => format!("{what}: {percent}% of {}", ByteSize(total)),
            None => what.to_owned(),
        };
        if line != self.last_line.1 {
            note(&line);
        }
        self.last_line = (Instant::now(), line);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

/// Adds a blank line and a table, or nothing if there are no rows.
pub fn table<const N: usize>(
    text: &mut String,
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let mut rows = rows.peekable();
    if rows.peek().is_some() {
        *text += &format!("\n{}\n", columns(head, rows));
    }
}

pub fn columns<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(head.map(str::to_owned)).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().replace(char::is_control, " ")
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
