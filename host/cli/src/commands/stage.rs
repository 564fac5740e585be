//! `stage`: has the daemon fetch a release while VMs go on with the one before.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::protocol::{Refusal, StagingState, StagingStatus};
use rekindle_format::BLOCK_BYTES;

use crate::args::Image;
use crate::error::CommandResult;
use crate::output::{Progress, ReportFormat};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Stage {
    /// Return only when the release is whole, as it does anyway where no daemon runs
    #[arg(long)]
    pub wait: bool,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub image: Image,
}

pub fn stage(args: Stage) -> CommandResult {
    let spec = args.image.spec(None)?;
    let daemon = args.image.host.daemon()?;
    let mut job = rekindle_disk::drive::stage(&spec, daemon.socket())?;
    if args.wait || daemon.is_private() {
        job = wait(job, &spec, daemon.socket())?;
    }
    let release = format!("{}:{}", job.release.name, job.release.version);
    let text = match job.state {
        StagingState::Staged => format!("{release} is staged"),
        _ => format!("the daemon is staging {release}; `rekindle status` shows how far it is"),
    };
    args.report.finish(&job, &text)
}

fn wait(mut job: StagingStatus, spec: &ImageSpec, socket: &Path) -> Result<StagingStatus, Refusal> {
    let mut progress = Progress::new();
    while job.state != StagingState::Staged {
        if let Some(error) = job.error {
            return Err(Refusal::failed(error));
        }
        let what = if job.waiting_for.is_some() { "waiting for an origin" } else { "healing" };
        let done = job.repaired_blocks * BLOCK_BYTES;
        progress.show(what, done, done + job.wrong_blocks * BLOCK_BYTES);
        std::thread::sleep(POLL_INTERVAL);
        let is_same = |other: &StagingStatus| {
            (&other.release, &other.channel, &other.disk) == (&job.release, &job.channel, &job.disk)
        };
        // A daemon that was restarted has forgotten the job.
        let found = rekindle_disk::drive::staging(socket)?.into_iter().find(is_same);
        job = found.map_or_else(|| rekindle_disk::drive::stage(spec, socket), Ok)?;
    }
    Ok(job)
}
