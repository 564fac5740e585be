//! A TPM for the guest. Its attester is a thread of `run`.

use std::path::PathBuf;

use clap::Args;
use rekindle_disk::protocol::Refusal;
use serde_json::{Value, json};

use crate::commands::attest::{Enforcement, lost_monitor};
use crate::output::note;

#[derive(Args)]
#[command(next_help_heading = "Attestation")]
pub struct Attestation {
    /// Give the guest a TPM, and measure its boot; --policy does so too
    #[arg(long)]
    tpm: bool,
    /// What becomes of a VM that does not conform [default: report]
    #[arg(long, value_name = "ACTION", value_parser = ["report", "pause", "stop"], requires = "policy")]
    on_violation: Option<String>,
    #[command(flatten)]
    enforcement: Enforcement,
}

/// Holds the attester's socket until a monitor has connected, or has failed to.
pub struct SocketFolder(PathBuf);

impl Drop for SocketFolder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

impl Attestation {
    pub fn is_asked_for(&self) -> bool {
        self.tpm || self.enforcement.policy.is_some()
    }

    /// Starts the attester if one is asked for, and adds it to the monitor's configuration.
    pub fn start(&self, config: &mut Value) -> Result<Option<SocketFolder>, Refusal> {
        if !self.is_asked_for() {
            return Ok(None);
        }
        let failed = |why| Refusal::failed(format!("cannot start the attester: {why}"));
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("rekindle-").permissions(private).tempdir();
        let folder = SocketFolder(folder.map_err(failed)?.keep());
        let socket = folder.0.join("attester.sock");
        config["attestation"] = json!({
            "socket": serde_json::to_value(&socket).map_err(Refusal::failed)?,
            "on_violation": self.on_violation.as_deref().unwrap_or("report"),
        });
        let attester = self.enforcement.start(&socket, note)?;
        // So that a `run` that is killed leaves nothing.
        let early = SocketFolder(folder.0.clone());
        let serve = move || {
            if let Err(why) = attester.run(|| drop(early)) {
                tracing::error!("{}", lost_monitor(why));
            }
        };
        std::thread::Builder::new().name("attester".to_owned()).spawn(serve).map_err(failed)?;
        Ok(Some(folder))
    }
}
