//! `inspect`: one release, as a host admits it or as a repository holds it.

use std::path::{Path, PathBuf};

use clap::Args;
use rekindle_daemon::read_identities;
use rekindle_disk::config::{ByteSize, ImageSpec};
use rekindle_disk::drive::Target;
use rekindle_disk::protocol::{Refusal, ReleaseInfo};
use rekindle_format::{ImageRef, Selector};
use rekindle_repo::{OriginOptions, Repository};
use rekindle_trust::date;

use crate::args::Host;
use crate::error::CommandResult;
use crate::output::ReportFormat;
use rekindle_sandbox::{absolute_origins, read_public_key};

#[derive(Args)]
pub struct Inspect {
    /// NAME, NAME:CHANNEL or NAME:VERSION
    pub image: ImageRef,
    /// Read this repository, and not the host's origins. Without --trust, any signer will do
    #[arg(long, value_name = "DIR|URL", conflicts_with_all = ["origins", "domain"])]
    pub repo: Option<PathBuf>,
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    #[command(flatten)]
    pub report: ReportFormat,
    #[command(flatten)]
    pub host: Host,
}

pub fn inspect(args: Inspect) -> CommandResult {
    let info = match &args.repo {
        Some(repo) => {
            in_repository(repo, &args.image, &args.host).map_err(|why| why.about(&args.image))?
        }
        None => {
            let origins = absolute_origins(&args.host.origins);
            let spec = ImageSpec { origins, domain: args.domain, ..ImageSpec::new(args.image) };
            let daemon = args.host.daemon()?;
            Target::new(&spec, daemon.socket(), true).inspect()?
        }
    };
    args.report.finish(&info, &describe(&info))
}

fn in_repository(repo: &Path, image: &ImageRef, host: &Host) -> Result<ReleaseInfo, Refusal> {
    let identities = read_identities(&host.decrypt_with)?;
    let trusted: Vec<_> =
        host.trust.iter().map(|path| read_public_key(path)).collect::<Result<_, _>>()?;
    let access = OriginOptions { ca_certs: host.ca_certs.clone(), credentials: None };
    let repository = Repository::new(repo, &access).map_err(Refusal::failed)?;
    let missing = || {
        Refusal::failed(format!(
            "{repository} does not have it; `rekindle list` shows what it holds"
        ))
    };
    let version = match &image.selector {
        Selector::Version(version) => *version,
        Selector::Channel(channel) => {
            let found = repository.channel(&image.name, channel).map_err(Refusal::failed)?;
            found.ok_or_else(missing)?.1.version
        }
    };
    let found = repository.release(&image.name, version).map_err(Refusal::failed)?;
    let (signed, manifest) = found.ok_or_else(missing)?;
    signed.verify(|key| trusted.is_empty() || trusted.contains(key)).map_err(Refusal::trust)?;
    Ok(ReleaseInfo::new(&signed, &identities.unseal(&manifest).map_err(Refusal::trust)?))
}

fn describe(info: &ReleaseInfo) -> String {
    let mut rows = vec![("release", format!("{}:{}, a {}", info.name, info.version, info.kind))];
    rows.push(("id", info.release.to_string()));
    rows.extend(info.signers.iter().map(|key| ("signer", key.clone())));
    rows.extend(info.recipients.iter().map(|recipient| ("encrypted to", recipient.clone())));
    rows.push(("size", ByteSize(info.size).to_string()));
    rows.extend(info.root_hash.map(|hash| ("root hash", hash.to_string())));
    rows.extend(info.base.as_ref().map(|base| ("base", base.to_string())));
    rows.extend(info.needs.as_ref().map(|needed| ("needs", needed.to_string())));
    rows.extend(info.ancestors.iter().map(|image| ("made from", image.to_string())));
    rows.push(("shares", ByteSize(info.shared_bytes).to_string()));
    rows.push(("adds", ByteSize(info.added_bytes).to_string()));
    rows.extend((info.min_version > 0).then(|| ("min version", info.min_version.to_string())));
    rows.extend(info.expires.map(|time| ("expires", date(time))));
    rows.extend(info.boot.as_ref().map(|boot| ("boots with", boot.kernel.path.clone())));
    rows.extend(info.labels.0.iter().map(|(key, value)| ("label", format!("{key}={value}"))));
    Vec::from_iter(rows.iter().map(|(what, value)| format!("{what:13} {value}"))).join("\n")
}
