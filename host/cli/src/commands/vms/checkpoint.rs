//! `checkpoint` and `fork`.

use std::io;
use std::process::ExitCode;

use clap::Args;
use rekindle_disk::config::ByteSize;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{ImageName, Labels};
use rekindle_sandbox::{CheckpointBody, ForkBody, ForkOrder, MAX_FORKS, Name, read_recipients};

use crate::args::Registered;
use crate::commands::publisher::{Secrecy, Signing, label, packed, show_progress};
use crate::commands::run::detached;
use crate::error::{CommandResult, Error};
use crate::output::{ReportFormat, warn};

#[derive(Args)]
pub struct Checkpoint {
    vm: Name,
    /// The name that `run` resumes it by
    #[arg(long)]
    name: ImageName,
    #[command(flatten)]
    signing: Signing,
    #[command(flatten)]
    secrecy: Secrecy,
    /// A note that `inspect` shows; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Keep the guest paused, and end the VM once the checkpoint is published
    #[arg(long)]
    stop: bool,
    #[command(flatten)]
    host: Registered,
    #[command(flatten)]
    report: ReportFormat,
}

#[derive(Args)]
pub struct Fork {
    vm: Name,
    /// How many copies to make
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_FORKS)))]
    count: u32,
    /// The name of a single copy [default: the VM's, with a random end]
    #[arg(long)]
    name: Option<Name>,
    #[command(flatten)]
    host: Registered,
    #[command(flatten)]
    report: ReportFormat,
}

pub fn checkpoint(args: Checkpoint) -> CommandResult {
    let Signing { key, repository, channel } = args.signing;
    read_recipients(&args.secrecy.encrypt_to).map_err(Error::Usage)?;
    let body = CheckpointBody {
        name: args.name,
        key: key.key,
        sign_command: key.sign_command,
        repo: repository.repo,
        ca_certs: repository.ca_certs,
        channel,
        labels: Labels(args.labels.into_iter().collect()),
        encrypt_to: args.secrecy.encrypt_to,
        plaintext: args.secrecy.plaintext,
        stop: args.stop,
    };
    let done = args.host.registry()?.find(&args.vm)?.checkpoint(&body, show_progress())?;
    let release = &done.release;
    warn(&release.warnings);
    let guest = match done.stopped {
        true => format!("{} has ended", args.vm),
        false => format!("{} was paused for {:.1} ms", args.vm, done.pause_us as f64 / 1e3),
    };
    let text = format!(
        "published {}:{} as {}: {} changed, packed to {}\n{guest}",
        release.name,
        release.version,
        release.channel,
        ByteSize(done.changed_bytes),
        packed(release),
    );
    args.report.finish(&done, &text)
}

pub fn fork(Fork { vm, count, name, host, report }: Fork) -> CommandResult {
    if detached::is_keeper() {
        return keep_copy(serde_json::from_reader(io::stdin()).map_err(Refusal::failed)?);
    }
    let registry = host.registry()?;
    let body = ForkBody { count: Some(count), name };
    let copies = registry.find(&vm)?.fork(&body, &registry, &detached::keeper_command)?;
    let names = Vec::from_iter(copies.iter().map(|copy| copy.name.as_str()));
    report.print(&serde_json::json!({ "vms": copies }), &names.join("\n"));
    Ok(ExitCode::SUCCESS)
}

pub fn keep_copy(order: ForkOrder) -> CommandResult {
    let (host, listing, config) = order.config()?;
    detached::keep(&host, listing, config)
}
