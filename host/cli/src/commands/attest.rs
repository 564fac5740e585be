//! `attester` and `identity` on a host; `attest` for a tenant.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use rekindle_attest::{Evidence, PermitStatus, Policy, Quote, Settings, Violation, remote};
use rekindle_disk::config::text_file;
use rekindle_disk::protocol::Refusal;
use rekindle_format::Digest;
use rekindle_sandbox::AttesterInfo;
use rekindle_trust::{HostTpm, PCR_COUNT};
use serde_json::json;

use crate::args::address;
use crate::error::CommandResult;
use crate::output::{ReportFormat, say, warn};

const HOST_TPM: &str = "/dev/tpmrm0";

#[derive(Args)]
#[command(next_help_heading = "Attestation")]
pub struct AttesterArgs {
    /// What the VM must conform to, for its SSH host key to sign
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// A key from `keygen`, as the VM's SSH host key [default: a new one]
    #[arg(long, value_name = "PATH", requires = "policy")]
    ssh_key: Option<PathBuf>,
    /// A file from `allow` or `permits revoke`; may be repeated
    #[arg(long = "permit", value_name = "FILE", requires = "policy")]
    permits: Vec<PathBuf>,
    /// Where `attest`, `allow` and `permits` connect; port 0 takes a free one
    #[arg(long, value_name = "ADDR", value_parser = address, requires = "policy")]
    listen: Option<SocketAddr>,
    /// The host's own TPM: a device, or a TCTI
    #[arg(long, value_name = "DEVICE", default_value = HOST_TPM)]
    host_tpm: String,
    /// The program that makes the VM's TPM
    #[arg(long, value_name = "PROGRAM", default_value = "swtpm")]
    swtpm: PathBuf,
}

impl AttesterArgs {
    pub fn settings(&self) -> Result<Settings, Refusal> {
        let read_permit = |path: &PathBuf| {
            text_file::read(path).map_err(|why| format!("cannot use the permit {path:?}: {why}"))
        };
        let ssh_key = self.ssh_key.as_deref().map(rekindle_build::read_secret_key);
        let permits: Result<_, _> = self.permits.iter().map(read_permit).collect();
        Ok(Settings {
            swtpm: self.swtpm.clone(),
            policy: self.policy.as_deref().map(read_policy).transpose()?,
            ssh_key: ssh_key.transpose().map_err(Refusal::failed)?,
            permits: permits.map_err(Refusal::failed)?,
            listen: self.listen,
            host_tpm: self.host_tpm.clone(),
        })
    }
}

/// Gives `print` the lines that a tenant needs.
pub fn announce(attester: &AttesterInfo, print: fn(&str)) {
    attester.ssh_host_key.as_ref().inspect(|key| print(&format!("SSH host key: {key}")));
    attester.address.inspect(|address| print(&format!("verifiers connect to {address}")));
}

#[derive(Args)]
pub struct Attester {
    /// Where the one monitor connects
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    #[command(flatten)]
    attester: AttesterArgs,
}

#[derive(Args)]
pub struct Identity {
    /// A PCR whose present value the policy is to demand; may be repeated
    #[arg(long = "pcr", value_name = "N", value_parser = clap::value_parser!(u8).range(..i64::from(PCR_COUNT)))]
    pcrs: Vec<u8>,
    /// The host's own TPM: a device, or a TCTI
    #[arg(long, value_name = "DEVICE", default_value = HOST_TPM)]
    host_tpm: String,
    #[command(flatten)]
    report: ReportFormat,
}

#[derive(Args)]
pub struct Attest {
    /// That of the VM's attester
    #[arg(value_name = "ADDR", value_parser = address, required_unless_present = "evidence")]
    address: Option<SocketAddr>,
    /// What the VM must conform to
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Keep the evidence in this folder, with its quotes and event log as tpm2-tools reads them
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Check evidence that was saved, in place of asking
    #[arg(long, value_name = "FILE", requires = "nonce", conflicts_with = "address")]
    evidence: Option<PathBuf>,
    /// The nonce that the saved evidence must be for
    #[arg(long, value_name = "HEX", requires = "evidence")]
    nonce: Option<Digest>,
    /// Print only a known_hosts line, for this host name
    #[arg(long, value_name = "NAME", conflicts_with = "json")]
    known_host: Option<String>,
    /// Print the `digests` with which all that the guest has run would conform
    #[arg(long, conflicts_with = "known_host")]
    draft: bool,
    #[command(flatten)]
    report: ReportFormat,
}

