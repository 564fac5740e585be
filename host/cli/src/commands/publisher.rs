//! `keygen`, `publish`, `promote` and `sign`.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use clap::Args;
use rekindle_build::{
    BaseChoice, BootOptions, FreeBlocks, Progress as Step, PromoteOptions, PublishOptions,
    PublishReport, SignOptions, Signer,
};
use rekindle_daemon::read_identities;
use rekindle_disk::config::{ByteSize, Period};
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Boot, ChannelName, DISK_STREAM, ImageName, Labels, Selector};
use rekindle_sandbox::{
    GuestFile, Installation, is_overlay, publish_overlay, read_public_key, read_recipients,
    read_signer, refusal_of,
};

use super::repository::RepositoryArgs;
use crate::args::{release, selection};
use crate::error::{CommandResult, Error};
use crate::output::{Progress, ReportFormat, note, warn};

#[derive(Args)]
pub struct Keygen {
    /// The secret key; the public one goes to PATH.pub
    pub path: PathBuf,
    /// Replace those files if they exist. The old key is lost
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Key {
    /// The secret key; with --sign-command, the public one
    #[arg(long, value_name = "PATH")]
    pub key: PathBuf,
    /// A shell command that reads a message and prints its Ed25519 signature: raw, hexadecimal or Base64
    #[arg(long, value_name = "COMMAND")]
    pub sign_command: Option<String>,
}

impl Key {
    pub fn signer(&self) -> Result<Signer, Refusal> {
        read_signer(&self.key, self.sign_command.clone())
    }
}

#[derive(Args)]
pub struct Signing {
    #[command(flatten)]
    pub key: Key,
    #[command(flatten)]
    pub repository: RepositoryArgs,
    /// The channel to point
    #[arg(long, default_value_t)]
    pub channel: ChannelName,
}

#[derive(Args)]
pub struct Secrecy {
    /// Encrypt the release for this age recipient; may be repeated
    #[arg(long, value_name = "RECIPIENT")]
    pub encrypt_to: Vec<String>,
    /// Do not encrypt it, though it holds what a guest has made, or its name's last release is encrypted
    #[arg(long, conflicts_with = "encrypt_to")]
    pub plaintext: bool,
}

#[derive(Args)]
pub struct Publish {
    /// A disk image, a folder, a tar, a saved container image (PATH[:TAG]), or docker://HOST/NAME:TAG.
    /// A file may be compressed, and - is standard input. Or an overlay, a snapshot's state file, or a patch
    pub source: PathBuf,
    /// The snapshot's memory file. It holds the guest's secrets, so it needs --encrypt-to or --plaintext
    #[arg(long, value_name = "FILE")]
    pub memory: Option<PathBuf>,
    /// The image's name
    #[arg(long)]
    pub name: ImageName,
    #[command(flatten)]
    pub signing: Signing,
    /// The release's version [default: the next]
    #[arg(long, value_name = "N")]
    pub version: Option<u64>,
    /// Hosts that use this release refuse versions below N [default: as in the release before]
    #[arg(long, value_name = "N")]
    pub min_version: Option<u64>,
    /// Hosts refuse the release after this long, such as 90d
    #[arg(long, value_name = "PERIOD")]
    pub expires_in: Option<Period>,
    /// Publish the free blocks of ext4 file systems as zeros, as is the default, and refuse a disk that has none
    #[arg(long)]
    pub zero_free: bool,
    /// Publish a disk's exact bytes, with the deleted files in its free blocks
    #[arg(long, conflicts_with = "zero_free")]
    pub keep_free: bool,
    /// The size of the disk that a folder, tar or container image becomes [default: enough, with room to spare]
    #[arg(long)]
    pub size: Option<ByteSize>,
    /// A bzImage or ELF kernel to boot the release with [default: the one on the disk, if any]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// [default: the one beside the disk's kernel, unless --kernel is given]
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line [default: the disk's /etc/kernel/cmdline, if any]
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,
    /// Make the release fit for attestation: list its files, and have its guest measure what it runs
    #[arg(long)]
    pub attestable: bool,
    /// Name no kernel, even if the disk holds one
    #[arg(long, conflicts_with_all = ["kernel", "initrd", "cmdline", "attestable"])]
    pub no_boot: bool,
    /// A file from --record-profile; hosts fetch its blocks ahead of the guest. May be repeated
    #[arg(long = "profile", value_name = "FILE")]
    pub profiles: Vec<PathBuf>,
    /// Store only what this release of the same repository lacks [default: the name's last release]
    #[arg(long, value_name = "NAME[:VERSION]", value_parser = selection)]
    pub base: Option<(ImageName, Option<Selector>)>,
    /// Share nothing with any other release
    #[arg(long, conflicts_with = "base")]
    pub no_base: bool,
    /// A key that may have signed the base, beside --key; may be repeated
    #[arg(long, value_name = "KEY.pub")]
    pub trust: Vec<PathBuf>,
    /// A note that `inspect` shows; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    #[command(flatten)]
    pub secrecy: Secrecy,
    /// A file with an age identity, to share with an encrypted base; may be repeated
    #[arg(long, value_name = "FILE")]
    pub decrypt_with: Vec<PathBuf>,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Promote {
    #[arg(value_name = "NAME:VERSION", value_parser = release)]
    pub release: (ImageName, u64),
    #[command(flatten)]
    pub signing: Signing,
    #[command(flatten)]
    pub report: ReportFormat,
}

#[derive(Args)]
pub struct Sign {
    #[arg(value_name = "NAME:VERSION", value_parser = release)]
    pub release: (ImageName, u64),
    #[command(flatten)]
    pub key: Key,
    /// A key that has signed it; nothing else is signed again. May be repeated
    #[arg(long, value_name = "KEY.pub", required = true)]
    pub trust: Vec<PathBuf>,
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub report: ReportFormat,
}

pub fn keygen(args: Keygen) -> CommandResult {
    let made = rekindle_build::keygen(&args.path, args.overwrite).map_err(Refusal::failed)?;
    let secret = made.secret_path.display();
    let public = made.public_path.display();
    args.report.finish(&made, &format!("wrote {secret} (keep it secret) and {public}"))
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    let label = (key.to_owned(), value.to_owned());
    Labels([label.clone()].into()).check().map(|()| label)
}

pub fn publish(args: Publish) -> CommandResult {
    // Not left to the parser of the arguments, which would quote a secret key.
    let recipients = read_recipients(&args.secrecy.encrypt_to).map_err(Error::Usage)?;
    let key = args.signing.key.signer()?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let options = PublishOptions {
        memory: args.memory,
        version: args.version,
        min_version: args.min_version,
        expires: args.expires_in.map(|period| (now + period.0).as_secs_f64().ceil() as u64),
        access: args.signing.repository.access(),
        channel: args.signing.channel,
        free_blocks: match (args.keep_free, args.zero_free) {
            (true, _) => FreeBlocks::Keep,
            (_, true) => FreeBlocks::MustZero,
            _ => FreeBlocks::Zero,
        },
        profiles: args.profiles,
        labels: Labels(args.labels.into_iter().collect()),
        base: match args.base {
            Some((name, selector)) => BaseChoice::Named(name, selector),
            None if args.no_base => BaseChoice::None,
            None => BaseChoice::Last,
        },
        trust: args.trust.iter().map(|path| read_public_key(path)).collect::<Result<_, _>>()?,
        recipients,
        plaintext: args.secrecy.plaintext,
        identities: read_identities(&args.decrypt_with)?,
        size: args.size.map(|size| size.0),
        boot: BootOptions {
            kernel: args.kernel,
            initrd: args.initrd,
            cmdline: args.cmdline,
            skip: args.no_boot,
            witness: args
                .attestable
                .then(|| Installation::find().guest_file(GuestFile::Witness))
                .transpose()?,
        },
        ..PublishOptions::new(args.source, args.signing.repository.repo, args.name)
    };
    let done = match is_overlay(&options.source) {
        true => publish_overlay(&options, &key, show_progress())?,
        false => rekindle_build::publish(&options, &key, show_progress()).map_err(refusal_of)?,
    };
    warn(&done.warnings);
    let release = format!("{}:{}", done.name, done.version);
    let size = ByteSize(done.size);
    let packed = packed(&done);
    let text = match done.changed {
        true => format!("published {release} as {}: {size}, packed to {packed}", done.channel),
        false => format!("{release} is published already"),
    };
    let on_disk = done.boot.iter().filter(|boot| boot.stream == DISK_STREAM).flat_map(Boot::files);
    let found: String = on_disk.map(|(file, _)| format!("\nboots with {}", file.path)).collect();
    args.report.finish(&done, &format!("{text}{found}\nroot hash {}", done.root_hash))
}

pub fn show_progress() -> impl FnMut(Step) {
    let mut progress = Progress::new();
    move |step| match step {
        Step::Waiting => note("waiting for another writer of this image"),
        Step::Unpacking => progress.show("unpacking", 0, 0),
        Step::MakingFileSystem => progress.show("making the file system", 0, 0),
        Step::Packing { done, total } => progress.show("packing", done, total),
        Step::Storing => progress.show("storing", 0, 0),
    }
}

/// What a release has added to its repository.
pub fn packed(done: &PublishReport) -> String {
    let mut packed = ByteSize(done.added_bytes).to_string();
    packed.extend(done.base.as_ref().map(|base| format!(" beside what it shares with {base}")));
    packed.extend(done.encrypted.then_some(", encrypted"));
    packed
}

pub fn promote(args: Promote) -> CommandResult {
    let key = args.signing.key.signer()?;
    let (name, version) = args.release;
    let Signing { repository, channel, .. } = args.signing;
    let options = PromoteOptions {
        access: repository.access(),
        repo: repository.repo,
        name,
        version,
        channel,
    };
    let done = rekindle_build::promote(&options, &key).map_err(Refusal::failed)?;
    warn(&done.warnings);
    let verb = if done.changed { "now points" } else { "already points" };
    args.report
        .finish(&done, &format!("{}:{} {verb} to version {version}", done.name, done.channel))
}

pub fn sign(args: Sign) -> CommandResult {
    let signer = args.key.signer()?;
    let (name, version) = args.release;
    let trust = args.trust.iter().map(|path| read_public_key(path)).collect::<Result<_, _>>()?;
    let options = SignOptions {
        access: args.repository.access(),
        repo: args.repository.repo,
        name,
        version,
        trust,
    };
    let done = rekindle_build::sign(&options, &signer).map_err(Refusal::failed)?;
    warn(&done.warnings);
    let channels: String = done.channels.iter().map(|to| format!(", {}:{to}", done.name)).collect();
    let verb = if done.changed { "signed" } else { "this key has already signed" };
    args.report.finish(&done, &format!("{verb} {}:{version}{channels}", done.name))
}
