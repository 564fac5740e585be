//! `status`, `reload`, `remove` and `grant`: what an operator asks of the host's daemon.

use std::path::{Path, PathBuf};

use clap::Args;
use rekindle_disk::config::ByteSize;
use rekindle_disk::protocol::{
    Control, DiskStatus, HealingPass, HostStatus, Refusal, ReleaseName, Removal, StagingState,
    StagingStatus, client,
};
use rekindle_format::{ChannelName, ImageName, Selector};
use rekindle_sandbox::DaemonHandle;
use rekindle_trust::date;
use serde::Serialize;

use crate::args::{Host, selection};
use crate::error::CommandResult;
use crate::output::{ReportFormat, note, table};

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
pub struct Remove {
    /// Every version, or one
    #[arg(value_name = "NAME[:VERSION]", value_parser = releases)]
    pub releases: (ImageName, Option<u64>),
    /// Even if a kept overlay needs it
    #[arg(long)]
    pub force: bool,
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
pub struct Grant {
    /// The images that the socket serves
    #[arg(value_name = "NAME", required = true)]
    pub images: Vec<ImageName>,
    /// The socket to make; deleting it ends the grant
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// The user who may connect, beside root and the daemon's own
    #[arg(long)]
    pub uid: Option<u32>,
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Serialize)]
struct StatusReport<'a> {
    /// `None` if no daemon runs.
    daemon: Option<&'a Path>,
    #[serde(flatten)]
    status: &'a HostStatus,
}

pub fn status(args: Status) -> CommandResult {
    let daemon = DaemonHandle::find_or_start(&args.host.config()?)?;
    let Control::Status(status) = daemon.call(Control::GetStatus)? else {
        return Err(client::nonsense().into());
    };
    let report =
        StatusReport { daemon: (!daemon.is_private()).then(|| daemon.socket()), status: &status };
    args.report.finish(&report, describe(&report).trim_end())
}

pub fn reload(args: Status) -> CommandResult {
    let daemon = running_daemon(&args.host, "other commands read the configuration themselves")?;
    let Control::Reloaded(reloaded) = daemon.call(Control::Reload)? else {
        return Err(client::nonsense().into());
    };
    for setting in &reloaded.needs_restart {
        note(&format!("warning: `{setting}` has changed, and takes effect only at a restart"));
    }
    let mut text = "reloaded\n".to_owned();
    revoked(&mut text, &reloaded.revoked);
    args.report.finish(&reloaded, text.trim_end())
}

pub fn remove(args: Remove) -> CommandResult {
    let (name, version) = args.releases;
    let removal = Control::Remove(Removal {
        name: name.clone(),
        version,
        domain: args.domain,
        force: args.force,
    });
    let Control::Removed(removed) = args.host.daemon()?.call(removal)? else {
        return Err(client::nonsense().into());
    };
    let releases: Vec<_> =
        removed.versions.iter().map(|version| format!("{name}:{version}")).collect();
    let freed = ByteSize(removed.freed_bytes);
    args.report.finish(&removed, &format!("removed {}, and freed {freed}", releases.join(", ")))
}

pub fn grant(args: Grant) -> CommandResult {
    let daemon = running_daemon(&args.host, "a granted socket is one of its own")?;
    let socket = std::path::absolute(&args.socket).unwrap_or(args.socket);
    let grant = rekindle_disk::protocol::Grant {
        socket,
        images: args.images,
        domain: args.domain,
        uid: args.uid,
    };
    daemon.call(Control::Grant(grant.clone()))?;
    args.report.finish(&grant, &format!("listening on {}", grant.socket.display()))
}

fn running_daemon(host: &Host, advice: &str) -> Result<DaemonHandle, Refusal> {
    let config = host.config()?;
    DaemonHandle::find(&config).ok_or_else(|| {
        let socket = config.socket();
        Refusal::failed(format!(
            "no daemon listens on {}; start `rekindle daemon` ({advice})",
            socket.display()
        ))
    })
}

fn releases(text: &str) -> Result<(ImageName, Option<u64>), String> {
    match selection(text)? {
        (name, Some(Selector::Version(version))) => Ok((name, Some(version))),
        (name, None) => Ok((name, None)),
        _ => Err("name an image or a version, not a channel".to_owned()),
    }
}

