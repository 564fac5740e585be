//! `list`, `mirror`, `pin`, `unpin`, `delete` and `prune`: they tend a repository, and need no key.

use std::path::PathBuf;

use clap::Args;
use rekindle_disk::config::{ByteSize, Period};
use rekindle_disk::protocol::Refusal;
use rekindle_format::{ImageName, Selector};
use rekindle_repo::{
    Activity, Inventory, KeepReason, ListedRelease, MirrorOptions, OriginOptions, PruneOptions,
    PruneReport, Repository,
};
use rekindle_trust::date;
use serde_json::json;

use crate::args::{release, selection};
use crate::error::CommandResult;
use crate::output::{Progress, ReportFormat, columns, note, warn};

#[derive(Args)]
pub struct RepositoryArgs {
    /// The repository: a folder, s3://BUCKET/PREFIX or oci://HOST/PATH
    #[arg(long, value_name = "DIR|URL")]
    pub repo: PathBuf,
    /// Certificates to trust, beside the system's; may be repeated
    #[arg(long = "ca-cert", value_name = "FILE")]
    pub ca_certs: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Selection {
    /// The images [default: all]
    #[arg(value_name = "NAME")]
    pub names: Vec<ImageName>,
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Mirror {
    /// The repository to copy from
    #[arg(long, value_name = "DIR|URL")]
    pub from: PathBuf,
    /// Also read all that the copy has, and replace what is damaged
    #[arg(long)]
    pub verify: bool,
    #[command(flatten)]
    pub to: Selection,
}

#[derive(Args)]
pub struct Pin {
    #[arg(value_name = "NAME:VERSION", value_parser = release)]
    pub release: (ImageName, u64),
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Delete {
    /// NAME alone is all of the image, with its channels
    #[arg(value_name = "NAME[:CHANNEL|:VERSION]", value_parser = selection)]
    pub what: (ImageName, Option<Selector>),
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Prune {
    #[command(flatten)]
    pub images: Selection,
    /// Keep a release this long after it left its last channel, for the VMs that still run it
    #[arg(long, value_name = "PERIOD", default_value = "7d")]
    pub keep_retired: Period,
    /// Say what would go, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl RepositoryArgs {
    pub fn access(&self) -> OriginOptions {
        OriginOptions { ca_certs: self.ca_certs.clone(), credentials: None }
    }

    fn open(&self) -> Result<Repository, Refusal> {
        Repository::new(&self.repo, &self.access()).map_err(Refusal::failed)
    }
}

pub fn list(args: Selection) -> CommandResult {
    let repository = args.repository.open()?;
    let names = repository.images(&args.names).map_err(Refusal::failed)?;
    let images: Result<Vec<_>, _> = names.iter().map(|name| repository.inventory(name)).collect();
    let images = images.map_err(Refusal::failed)?;
    let text =
        if images.is_empty() { format!("{repository} holds no image") } else { table(&images) };
    args.report.finish(&json!({ "images": images }), &text)
}

pub fn mirror(Mirror { from, verify, to: args }: Mirror) -> CommandResult {
    let from = Repository::new(from, &args.repository.access()).map_err(Refusal::failed)?;
    let to = args.repository.open()?;
    let options = MirrorOptions { verify };
    let done = rekindle_repo::mirror(&from, &to, &args.names, options, show_progress());
    let done = done.map_err(Refusal::failed)?;
    warn(&done.warnings);
    let changes = [("copied", &done.releases), ("pointed", &done.channels), ("pinned", &done.pins)];
    let lines = changes.iter().filter(|(_, what)| !what.is_empty());
    let mut lines: Vec<_> =
        lines.map(|(verb, what)| format!("{verb} {}", what.join(", "))).collect();
    let state = if done.failures.is_empty() { "up to date" } else { "incomplete" };
    let verified = verify.then(|| format!(", {} verified", ByteSize(done.verified_bytes)));
    let copied = ByteSize(done.copied_bytes);
    lines.push(format!("{to} is {state}; {copied} copied{}", verified.unwrap_or_default()));
    let status = args.report.finish(&done, &lines.join("\n"));
    let mut failures =
        done.failures.iter().map(|it| format!("cannot mirror {}: {}", it.what, it.why));
    let Some(last) = failures.next_back() else { return status };
    failures.for_each(|failure| note(&format!("rekindle: {failure}")));
    Err(Refusal::failed(last).into())
}

pub fn pin(args: Pin, pinned: bool) -> CommandResult {
    let repository = args.repository.open()?;
    let (name, version) = args.release;
    let change = || {
        // Taking the lock creates files, which a mistyped name should not leave behind.
        repository.images(std::slice::from_ref(&name))?;
        repository
            .lock(&name, || show_progress()(Activity::Waiting(&name)))?
            .set_pinned(version, pinned)
    };
    let changed = change().map_err(Refusal::failed)?;
    let state = match (pinned, changed) {
        (true, true) => "is now pinned",
        (true, false) => "is pinned already",
        (false, true) => "is no longer pinned",
        (false, false) => "was not pinned",
    };
    let facts = json!({ "name": name, "version": version, "pinned": pinned, "changed": changed });
    args.report.finish(&facts, &format!("{name}:{version} {state}"))
}

pub fn delete(args: Delete) -> CommandResult {
    let repository = args.repository.open()?;
    let (name, selector) = args.what;
    let done = rekindle_repo::delete(&repository, &name, selector.as_ref(), show_progress());
    let done = done.map_err(Refusal::failed)?;
    let channels = done.channels.iter().map(|channel| format!("{name}:{channel}"));
    let versions = done.versions.iter().map(|version| format!("{name}:{version}"));
    let deleted = Vec::from_iter(channels.chain(versions)).join(", ");
    let mut text = format!("deleted {deleted}; `rekindle prune` frees the space");
    if let Some((last, others)) = done.shared_with.split_last() {
        let more =
            if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        text += &format!(
            ", except for the packs shared with {last}{more}, which stay whole\n\
             To be rid of a secret, publish with --no-base and delete those releases too."
        );
    }
    args.report.finish(&done, &text)
}

pub fn prune(Prune { images: args, keep_retired, dry_run }: Prune) -> CommandResult {
    let repository = args.repository.open()?;
    let options = PruneOptions { keep_retired: keep_retired.0, dry_run };
    let done = rekindle_repo::prune(&repository, &args.names, options, show_progress());
    let done = done.map_err(Refusal::failed)?;
    let mut lines: Vec<_> = done.iter().flat_map(|image| verdicts(image, dry_run)).collect();
    let freed = done.iter().fold(0, |sum: u64, image| sum.saturating_add(image.freed_bytes));
    let verb = match dry_run {
        true => "would be freed",
        false if done.iter().any(|image| image.awaits_collection) => {
            "will be freed when the registry collects its garbage"
        }
        false => "freed",
    };
    lines.push(format!("{} {verb}", ByteSize(freed)));
    args.report.finish(&json!({ "dry_run": dry_run, "images": done }), &lines.join("\n"))
}

fn show_progress() -> impl FnMut(Activity) {
    let mut progress = None;
    move |activity| match activity {
        Activity::Waiting(name) => note(&format!("waiting for another writer of {name}")),
        Activity::Copying { name, version, done, total }
        | Activity::Verifying { name, version, done, total } => {
            let is_copying = matches!(activity, Activity::Copying { .. });
            let what =
                format!("{} {name}:{version}", if is_copying { "copying" } else { "verifying" });
            progress.get_or_insert_with(Progress::new).show(&what, done, total);
        }
    }
}

fn verdicts(image: &PruneReport, dry_run: bool) -> impl Iterator<Item = String> {
    let kept = image.kept.iter().map(|kept| {
        let why = match kept.why {
            KeepReason::Channel => "a channel points to it",
            KeepReason::Pin => "it is pinned",
            KeepReason::Newest => "it is the newest",
            KeepReason::Base => "another release is built on it",
            KeepReason::RecentlyRetired => "it was in use recently",
        };
        format!("{}:{} stays: {why}", image.name, kept.version)
    });
    let verb = if dry_run { "would be removed" } else { "was removed" };
    image.removed.iter().map(move |version| format!("{}:{version} {verb}", image.name)).chain(kept)
}

fn table(images: &[Inventory]) -> String {
    let rows = images.iter().flat_map(|Inventory { name, releases, .. }| {
        releases.iter().map(move |release| {
            [
                format!("{name}:{}", release.version),
                release.size.map(|size| ByteSize(size).to_string()).unwrap_or_default(),
                ByteSize(release.added_bytes).to_string(),
                release.root_hash.map(|hash| format!("{hash:.12}")).unwrap_or_default(),
                state(release),
            ]
        })
    });
    columns(["RELEASE", "SIZE", "PACKED", "ROOT HASH", "STATE"], rows)
}

fn state(release: &ListedRelease) -> String {
    let mut words: Vec<_> = release.channels.iter().map(ToString::to_string).collect();
    words.extend(release.pinned.then(|| "pinned".to_owned()));
    words.extend(release.retired.map(|time| format!("retired {}", date(time))));
    words.extend(release.expires.map(|time| format!("expires {}", date(time))));
    words.extend(release.base.as_ref().map(|base| format!("built on {base}")));
    words.extend(release.parent.as_ref().map(|parent| format!("shares with {parent}")));
    words.extend(release.encrypted.then(|| "encrypted".to_owned()));
    words.join(", ")
}
