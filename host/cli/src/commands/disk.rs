//! `heal`, `check` and `export`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgGroup, Args};
use rekindle_disk::config::ByteSize;
use rekindle_disk::drive::{Target, export};
use rekindle_disk::protocol::{HealState, HealStatus, Opened, Traffic};
use rekindle_format::BLOCK_BYTES;
use serde::Serialize;

use crate::allocator;
use crate::args::Image;
use crate::error::CommandResult;
use crate::output::{Progress, ReportFormat};

const DAMAGE_FOUND: u8 = 3;

#[derive(Args)]
pub struct Heal {
    /// The most to repair in a second
    #[arg(long, value_name = "SIZE")]
    pub heal_rate: Option<ByteSize>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Args)]
#[command(group = ArgGroup::new("output").required(true))]
pub struct Export {
    /// Write a hash file for veritysetup, and print the root hash
    #[arg(long, value_name = "FILE", group = "output")]
    pub verity: Option<PathBuf>,
    /// Write a sparse raw disk
    #[arg(long, value_name = "FILE", group = "output")]
    pub raw: Option<PathBuf>,
    /// Include this overlay's writes in the raw disk, even if its release is below the floor
    #[arg(long, value_name = "FILE", conflicts_with = "verity")]
    pub overlay: Option<PathBuf>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub image: Image,
}

#[derive(Serialize)]
struct HealReport<'a> {
    #[serde(flatten)]
    release: &'a Opened,
    total_blocks: u64,
    repaired_blocks: u64,
    #[serde(flatten)]
    traffic: Traffic,
}

#[derive(Serialize)]
struct CheckReport<'a> {
    #[serde(flatten)]
    release: &'a Opened,
    sound: bool,
    total_blocks: u64,
    wrong_blocks: u64,
    wrong_size: bool,
}

pub fn heal(args: Heal) -> CommandResult {
    allocator::keep_heaps_small();
    let spec = args.image.spec(args.heal_rate)?;
    let daemon = args.image.host.daemon()?;
    let target = Target::new(&spec, daemon.socket(), true);
    let healed =
        rekindle_disk::drive::heal(&target, spec.heal_rate.map(|rate| rate.0), show_progress())?;
    let report = HealReport {
        release: &healed.opened,
        total_blocks: healed.total_blocks,
        repaired_blocks: healed.repaired_blocks,
        traffic: healed.traffic,
    };
    let text = format!(
        "{} is whole: repaired {} of {} blocks, fetched {}",
        subject(report.release),
        report.repaired_blocks,
        report.total_blocks,
        ByteSize(report.traffic.fetched_bytes),
    );
    args.report.finish(&report, &text)
}

pub fn check(args: Check) -> CommandResult {
    let spec = args.image.spec(None)?;
    let daemon = args.image.host.daemon()?;
    let checked =
        rekindle_disk::drive::check(&Target::new(&spec, daemon.socket(), true), show_progress())?;
    let total_blocks = checked.total_blocks;
    let wrong_blocks = checked.wrong_blocks;
    let wrong_size = checked.wrong_size;
    let release = &checked.opened;
    let sound = wrong_blocks == 0 && !wrong_size;
    let verdict = match (sound, wrong_size) {
        (true, _) => format!("is sound: all {total_blocks} blocks are right"),
        _ if !release.disk.exists() => "is absent".to_owned(),
        (_, false) => format!("is damaged: {wrong_blocks} of {total_blocks} blocks are wrong"),
        (_, true) => format!(
            "is damaged: it has the wrong size, and {wrong_blocks} of {total_blocks} blocks are wrong"
        ),
    };
    let report = CheckReport { release, sound, total_blocks, wrong_blocks, wrong_size };
    args.report.print(&report, &format!("{} {verdict}", subject(release)));
    Ok(if sound { ExitCode::SUCCESS } else { DAMAGE_FOUND.into() })
}

pub fn export(args: Export) -> CommandResult {
    let spec = args.image.spec(None)?;
    let daemon = args.image.host.daemon()?;
    let target = Target::new(&spec, daemon.socket(), true);
    let mut progress = Progress::new();
    let show = move |done, total| progress.show("exporting", done, total);
    if let Some(path) = &args.verity {
        let release = export::verity(&target, path, show)?;
        args.report.print(&release, &release.root_hash.to_string());
    } else if let Some(path) = &args.raw {
        let release = export::raw(&target, args.overlay.as_deref(), path, show)?;
        let text = format!("wrote {} from {}:{}", path.display(), release.name, release.version);
        args.report.print(&release, &text);
    }
    Ok(ExitCode::SUCCESS)
}

fn subject(release: &Opened) -> String {
    format!("{}:{} in {}", release.name, release.version, release.disk.display())
}

fn show_progress() -> impl FnMut(&HealStatus) {
    let mut progress = Progress::new();
    move |status| {
        let (what, done, total) = match status.state {
            HealState::Standby => ("another process is healing this disk", 0, 0),
            HealState::Checking => ("checking", status.checked_blocks, status.total_blocks),
            _ => ("healing", status.repaired_blocks, status.repaired_blocks + status.wrong_blocks),
        };
        let what = if status.waiting_for.is_some() { "waiting for an origin" } else { what };
        progress.show(what, done * BLOCK_BYTES, total * BLOCK_BYTES);
    }
}
