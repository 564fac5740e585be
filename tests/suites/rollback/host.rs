//! A publisher of `web`, whose every version has other bytes, and a host with a configuration file.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rekindle_e2e::blk::Client;
use rekindle_e2e::tpm::Tpm;
use rekindle_e2e::{Cmd, MIB, Output, Process, Proxy, Server, World, image};
use serde_json::Value;

pub const LIMIT: Duration = Duration::from_secs(120);
pub const INDEX: &str = "0x0180524b";
/// Ways to trust keys. `KEYS` stands for a list of them.
pub const TOP_LEVEL: &str = "trust = [KEYS]\norigins = ['ORIGIN']\n";
pub const DOMAIN: &str = "[domains.platform]\ntrust = [KEYS]\norigins = ['ORIGIN']\n";

pub struct Host {
    pub tpm: Option<Tpm>,
    pub proxy: Proxy,
    _server: Server,
    pub world: World,
}

pub struct Guest {
    pub client: Client,
    pub blk: Process,
}

impl Host {
    /// It trusts `key.pub`, and the origin has version 1.
    pub fn new() -> Self {
        let world = World::new();
        fs::create_dir(&world.repo).unwrap();
        let server = world.serve();
        let host = Self { tpm: None, proxy: Proxy::start(&server.url), _server: server, world };
        host.publish(1).ok();
        host.trust(TOP_LEVEL, "'key.pub'");
        host
    }

    /// With a TPM that has yet to adopt the floors.
    pub fn with_new_tpm() -> Self {
        let host = Self { tpm: Some(Tpm::start()), ..Self::new() };
        host.trust(TOP_LEVEL, "'key.pub'");
        host
    }

    pub fn with_tpm() -> Self {
        let host = Self::with_new_tpm();
        host.floors("adopt").ok();
        host
    }

    pub fn tpm(&self) -> &Tpm {
        self.tpm.as_ref().unwrap()
    }

    /// Writes the configuration anew. It ends in the TPM's table, if there is one.
    pub fn trust(&self, settings: &str, keys: &str) {
        let settings = settings.replace("KEYS", keys).replace("ORIGIN", &self.proxy.url);
        let tpm = self.tpm.as_ref().map(|tpm| format!("[tpm]\ndevice = '{}'\n", tpm.device));
        let base = "state_dir = 'state'\nmetrics_listen = '127.0.0.1:0'\n";
        let text = format!("{base}{settings}\n{}", tpm.unwrap_or_default());
        fs::write(self.world.path("rekindle.toml"), text).unwrap();
    }

    pub fn append(&self, lines: &str) {
        let path = self.world.path("rekindle.toml");
        fs::write(&path, fs::read_to_string(&path).unwrap() + lines).unwrap();
    }

    pub fn source(&self, version: u64) -> String {
        let name = format!("source-{version}");
        if !self.world.path(&name).exists() {
            image::noise(&self.world.path(&name), MIB, version);
        }
        name
    }

    pub fn publish(&self, version: u64) -> Cmd {
        self.world
            .publish_command(self.source(version), "web")
            .flag("--version", version.to_string())
    }

    /// A release that retires all before it.
    pub fn publish_fix(&self, version: u64) {
        self.publish(version).flag("--min-version", version.to_string()).ok();
    }

    /// Adds the signature of the key `new`.
    pub fn cosign(&self, release: &str) -> Cmd {
        self.world
            .rekindle("sign")
            .args([release, "--key", "new", "--trust", "key.pub", "--repo", "repo"])
    }

    pub fn rekindle(&self, subcommand: &str) -> Cmd {
        self.world.rekindle(subcommand).env("REKINDLE_CONFIG", self.world.path("rekindle.toml"))
    }

    pub fn floors(&self, words: &str) -> Cmd {
        self.rekindle("floors").args(words.split_whitespace())
    }

    #[track_caller]
    pub fn heal(&self, image: &str) -> Output {
        self.rekindle("heal").args([image, "--json", "--deadline", "5s"]).run()
    }

    #[track_caller]
    pub fn healed(&self, image: &str) -> u64 {
        self.heal(image).exits(0).json()["version"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn daemon(&self) -> Process {
        let mut daemon = self.rekindle("daemon").spawn();
        daemon.wait_for_line("metrics on ");
        daemon
    }

    pub fn status(&self) -> Value {
        self.rekindle("status").arg("--json").ok().json()
    }

    /// The processes that `status` lists as running something revoked.
    pub fn revoked(&self) -> Vec<u64> {
        let status = self.status();
        let disks =
            status["disks"].as_array().unwrap().iter().filter(|disk| disk["revoked"].is_string());
        disks.flat_map(|disk| disk["drives"].as_array().unwrap()).flat_map(Value::as_u64).collect()
    }

    #[track_caller]
    pub fn assert_metrics(&self, daemon: &mut Process, lines: &[&str]) {
        let url = daemon.wait_for_line("metrics on ");
        let page = Cmd::new("curl").args(["--fail", "--noproxy", "*", &url]).ok().stdout;
        for line in lines {
            assert!(page.contains(&format!("\nrekindle_{line}\n")), "no {line} in\n{page}");
        }
    }

    /// What `doctor` says of the first subject that starts so, and whether that is well.
    pub fn finding(&self, subject: &str) -> (bool, String) {
        let report = self.rekindle("doctor").arg("--json").run().json();
        let mut findings = report["findings"].as_array().unwrap().iter();
        let found = findings.find(|found| found["subject"].as_str().unwrap().starts_with(subject));
        let found = found.unwrap_or_else(|| panic!("no {subject} in {report}"));
        (found["ok"] == true, found["detail"].as_str().unwrap().to_owned())
    }

    /// A drive, as a VM starts it. `heal` is `on` or `off`.
    #[track_caller]
    pub fn start(&self, image: &str, heal: &str) -> Guest {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let socket = self.world.path(&format!("blk-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        let blk = self.rekindle("blk").args([image, "--read-only", "--heal", heal]);
        let mut blk = blk.flag("--socket", &socket).spawn();
        blk.wait_for_line("listening on ");
        Guest { client: Client::connect(&socket, true), blk }
    }

    /// Whether the guest reads the whole of that version.
    pub fn shows(&self, guest: &mut Guest, version: u64) -> bool {
        let expected = fs::read(self.world.path(&self.source(version))).unwrap();
        guest.client.read(0, expected.len()).unwrap() == expected
    }

    /// Replaces one folder of the scratch folder by a copy of another.
    pub fn copy(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.world.path(to));
        self.world.command("cp").args(["--archive", from, to]).ok();
    }
}