fn describe(&StatusReport { daemon, status }: &StatusReport) -> String {
    let HostStatus { images, disks, staging, grants, cache, pool, origins, keys, floors, .. } =
        status;
    let daemon = daemon
        .map_or("not running".to_owned(), |socket| format!("listening on {}", socket.display()));
    let limit =
        cache.limit_bytes.map(|limit| format!(" of {}", ByteSize(limit))).unwrap_or_default();
    let used = ByteSize(cache.used_bytes);
    let room = ByteSize(cache.room_bytes);
    let mut text = format!("daemon  {daemon}\ncache   {used}{limit} used, {room} of room\n");
    if pool.used_bytes > 0 {
        let [used, limit] = [pool.used_bytes, pool.limit_bytes].map(ByteSize);
        text += &format!("pool    {used} of {limit} used\n");
    }
    if let Some(problem) = &floors.problem {
        text += &format!("floors  {problem}\n");
    }
    revoked(&mut text, disks);
    let rows = images.iter().map(|image| {
        let mut state = (if image.whole { "whole" } else { "partial" }).to_owned();
        if let Some(overlay) = image.overlays.first() {
            state += &format!("; kept for {}", overlay.display());
        }
        if let Some(why) = &image.revoked {
            state += &format!("; {why}");
        } else if let Some(expires) = image.expires.filter(|_| image.expiring) {
            state += &format!("; expires at {}", date(expires));
        }
        let channels: Vec<_> = image.channels.iter().map(ChannelName::as_str).collect();
        let [size, stored] =
            [image.size, image.stored_bytes].map(|bytes| ByteSize(bytes).to_string());
        let domain = format!("{:.20}", image.release.domain);
        [name(&image.release), domain, channels.join(" "), size, stored, state]
    });
    table(&mut text, ["IMAGE", "DOMAIN", "CHANNELS", "SIZE", "STORED", "STATE"], rows);
    let rows = staging.iter().map(|job| {
        let channel = job.channel.as_ref().map(ChannelName::to_string).unwrap_or_default();
        [name(&job.release), channel, progress(job)]
    });
    table(&mut text, ["STAGING", "CHANNEL", "STATE"], rows);
    let rows = keys.iter().filter(|key| key.expiring).map(|key| {
        [
            format!("{:.16}", key.key),
            format!("{:.20}", key.domain),
            key.expires.map(date).unwrap_or_default(),
        ]
    });
    table(&mut text, ["EXPIRING KEY", "DOMAIN", "EXPIRY"], rows);
    let rows = disks.iter().map(|disk| {
        let fetched = ByteSize(disk.traffic.fetched_bytes).to_string();
        [
            name(&disk.release),
            disk.drives.len().to_string(),
            healing(disk),
            fetched,
            disk.disk.display().to_string(),
        ]
    });
    table(&mut text, ["IN USE", "DRIVES", "HEALER", "FETCHED", "DISK FILE"], rows);
    let rows = origins.iter().map(|origin| {
        let health = match &origin.away {
            Some(why) => format!("away: {why}"),
            None => (if origin.requests == 0 { "not asked yet" } else { "answers" }).to_owned(),
        };
        let requests = format!("{} ({} failed)", origin.requests, origin.failed_requests);
        [origin.origin.clone(), requests, ByteSize(origin.received_bytes).to_string(), health]
    });
    table(&mut text, ["ORIGIN", "REQUESTS", "RECEIVED", "HEALTH"], rows);
    let rows = grants.iter().map(|grant| {
        let images: Vec<_> = grant.images.iter().map(ImageName::as_str).collect();
        [grant.socket.display().to_string(), images.join(" ")]
    });
    table(&mut text, ["GRANTED SOCKET", "IMAGES"], rows);
    text
}

fn name(release: &ReleaseName) -> String {
    format!("{}:{}", release.name, release.version)
}

fn revoked(text: &mut String, disks: &[DiskStatus]) {
    let rows = disks.iter().filter(|disk| disk.runs_revoked()).map(|disk| {
        let processes: Vec<_> = disk.drives.iter().map(i32::to_string).collect();
        let domain = format!("{:.20}", disk.release.domain);
        [name(&disk.release), domain, processes.join(" "), disk.revoked.clone().unwrap_or_default()]
    });
    table(text, ["REVOKED", "DOMAIN", "PROCESSES", "WHY"], rows);
}

fn progress(job: &StagingStatus) -> String {
    match (job.state, job.error.as_ref().or(job.waiting_for.as_ref())) {
        (StagingState::Queued, _) => "queued".to_owned(),
        (StagingState::Staged, _) => "staged".to_owned(),
        (StagingState::Failed, why) => format!("failed: {}", why.map_or("", String::as_str)),
        (StagingState::Fetching, Some(why)) => format!("waiting: {why}"),
        (StagingState::Fetching, None) => {
            format!("{} blocks done, {} known to be left", job.repaired_blocks, job.wrong_blocks)
        }
    }
}

fn healing(disk: &DiskStatus) -> String {
    match disk.healing {
        None => "idle".to_owned(),
        Some(HealingPass::Checking { percent }) => format!("checking {percent}%"),
        Some(HealingPass::Fetching { percent }) => format!("fetching {percent}%"),
        Some(HealingPass::Copying { percent }) => format!("copying {percent}%"),
        Some(HealingPass::Whole) => "done".to_owned(),
    }
}
