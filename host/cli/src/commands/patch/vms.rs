//! Puts one request to one VM or to many, and reports on each.

use std::path::{self, PathBuf};
use std::sync::Mutex;
use std::thread;

use clap::Args;
use rekindle_disk::lock;
use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{ApiClient, FoundVm, find_vms};
use serde_json::{Value, json};

use crate::error::CommandResult;
use crate::output::ReportFormat;

/// A request mostly waits, for an origin or a guest.
const AT_ONCE: usize = 16;

#[derive(Args)]
pub struct Vms {
    /// The socket of a VM's monitor; may be repeated
    #[arg(long, value_name = "PATH", required_unless_present = "all")]
    api_sock: Vec<PathBuf>,
    /// Every VM on this host that was started with --api-sock. Those that it does not fit are skipped
    #[arg(long, conflicts_with = "api_sock")]
    all: bool,
    /// Only the VMs whose sockets lie under this folder
    #[arg(long, value_name = "DIR", requires = "all", conflicts_with = "api_sock")]
    under: Option<PathBuf>,
    #[command(flatten)]
    report: ReportFormat,
}

pub enum Answer {
    Done { facts: Value, text: String },
    Skipped(String),
}

enum Vm {
    Named(PathBuf),
    Found(FoundVm),
}

impl Vms {
    pub fn are_many(&self) -> bool {
        self.api_sock.len() != 1
    }

    /// `verb` says what has been done to a VM that has answered.
    pub fn ask(
        &self,
        verb: &str,
        request: impl Fn(&ApiClient) -> Result<Answer, Refusal> + Sync,
    ) -> CommandResult {
        let vms = self.find()?;
        let mut answers = in_parallel(&vms, |vm| match vm {
            Vm::Named(socket) => request(&ApiClient::new(socket.clone())),
            Vm::Found(vm) => match vm.connect()? {
                Some(api) => request(&api),
                None => Ok(Answer::Skipped("its monitor is not Rekindle's".into())),
            },
        });
        if !self.are_many() {
            return match answers.remove(0)? {
                Answer::Done { facts, text } => self.report.finish(&facts, &text),
                Answer::Skipped(why) => Err(Refusal::failed(why).into()),
            };
        }

        let mut all = Vec::new();
        let mut lines = Vec::new();
        for (vm, answer) in vms.iter().zip(answers) {
            let (outcome, mut facts, text) = match answer {
                Ok(Answer::Done { facts, text }) => (verb, facts, text),
                Ok(Answer::Skipped(why)) => {
                    ("skipped", json!({ "reason": why }), format!("skipped: {why}"))
                }
                Err(why) => {
                    ("failed", json!({ "reason": why.to_string() }), format!("failed: {why}"))
                }
            };
            let (socket, pid) = match vm {
                Vm::Named(socket) => (socket.to_string_lossy(), None),
                Vm::Found(vm) => (vm.socket.to_string_lossy(), Some(vm.pid)),
            };
            let label = format!("{socket}{}", pid.map(|it| format!(" ({it})")).unwrap_or_default());
            lines.extend(
                text.lines().map(|it| format!("{label}: {it}").replace(char::is_control, " ")),
            );
            facts["socket"] = json!(socket);
            facts["pid"] = json!(pid);
            facts["outcome"] = json!(outcome);
            all.push(facts);
        }
        let count = |outcome: &str| all.iter().filter(|facts| facts["outcome"] == outcome).count();
        let failed = count("failed");
        lines.push(format!(
            "{} {verb}, {} skipped, {failed} failed",
            count(verb),
            count("skipped")
        ));
        let outcome = self.report.finish(&json!({ "vms": all }), &lines.join("\n"));
        match failed {
            0 => outcome,
            _ => Err(Refusal::failed(format!("{failed} of {} VMs failed", all.len())).into()),
        }
    }

    fn find(&self) -> Result<Vec<Vm>, Refusal> {
        if !self.all {
            return Ok(self.api_sock.iter().cloned().map(Vm::Named).collect());
        }
        let failed = |why| Refusal::failed(format!("cannot look for VMs: {why}"));
        let under = self.under.as_ref().map(path::absolute).transpose().map_err(failed)?;
        let mut found = find_vms().map_err(failed)?;
        found.retain(|vm| under.as_ref().is_none_or(|folder| vm.socket.starts_with(folder)));
        match found.is_empty() {
            true => Err(Refusal::failed(
                "no VM with an API socket runs here, as far as this user can see",
            )),
            false => Ok(found.into_iter().map(Vm::Found).collect()),
        }
    }
}

/// The results are in the order of the items.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    let waiting = Mutex::new(items.iter().zip(&mut results));
    let next = || lock(&waiting).next();
    let serve = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    thread::scope(|scope| (0..items.len().min(AT_ONCE)).for_each(|_| _ = scope.spawn(serve)));
    results.into_iter().flatten().collect()
}
