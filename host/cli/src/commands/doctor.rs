//! `doctor`: names each thing that this machine lacks, with its fix.

use std::fs::File;
use std::io::ErrorKind;
use std::process::{Command, ExitCode};

use clap::Args;
use rekindle_daemon::doctor::{Finding, examine};
use serde_json::json;

use super::Outcome;
use super::run::{self, GuestFile, find_guest_file};
use crate::args::{Host, Report};

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub report: Report,
    #[command(flatten)]
    pub host: Host,
}

pub fn doctor(args: Doctor) -> Outcome {
    let mut findings: Vec<Finding> = vec![
        ("KVM".to_owned(), kvm()),
        ("monitor".to_owned(), monitor()),
        ("default guest".to_owned(), default_guest()),
    ];
    match args.host.config() {
        Ok(config) => {
            let socket = config.socket();
            let daemon = match rekindle_socket::is_alive(&socket) {
                true => format!("listening on {}", socket.display()),
                false => {
                    "not running; commands run their own, but the monitor's API needs it".to_owned()
                }
            };
            findings.push(("daemon".to_owned(), Ok(daemon)));
            findings.extend(examine(&config));
        }
        Err(refusal) => findings.push(("configuration".to_owned(), Err(refusal.message))),
    }
    let (mut facts, mut lines) = (Vec::new(), Vec::new());
    for (subject, outcome) in &findings {
        let (Ok(detail) | Err(detail)) = outcome;
        facts.push(json!({ "subject": subject, "ok": outcome.is_ok(), "detail": detail }));
        lines.push(format!(
            "{}  {subject}: {detail}",
            if outcome.is_ok() { "ok  " } else { "FAIL" }
        ));
    }
    let is_well = findings.iter().all(|(_, outcome)| outcome.is_ok());
    args.report.print(&json!({ "ok": is_well, "findings": facts }), &lines.join("\n"));
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn kvm() -> Result<String, String> {
    File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
        match error.kind() {
            ErrorKind::PermissionDenied => {
                "this user may not open /dev/kvm; join the group kvm".to_owned()
            }
            _ => format!("/dev/kvm cannot be opened ({error}); load kvm_intel or kvm_amd"),
        }
    })?;
    let processor = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm") {
        let fix = "enable it in the firmware, or nested virtualization in the machine outside";
        return Err(format!(
            "the processor shows no VMX or SVM, so a stock guest will not boot; {fix}"
        ));
    }
    Ok("/dev/kvm opens, and the processor can virtualize".to_owned())
}

fn monitor() -> Result<String, String> {
    let path = run::monitor();
    match Command::new(&path).arg("--version").output() {
        Ok(output) if output.status.success() => Ok(format!("{} runs", path.display())),
        _ => Err("rekindle-vmm does not run; put it beside rekindle, or on the PATH".to_owned()),
    }
}

/// Container images are run on it.
fn default_guest() -> Result<String, String> {
    let found = find_guest_file(GuestFile::Agent).and_then(|_| find_guest_file(GuestFile::Kernel));
    found.map(|kernel| kernel.display().to_string()).map_err(|refusal| refusal.message)
}
