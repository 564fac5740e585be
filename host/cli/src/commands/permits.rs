//! `allow` signs a permit; `permits` lists and revokes them.

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{ArgGroup, Args, Subcommand};
use rekindle_attest::{PermitStatus, remote, seconds_since_1970};
use rekindle_build::OutputFile;
use rekindle_disk::config::{Period, text_file};
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Digest, Document, Hasher, ImageName, Permit, Revocation, Signed};
use serde_json::json;

use super::publisher::Key;
use crate::args::address;
use crate::error::CommandResult;
use crate::output::{ReportFormat, columns, note, say};

#[derive(Args)]
pub struct Allow {
    /// Programs, libraries or modules
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What lists and errors call the permit [default: the first file's name]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// The permit ends after this long, such as 8h. A VM that has run its files then needs another
    #[arg(long, value_name = "PERIOD")]
    expires_in: Option<Period>,
    #[command(flatten)]
    delivery: Delivery,
}

#[derive(Args)]
pub struct Permits {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show the permits that are in force for a VM
    List {
        /// That of the VM's attester
        #[arg(value_name = "ADDR", value_parser = address)]
        address: SocketAddr,
        #[command(flatten)]
        report: ReportFormat,
    },
    /// End permits for good. A VM that has run their files no longer conforms
    Revoke {
        /// A permit's ID, or its file
        #[arg(value_name = "PERMIT", required = true)]
        permits: Vec<String>,
        #[command(flatten)]
        delivery: Delivery,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("destination").required(true).multiple(true)))]
struct Delivery {
    /// The image whose VMs it is for
    #[arg(long)]
    name: ImageName,
    #[command(flatten)]
    key: Key,
    /// Write it here, for --permit
    #[arg(long, value_name = "FILE", group = "destination")]
    output: Option<PathBuf>,
    /// Replace that file even if it is of another kind
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// Send it to the attester of a running VM; may be repeated
    #[arg(long, value_name = "ADDR", value_parser = address, group = "destination")]
    to: Vec<SocketAddr>,
}

pub fn allow(Allow { files, label, expires_in, delivery }: Allow) -> CommandResult {
    let digest = |path: &PathBuf| {
        digest_of(path).map_err(|why| Refusal::failed(format!("cannot read {path:?}: {why}")))
    };
    let first_name = || {
        let name = files[0].file_name().unwrap_or_default().to_string_lossy();
        let name = name.replace(char::is_control, " ");
        name[..name.floor_char_boundary(Permit::MAX_LABEL)].to_owned()
    };
    let now = seconds_since_1970();
    delivery.deliver(&Permit {
        name: delivery.name.clone(),
        files: files.iter().map(digest).collect::<Result<_, _>>()?,
        label: label.unwrap_or_else(first_name),
        issued: Some(now),
        expires: expires_in.map(|period| now + period.0.as_secs_f64().ceil() as u64),
    })
}

pub fn permits(args: Permits) -> CommandResult {
    match args.action {
        Action::List { address, report } => {
            let permits = remote::permits(address)?;
            let rows = permits.iter().cloned().map(|PermitStatus { id, label, files, expires }| {
                [id.to_string(), label, files.to_string(), expires.unwrap_or("never".into())]
            });
            let table = columns(["ID", "LABEL", "FILES", "EXPIRES"], rows);
            let text = if permits.is_empty() { "no permits" } else { &table };
            report.finish(&json!({ "permits": permits }), text)
        }
        Action::Revoke { permits, delivery } => {
            let permits = permits.iter().map(|it| id_of(it)).collect::<Result<_, _>>()?;
            delivery.deliver(&Revocation { name: delivery.name.clone(), permits })
        }
    }
}

impl Delivery {
    /// A VM that refuses it keeps no other from getting it.
    fn deliver<T: Document>(&self, document: &T) -> CommandResult {
        let kind = T::KIND;
        let signed = self.key.signer()?.sign(document).map_err(Refusal::failed)?;
        let id = signed.id();
        if let Some(path) = &self.output {
            OutputFile::new(path, Some(format!("rekindle-{kind} ").as_bytes()), self.overwrite)
                .and_then(|output| output.write(signed.as_bytes()))
                .map_err(Refusal::failed)?;
            say(&format!("wrote {}, the {kind} {id}", path.display()));
        }
        let mut refusal = None;
        for &address in &self.to {
            match remote::send_permit(address, &signed) {
                Ok(()) => say(&format!("{address} has the {kind} {id}")),
                Err(why) => {
                    refusal.replace(why).iter().for_each(|it| note(&format!("rekindle: {it}")))
                }
            }
        }
        refusal.map_or(Ok(ExitCode::SUCCESS), |why| Err(why.into()))
    }
}

fn id_of(permit: &str) -> Result<Digest, Refusal> {
    permit.parse().or_else(|_| {
        let signed = text_file::read(Path::new(permit))
            .and_then(|text| Signed::<Permit>::parse(text.as_bytes()).map_err(|it| it.to_string()));
        signed.map(|signed| signed.id()).map_err(|why| {
            Refusal::failed(format!("{permit:?} is neither an ID of 64 digits nor a permit: {why}"))
        })
    })
}

fn digest_of(path: &Path) -> io::Result<Digest> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = File::open(path)?;
    let mut hasher = Hasher::default();
    let mut part = vec![0; 1 << 16];
    while let size @ 1.. = file.read(&mut part)? {
        hasher.update(&part[..size]);
    }
    Ok(hasher.finish())
}
