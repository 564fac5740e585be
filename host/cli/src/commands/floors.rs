//! `floors`: shows the host's version floors, and changes them when an operator has to.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Subcommand};
use rekindle_daemon::floors;
use rekindle_disk::config::text_file;
use rekindle_disk::protocol::{Control, Refusal};
use rekindle_format::{ImageName, MAX_VERSION};
use rekindle_sandbox::DaemonHandle;
use rekindle_trust::date;
use serde_json::json;

use crate::args::Host;
use crate::error::CommandResult;
use crate::output::{ReportFormat, table};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Floors {
    #[command(subcommand)]
    pub action: Option<Action>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Subcommand)]
pub enum Action {
    /// Accept the floors in the state folder, and have the configured TPM vouch for them
    Adopt(Adopt),
    /// Set an image's floor, up or down, and forget its channels' sequence numbers; this is logged
    Reset(Reset),
}

#[derive(Args)]
pub struct Adopt {
    /// Even though floors may fall: the TPM was cleared, or the state folder is lost or old
    #[arg(long)]
    pub force: bool,
    /// The password of the TPM's owner, if it has one: text, or hex:DIGITS
    #[arg(long, value_name = "FILE")]
    pub owner_password_file: Option<PathBuf>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
pub struct Reset {
    /// The image
    pub name: ImageName,
    /// The lowest version that may start
    #[arg(long, value_name = "VERSION", value_parser = clap::value_parser!(u64).range(..=MAX_VERSION))]
    pub to: u64,
    /// For the log
    #[arg(long, value_name = "TEXT", default_value = "no reason given")]
    pub reason: String,
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

pub fn floors(args: Floors) -> CommandResult {
    match args.action {
        None => list(&args.host, &args.report),
        Some(Action::Adopt(args)) => adopt(args),
        Some(Action::Reset(args)) => reset(args),
    }
}

fn list(host: &Host, report: &ReportFormat) -> CommandResult {
    let listing = floors::list(&host.config()?)?;
    let mut text = match (&listing.problem, listing.tpm) {
        (Some(_), _) => "these floors are not in force\n",
        (None, true) => "the TPM vouches for these floors\n",
        (None, false) => "these floors are kept in files, and in no TPM\n",
    }
    .to_owned();
    let row = |(key, floor): (&String, &u64)| {
        let (domain, name) = key.split_once('/').unwrap_or(("", key));
        [name.to_owned(), domain.to_owned(), floor.to_string()]
    };
    table(&mut text, ["IMAGE", "DOMAIN", "LOWEST VERSION"], listing.versions.iter().map(row));
    table(&mut text, ["CHANNEL", "DOMAIN", "LOWEST NUMBER"], listing.sequences.iter().map(row));
    let resets = listing.resets.iter().map(|reset| [date(reset.time), reset.to_string()]);
    table(&mut text, ["RESET AT", "WHAT"], resets);
    report.print(&listing, text.trim_end());
    listing.problem.map_or(Ok(ExitCode::SUCCESS), |problem| Err(problem.into()))
}

fn adopt(args: Adopt) -> CommandResult {
    let read = |path: &PathBuf| {
        let password = text_file::read(path).and_then(|text| {
            let text = text.trim_end_matches(['\r', '\n']);
            match text.strip_prefix("hex:") {
                Some(digits) => {
                    hex::decode(digits.trim()).map_err(|_| "it is not hexadecimal".into())
                }
                None => Ok(text.into()),
            }
        });
        password.map_err(|why| Refusal::failed(format!("cannot use the password {path:?}: {why}")))
    };
    let password = args.owner_password_file.as_ref().map(read).transpose()?.unwrap_or_default();
    let changed = floors::adopt(&args.host.config()?, args.force, &password)?;
    have_it_logged(&args.host);
    let text = if changed { "adopted the floors" } else { "the floors are in order already" };
    args.report.finish(&json!({ "changed": changed }), text)
}

fn reset(Reset { name, to, reason, domain, report, host }: Reset) -> CommandResult {
    let before = floors::reset(&host.config()?, domain.as_deref(), &name, to, &reason)?;
    have_it_logged(&host);
    let facts = json!({ "name": name, "before": before, "floor": to });
    report.finish(&facts, &format!("the floor of {name} was {before}, and is now {to}"))
}

/// A daemon logs a reset when it next looks at the floors, as it does for its status.
fn have_it_logged(host: &Host) {
    if let Ok(Some(daemon)) = host.config().map(|config| DaemonHandle::find(&config)) {
        let _ = daemon.call(Control::GetStatus);
    }
}
