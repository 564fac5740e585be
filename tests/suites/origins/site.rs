//! A publisher and its hosts, with the address of a repository and the credentials for it.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use rekindle_e2e::{Cmd, KIB, Output, World, image};
use serde_json::{Value, json};

use super::servers::{SECRET, WRITER_KEY, basic_login};

/// Of a source, unless a case writes its own.
pub const SIZE: u64 = 128 * KIB;

pub struct Site {
    pub world: World,
    pub repo: String,
    env: Vec<(&'static str, String)>,
}

fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Site {
    pub fn folder() -> Self {
        let world = World::new();
        Self { repo: world.repo.to_str().unwrap().to_owned(), world, env: Vec::new() }
    }

    /// A folder that holds the release `os:1`, made from `self.source(1)`.
    pub fn published() -> Self {
        let site = Self::folder();
        site.publish(1).ok();
        site
    }

    /// A new prefix, with characters that a signature must encode.
    pub fn bucket(endpoint: &str) -> Self {
        let repo = format!("s3://images/team a+b/{}", unique());
        let site = Self { repo, ..Self::folder() }.with("AWS_ENDPOINT_URL", endpoint);
        site.write(".aws/credentials", &aws_keys(WRITER_KEY, ""));
        site
    }

    pub fn registry(host: &str) -> Self {
        let site = Self { repo: format!("oci://{host}/team/{}", unique()), ..Self::folder() };
        site.docker_config(json!({ "auths": { host: { "auth": basic_login() } } }));
        site
    }

    pub fn with(mut self, variable: &'static str, value: impl ToString) -> Self {
        self.env.push((variable, value.to_string()));
        self
    }

    /// Replaces a file in the user's home in one step.
    pub fn write(&self, path: &str, text: &str) -> PathBuf {
        let (path, new) = (self.world.path(path), self.world.path("new"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&new, text).unwrap();
        fs::rename(new, &path).unwrap();
        path
    }

    pub fn docker_config(&self, config: Value) {
        self.write(".docker/config.json", &config.to_string());
    }

    /// A disk that is the same for the same seed.
    pub fn source(&self, seed: u64) -> PathBuf {
        let path = self.world.path(&format!("source-{seed}"));
        if !path.exists() {
            image::noise(&path, SIZE, seed);
        }
        path
    }

    pub fn command(&self, command: Cmd) -> Cmd {
        let command = command.env("TMPDIR", self.world.scratch.root());
        self.env.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    /// A command on the repository. `words` are split at spaces.
    pub fn rekindle(&self, words: &str) -> Cmd {
        let mut words = words.split(' ');
        let command = self.world.rekindle(words.next().unwrap()).args(words);
        self.command(command).flag("--repo", &self.repo)
    }

    pub fn report(&self, words: &str) -> Value {
        self.rekindle(words).arg("--json").ok().json()
    }

    pub fn publish(&self, seed: u64) -> Cmd {
        self.rekindle("publish --name os --key key --json").arg(self.source(seed))
    }

    pub fn versions(&self) -> Vec<u64> {
        let list = self.report("list os");
        let releases = list["images"][0]["releases"].as_array().unwrap();
        releases.iter().map(|release| release["version"].as_u64().unwrap()).collect()
    }

    /// `heal` on a new host. Returns the command and its disk.
    pub fn new_host(&self, image: &str, origins: &[&str]) -> (Cmd, PathBuf) {
        let host = unique();
        let disk = self.world.path(&format!("disk-{host}"));
        let heal = self.world.rekindle("heal").arg(image).flag("--trust", "key.pub");
        let heal = heal.flag("--state-dir", format!("state-{host}")).flag("--disk", &disk);
        let heal = origins.iter().fold(heal, |heal, origin| heal.flag("--origin", origin));
        (self.command(heal), disk)
    }

    /// A new host gets the disk of `seed`, and shows no secret.
    #[track_caller]
    pub fn heals(&self, image: &str, origins: &[&str], seed: u64) -> Output {
        self.finishes(self.new_host(image, origins), seed)
    }

    #[track_caller]
    pub fn finishes(&self, (heal, disk): (Cmd, PathBuf), seed: u64) -> Output {
        let output = discreet(heal.ok());
        image::assert_same(&self.source(seed), &disk);
        output
    }

    /// A new host fails, and its last line holds `words`.
    #[track_caller]
    pub fn fails(&self, image: &str, origin: &str, words: &str) {
        let output = discreet(self.new_host(image, &[origin]).0.run().exits(1));
        assert!(
            output.stderr.lines().last().unwrap().contains(words),
            "no {words:?} from {output}"
        );
    }
}

/// A file of AWS keys, with a session token unless that is empty.
pub fn aws_keys(key: &str, token: &str) -> String {
    format!(
        "[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n\
         aws_session_token = {token}\n"
    )
}

#[track_caller]
pub fn discreet(output: Output) -> Output {
    let text = format!("{}{}", output.stdout, output.stderr);
    assert!(!text.contains(SECRET) && !text.contains(&basic_login()), "a secret in {output}");
    output
}
