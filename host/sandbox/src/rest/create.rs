//! The body of `POST /rekindle/vms`.

use std::path::PathBuf;

use rekindle_agent::protocol::{Terminal, WindowSize};
use rekindle_disk::config::{ByteSize, ImageSpec};
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use serde::Deserialize;

use crate::config::SandboxConfig;
use crate::name::Name;
use crate::net::{Network, parse_network};
use crate::program::Program;
use crate::registry::Listing;

/// The fields are flags of `rekindle run`, and lists hold what those take.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateBody {
    image: ImageRef,
    domain: Option<String>,
    name: Option<Name>,
    entrypoint: Option<String>,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
    user: Option<String>,
    working_dir: Option<String>,
    terminal: Option<WindowSize>,
    #[serde(default)]
    interactive: bool,
    #[serde(default)]
    ports: Vec<String>,
    #[serde(default)]
    net: bool,
    #[serde(default)]
    net_allow: Vec<String>,
    #[serde(default)]
    volumes: Vec<String>,
    cpus: Option<u8>,
    memory_mib: Option<u32>,
    #[serde(default)]
    read_only: bool,
    overlay: Option<PathBuf>,
    size: Option<ByteSize>,
    quota: Option<ByteSize>,
    #[serde(default)]
    remove: bool,
}

impl CreateBody {
    pub fn parse(json: &[u8]) -> Result<(Listing, SandboxConfig), Refusal> {
        let body: Self = serde_json::from_slice(json).map_err(Refusal::failed)?;
        body.config().map_err(Refusal::failed)
    }

    fn config(self) -> Result<(Listing, SandboxConfig), String> {
        let image = ImageSpec {
            domain: self.domain,
            ephemeral: self.overlay.is_none() && !self.read_only,
            overlay: self.overlay,
            size: self.size,
            quota: self.quota,
            ..ImageSpec::new(self.image.clone())
        };
        image.validate(self.read_only)?;
        check_variables(&self.env)?;
        let config = SandboxConfig {
            image,
            read_only: self.read_only,
            cpus: self.cpus,
            memory_mib: self.memory_mib,
            network: Network {
                ports: parse_all(&self.ports, str::parse)?,
                is_open: self.net,
                allowed: parse_all(&self.net_allow, parse_network)?,
            },
            volumes: parse_all(&self.volumes, str::parse)?,
            program: Program {
                entrypoint: self.entrypoint,
                arguments: self.command,
                env: self.env,
                user: self.user,
                working_dir: self.working_dir,
                terminal: self.terminal.map(Terminal::Pseudo),
                has_input: self.interactive,
            },
            needs_agent: true,
            ..SandboxConfig::new(self.image)
        };
        Ok((Listing { name: self.name, outlasts: !self.remove }, config))
    }
}

fn parse_all<T>(texts: &[String], parse: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    texts.iter().map(|text| parse(text)).collect()
}

pub fn check_variables(env: &[String]) -> Result<(), String> {
    parse_all(env, crate::program::parse_variable).map(drop)
}
