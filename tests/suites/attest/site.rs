//! A host with a TPM of its own, and its tenant's policy.

use std::path::PathBuf;
use std::time::Duration;

use rekindle_e2e::attested::{Web, write_policy};
use rekindle_e2e::lab::Lab;
use rekindle_e2e::tpm::Tpm;
use rekindle_e2e::{Cmd, World, guest, network, wait_until};
use serde_json::Value;

pub struct Site {
    pub host: World,
    pub tpm: Tpm,
    /// The policy's table for the host.
    pub identity: String,
    pub policy: PathBuf,
}

impl Site {
    pub fn new(lab: &Lab) -> Self {
        network::make_tap();
        let (host, tpm) = (lab.world(), Tpm::start());
        tpm.tool("pcrextend").arg(format!("7:sha256={}", "11".repeat(32))).ok();
        let identity = host.rekindle("identity").flag("--host-tpm", &tpm.device);
        let identity = identity.args(["--pcr", "0", "--pcr", "7"]).ok().stdout;
        let policy = write_policy(&host, "policy.toml", &identity);
        Self { host, tpm, identity, policy }
    }

    pub fn launch(&self, release: &str, number: u8, flags: &[&str]) -> Web {
        Web::launch(&self.host, release, number, |run| {
            let run = run.flag("--policy", &self.policy).flag("--listen", "127.0.0.1:0");
            run.flag("--host-tpm", &self.tpm.device).args(flags)
        })
    }

    /// Until its sshd listens.
    pub fn boot(&self, release: &str, number: u8, flags: &[&str]) -> Web {
        let mut web = self.launch(release, number, flags);
        web.await_port(22);
        web
    }

    pub fn attest(&self, web: &Web) -> Cmd {
        self.verifier().arg(attester_of(web))
    }

    pub fn verifier(&self) -> Cmd {
        self.host.rekindle("attest").flag("--policy", &self.policy)
    }
}

pub fn attester_of(web: &Web) -> String {
    web.told("verifiers connect to ")
}

pub fn status(web: &Web) -> Value {
    web.vm.api.get("/rekindle/attestation")
}

pub fn await_state(web: &Web, state: &str) {
    wait_until("the start", guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(250));
        web.vm.api.get("/")["state"] == "Running"
    });
    wait_until(state, guest::LIMIT, || {
        std::thread::sleep(Duration::from_millis(250));
        let now = status(web);
        assert!(now["state"] == state || now["state"] != "violated", "{now}");
        now["state"] == state
    });
}
