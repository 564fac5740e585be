//! `status`, `warm`, `remove` and `grant`: what an operator asks of the host's daemon.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use rekindle_drive::{COMMAND_PATIENCE, Target};
use rekindle_format::{ImageName, ImageRef, Selector};
use rekindle_proto::{
    ByteSize, Control, DiskStatus, HealingPass, HostStatus, Refusal, ReleaseName, Removal, client,
};
use serde::Serialize;

use super::{Outcome, Service, validated};
use crate::args::{Host, Image, Report};

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
pub struct Warm {
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
pub struct Remove {
    /// Every version, or one
    #[arg(value_name = "NAME[:VERSION]", value_parser = releases)]
    pub releases: (ImageName, Option<u64>),
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    #[command(flatten)]
    pub report: Report,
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
    pub report: Report,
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

pub fn status(args: Status) -> Outcome {
    let service = args.host.running_daemon()?.map_or_else(|| args.host.service(), Ok)?;
    let Control::Status(status) = service.ask(Control::GetStatus)? else {
        return Err(client::nonsense());
    };
    let report = StatusReport {
        daemon: service.private.is_none().then_some(&service.socket),
        status: &status,
    };
    args.report.print(&report, describe(&report).trim_end());
    Ok(ExitCode::SUCCESS)
}

pub fn warm(args: Warm) -> Outcome {
    let spec = validated(args.image.spec(), true);
    let service = args.image.host.required_daemon("`rekindle heal` needs none")?;
    let request = Target::new(&spec, &service.socket, true).request;
    let patience = request.patience.0;
    let (Control::Opened(release), _) =
        client::call(&service.socket, &Control::Warm(request), patience)?
    else {
        return Err(client::nonsense());
    };
    let text = format!(
        "the daemon is warming {}:{}; `rekindle status` shows how far it is",
        release.name, release.version
    );
    args.report.print(&release, &text);
    Ok(ExitCode::SUCCESS)
}

pub fn remove(args: Remove) -> Outcome {
    let (name, version) = args.releases;
    let removal = Control::Remove(Removal { name: name.clone(), version, domain: args.domain });
    let Control::Removed(removed) = args.host.service()?.ask(removal)? else {
        return Err(client::nonsense());
    };
    let releases: Vec<_> =
        removed.versions.iter().map(|version| format!("{name}:{version}")).collect();
    args.report.print(
        &removed,
        &format!("removed {}, and freed {}", releases.join(", "), ByteSize(removed.freed_bytes)),
    );
    Ok(ExitCode::SUCCESS)
}

pub fn grant(args: Grant) -> Outcome {
    let service = args.host.required_daemon("a granted socket is one of its own")?;
    let socket = std::path::absolute(&args.socket).unwrap_or(args.socket);
    let grant =
        rekindle_proto::Grant { socket, images: args.images, domain: args.domain, uid: args.uid };
    service.ask(Control::Grant(grant.clone()))?;
    args.report.print(&grant, &format!("listening on {}", grant.socket.display()));
    Ok(ExitCode::SUCCESS)
}

impl Host {
    fn required_daemon(&self, advice: &str) -> Result<Service, Refusal> {
        let socket = self.config()?.socket();
        let why = || {
            format!("no daemon listens on {}; start `rekindle daemon` ({advice})", socket.display())
        };
        self.running_daemon()?.ok_or_else(|| Refusal::failed(why()))
    }
}

impl Service {
    fn ask(&self, request: Control) -> Result<Control, Refusal> {
        client::call(&self.socket, &request, COMMAND_PATIENCE).map(|(reply, _)| reply)
    }
}

fn releases(text: &str) -> Result<(ImageName, Option<u64>), String> {
    match text.parse().map_err(|why| format!("{why}"))? {
        ImageRef { name, selector: Selector::Version(version) } => Ok((name, Some(version))),
        ImageRef { name, .. } if !text.contains(':') => Ok((name, None)),
        _ => Err("name an image or a version, not a channel".to_owned()),
    }
}

fn describe(&StatusReport { daemon, status }: &StatusReport) -> String {
    let HostStatus { images, disks, warming, grants, cache, origins, .. } = status;
    let daemon = daemon
        .map_or("not running".to_owned(), |socket| format!("listening on {}", socket.display()));
    let limit =
        cache.limit_bytes.map(|limit| format!(" of {}", ByteSize(limit))).unwrap_or_default();
    let (used, room) = (ByteSize(cache.used_bytes), ByteSize(cache.room_bytes));
    let mut text = format!("daemon  {daemon}\ncache   {used}{limit} used, {room} of room\n");
    let name = |release: &ReleaseName| format!("{}:{}", release.name, release.version);
    let rows = images.iter().map(|image| {
        let job = warming.iter().find(|job| job.release == image.release).map(|job| &job.error);
        let state = match job {
            Some(Some(error)) => format!("warming failed: {error}"),
            Some(None) => "warming".to_owned(),
            None => (if image.whole { "whole" } else { "partial" }).to_owned(),
        };
        let [size, stored] =
            [image.size, image.stored_bytes].map(|bytes| ByteSize(bytes).to_string());
        [name(&image.release), format!("{:.20}", image.release.domain), size, stored, state]
    });
    table(&mut text, ["IMAGE", "DOMAIN", "SIZE", "STORED", "STATE"], rows);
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

fn healing(disk: &DiskStatus) -> String {
    match disk.healing {
        None => "idle".to_owned(),
        Some(HealingPass::Checking { percent }) => format!("checking {percent}%"),
        Some(HealingPass::Fetching { percent }) => format!("fetching {percent}%"),
        Some(HealingPass::Copying { percent }) => format!("copying {percent}%"),
        Some(HealingPass::Whole) => "done".to_owned(),
    }
}

/// Adds nothing if there are no rows.
fn table<const N: usize>(
    text: &mut String,
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let rows: Vec<_> = std::iter::once(head.map(str::to_owned)).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in rows.iter().filter(|_| rows.len() > 1) {
        text.push_str(if *row == rows[0] { "\n" } else { "" });
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        let _ = writeln!(text, "{}", cells.join("  ").trim_end().replace(char::is_control, " "));
    }
}
