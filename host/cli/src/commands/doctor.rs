//! `doctor`: names each thing that this machine lacks, with its fix.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use rekindle_daemon::doctor::{Finding, examine};
use rekindle_sandbox::{GuestFile, Installation, trial_boot};
use serde_json::json;

use super::host::Status;
use crate::error::CommandResult;

/// Enough even for a host that is itself emulated.
const TRIAL_TIME: Duration = Duration::from_secs(120);

pub fn doctor(args: Status) -> CommandResult {
    let installation = Installation::find();
    let mut findings: Vec<Finding> = vec![
        ("KVM".to_owned(), kvm(&installation)),
        ("monitor".to_owned(), monitor(&installation.monitor)),
        ("default guest".to_owned(), default_guest(&installation)),
        ("network".to_owned(), optional_device("/dev/net/tun", "guests with a tap")),
        (
            "paging".to_owned(),
            optional_device("/dev/userfaultfd", "snapshots that start before they are fetched"),
        ),
        ("attestation".to_owned(), Ok(swtpm())),
    ];
    match args.host.config() {
        Ok(config) => {
            let socket = config.socket();
            let daemon = match rekindle_disk::os::socket::is_alive(&socket) {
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
    let mut facts = Vec::new();
    let mut lines = Vec::new();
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

fn kvm(installation: &Installation) -> Result<String, String> {
    File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
        match error.kind() {
            ErrorKind::PermissionDenied => {
                "this user may not open /dev/kvm; join the group kvm".to_owned()
            }
            _ => format!("/dev/kvm cannot be opened ({error}); load kvm_intel or kvm_amd"),
        }
    })?;
    let processor = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let can_virtualize = processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    let fix = "enable VMX or SVM in the firmware, or nested virtualization in the machine outside";
    match installation.guest_file(GuestFile::Kernel) {
        Ok(kernel) => {
            let limit = if can_virtualize { TRIAL_TIME } else { TRIAL_TIME / 20 };
            let took = trial_boot(&installation.monitor, &kernel, limit);
            let took = took.map_err(|why| format!("a trial guest did not boot ({why}); {fix}"))?;
            Ok(format!("a trial guest booted in {} ms", took.as_millis()))
        }
        Err(_) if can_virtualize => {
            Ok("/dev/kvm opens; there is no default kernel to try it with".to_owned())
        }
        Err(_) => {
            Err(format!("the processor cannot virtualize, so a stock guest will not boot; {fix}"))
        }
    }
}

/// Guests run without these, so what is lacking is only a remark.
fn optional_device(path: &str, need: &str) -> Result<String, String> {
    Ok(match File::options().read(true).write(true).open(path) {
        Ok(_) => format!("{path} opens"),
        Err(why) => format!("{path} does not open ({}); allow that for {need}", why.kind()),
    })
}

fn swtpm() -> String {
    match Command::new("swtpm").arg("--version").output() {
        Ok(output) if output.status.success() => "swtpm runs".to_owned(),
        _ => "swtpm does not run; install it for guests with a TPM".to_owned(),
    }
}

fn monitor(path: &Path) -> Result<String, String> {
    match Command::new(path).arg("--version").output() {
        Ok(output) if output.status.success() => Ok(format!("{} runs", path.display())),
        _ => Err("rekindle-vmm does not run; put it beside rekindle, or on the PATH".to_owned()),
    }
}

/// Container images are run on it.
fn default_guest(installation: &Installation) -> Result<String, String> {
    let found = installation
        .guest_file(GuestFile::Agent)
        .and_then(|_| installation.guest_file(GuestFile::Kernel));
    found.map(|kernel| kernel.display().to_string()).map_err(|refusal| refusal.message)
}
