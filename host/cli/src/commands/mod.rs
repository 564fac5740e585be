//! The commands, and what those on a host have in common: finding a daemon.

pub mod attest;
pub mod disk;
pub mod doctor;
pub mod floors;
pub mod host;
pub mod patch;
pub mod publisher;
pub mod repository;
pub mod run;
pub mod services;
pub mod stage;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::CommandFactory;
use clap::error::ErrorKind;
use rekindle_daemon::{Config, Daemon};
use rekindle_disk::config::{ImageSpec, absolute_origin};
use rekindle_disk::drive::COMMAND_TIMEOUT;
use rekindle_disk::protocol::{Control, Refusal, client};

use crate::args::{Cli, Drive, Host, Image};

pub type Outcome = Result<ExitCode, Refusal>;

/// The host's daemon, or one that lasts as long as this does.
struct Service {
    socket: PathBuf,
    private: Option<Daemon>,
}

impl Service {
    fn ask(&self, request: Control) -> Result<Control, Refusal> {
        client::call(&self.socket, &request, COMMAND_TIMEOUT).map(|(reply, _)| reply)
    }
}

impl Host {
    fn config(&self) -> Result<Config, Refusal> {
        let default = Some(Path::new(Config::DEFAULT_PATH)).filter(|path| path.exists());
        let file = self.config.as_deref().or(default).map(Config::read);
        let mut config = file.transpose().map_err(Refusal::failed)?.unwrap_or_default();
        if self.state_dir.is_some() {
            // The configured socket belongs to a daemon on the configured folder.
            config.socket.take_if(|_| config.state_dir != self.state_dir);
            config.state_dir = self.state_dir.clone();
        }
        if !self.origins.is_empty() {
            config.origins = self.absolute_origins();
        }
        if !self.trust.is_empty() {
            config.trust = Some(self.trust.iter().cloned().map(Into::into).collect());
        }
        if !self.ca_certs.is_empty() {
            config.ca_certs.clone_from(&self.ca_certs);
        }
        Ok(config)
    }

    fn absolute_origins(&self) -> Vec<String> {
        self.origins.iter().map(|origin| absolute_origin(Path::new(""), origin)).collect()
    }

    fn running_daemon(&self) -> Result<Option<Service>, Refusal> {
        let socket = self.config()?.socket();
        Ok(rekindle_disk::os::socket::is_alive(&socket)
            .then_some(Service { socket, private: None }))
    }

    /// A running daemon trusts only what it was started with, so other trust needs another daemon.
    fn service(&self) -> Result<Service, Refusal> {
        let has_own_trust = !self.trust.is_empty() || !self.ca_certs.is_empty();
        if let Some(running) = self.running_daemon()?.filter(|_| !has_own_trust) {
            return Ok(running);
        }
        let daemon = Daemon::start_private(&self.config()?)?;
        Ok(Service { socket: daemon.socket().to_owned(), private: Some(daemon) })
    }
}

impl Image {
    fn spec(&self) -> ImageSpec {
        ImageSpec {
            origins: self.host.absolute_origins(),
            domain: self.domain.clone(),
            disk: self.disk.clone(),
            overwrite: self.overwrite,
            deadline: self.deadline,
            ..ImageSpec::new(self.image.clone())
        }
    }

    fn drive_spec(&self, drive: &Drive) -> ImageSpec {
        let spec = ImageSpec {
            overlay: drive.overlay.clone(),
            ephemeral: drive.overlay.is_none() && !drive.read_only,
            size: drive.size,
            quota: drive.quota,
            heal: drive.heal,
            heal_delay: drive.heal_delay,
            heal_rate: drive.heal_rate,
            scrub: drive.scrub,
            ..self.spec()
        };
        validated(spec, drive.read_only)
    }
}

/// Exits as for any wrong usage if the flags do not fit together.
fn validated(spec: ImageSpec, read_only: bool) -> ImageSpec {
    if let Err(why) = spec.validate(read_only) {
        Cli::command().error(ErrorKind::ArgumentConflict, why).exit();
    }
    spec
}
