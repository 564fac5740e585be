//! `ps`.

use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use rekindle_sandbox::{State, VmInfo};
use serde_json::json;

use crate::args::Host;
use crate::error::CommandResult;
use crate::output::{ReportFormat, columns, say};

const COMMAND_WIDTH: usize = 30;

#[derive(Args)]
pub struct Ps {
    /// Also show those that were stopped
    #[arg(long, short)]
    all: bool,
    /// Print only the names
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    report: ReportFormat,
    #[command(flatten)]
    host: Host,
}

pub fn ps(args: Ps) -> CommandResult {
    let mut vms = args.host.registry()?.list()?;
    vms.retain(|vm| args.all || vm.state != State::Stopped);
    if args.quiet {
        vms.iter().for_each(|vm| say(vm.name.as_str()));
        return Ok(ExitCode::SUCCESS);
    }
    let text = columns(["NAME", "IMAGE", "STATE", "AGE", "PORTS", "COMMAND"], vms.iter().map(row));
    args.report.finish(&json!({ "vms": vms }), &text)
}

fn row(vm: &VmInfo) -> [String; 6] {
    let state = json!(vm.state).as_str().unwrap_or_default().to_owned();
    let state = state + &vm.exit_status.map(|status| format!(" ({status})")).unwrap_or_default();
    let started = UNIX_EPOCH.checked_add(Duration::from_secs(vm.started_at));
    let seconds = started.and_then(|at| at.elapsed().ok()).unwrap_or_default().as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, 's'));
    let ports = Vec::from_iter(vm.ports.iter().map(ToString::to_string)).join(", ");
    let mut command = vm.command.join(" ");
    if let Some((end, _)) = command.char_indices().nth(COMMAND_WIDTH) {
        command.replace_range(end.., "…");
    }
    [
        vm.name.to_string(),
        vm.image.clone(),
        state,
        format!("{}{unit}", seconds / length),
        ports,
        command,
    ]
}