pub fn attester(args: Attester) -> CommandResult {
    let attester = rekindle_attest::Attester::start(&args.socket, args.attester.settings()?);
    let attester = attester.map_err(Refusal::failed)?;
    announce(&AttesterInfo::of(&attester), say);
    say(&format!("listening on {}", args.socket.display()));
    attester
        .run(|| {})
        .map_err(|why| Refusal::failed(format!("the attester has lost its monitor: {why}")))?;
    Ok(ExitCode::SUCCESS)
}

pub fn identity(args: Identity) -> CommandResult {
    let host = HostTpm::open(&args.host_tpm).map_err(Refusal::failed)?;
    let signed = host.quote(BTreeSet::from_iter(args.pcrs), Digest::ZERO_BLOCK);
    let signed = signed.map_err(Refusal::failed)?;
    let pcrs = signed.values.clone();
    let key = Quote::from(signed).fingerprint();
    let lines = String::from_iter(pcrs.iter().map(|(pcr, it)| format!("\npcrs.{pcr} = \"{it}\"")));
    let table = format!("[host]\nkeys = [\"{key}\"]{lines}");
    args.report.finish(&json!({ "key": key, "pcrs": pcrs }), &table)
}

pub fn attest(args: Attest) -> CommandResult {
    let policy = read_policy(&args.policy)?;
    let (evidence, nonce) = match (args.address, args.evidence.as_deref().zip(args.nonce)) {
        (Some(address), _) => remote::challenge(address, policy.host_pcrs())?,
        (None, Some((path, nonce))) => (read_evidence(path)?, nonce),
        (None, None) => return Err(Refusal::failed("name an address, or saved evidence").into()),
    };
    if let Some(folder) = &args.save {
        let write = |(name, bytes)| fs::write(folder.join::<String>(name), bytes);
        fs::create_dir_all(folder)
            .and_then(|()| evidence.files(&nonce).into_iter().try_for_each(write))
            .map_err(|why| Refusal::failed(format!("cannot save in {folder:?}: {why}")))?;
    }
    let refuse = |violation: Violation| {
        if args.report.json {
            say(&json!({ "conforms": false, "violation": violation }).to_string());
        }
        Refusal::trust(format!("the VM does not conform: {violation}"))
    };
    if args.draft {
        let files = rekindle_attest::draft(&policy, &evidence, &nonce).map_err(refuse)?;
        let facts = files.iter().map(|(digest, file)| json!({ "digest": digest, "file": file }));
        return args.report.finish(&json!({ "digests": Vec::from_iter(facts) }), &table_of(&files));
    }
    let now = rekindle_attest::seconds_since_1970();
    let verdict = rekindle_attest::verify(&policy, &evidence, &nonce, now).map_err(refuse)?;
    let release = &verdict.release;
    if !verdict.guarded {
        warn(&[format!("{release} has no guard, so code can run unmeasured; publish it again")]);
    }
    let key = &verdict.ssh_host_key;
    let count = verdict.measurements;
    let patches = verdict.patches.iter().map(|patch| format!("\npatch {patch}"));
    let permits = verdict.permits.iter().map(|PermitStatus { id, label, expires, .. }| {
        let until = expires.as_ref().map(|date| format!(" until {date}")).unwrap_or_default();
        format!("\npermit {id} {label:?}{until}")
    });
    let in_force = String::from_iter(patches.chain(permits));
    let text = match &args.known_host {
        Some(name) => format!("{name} {key}"),
        None => format!(
            "the VM conforms: {release}, with {count} measurements{in_force}\nhost {}\nSSH host key: {key}",
            verdict.host
        ),
    };
    let mut facts = json!(verdict);
    facts["conforms"] = true.into();
    args.report.finish(&facts, &text)
}

/// A policy's `[run]`. Names are the guest's, so they are quoted, in comments.
fn table_of(files: &[(Digest, String)]) -> String {
    let line = |(digest, name): &(Digest, String)| match name.is_empty() {
        true => format!("    \"{digest}\",\n"),
        false => format!("    \"{digest}\", # {name:?}\n"),
    };
    format!("[run]\ndigests = [\n{}]", String::from_iter(files.iter().map(line)))
}

fn read_policy(path: &Path) -> Result<Policy, Refusal> {
    Policy::read(path).map_err(Refusal::failed)
}

fn read_evidence(path: &Path) -> Result<Evidence, Refusal> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(Evidence::MAX_SIZE as u64).read_to_end(&mut bytes);
    let evidence = File::open(path).and_then(read).map_err(|why| why.to_string());
    evidence
        .and_then(|_| Evidence::decode(&bytes))
        .map_err(|why| Refusal::failed(format!("cannot use the evidence {path:?}: {why}")))
}
