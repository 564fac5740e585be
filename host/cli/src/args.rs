//! The flags that several commands share, and their typed form. Comments on fields are the help text.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::Args;
use rekindle_daemon::Config;
use rekindle_disk::config::{ByteSize, HealMode, ImageSpec, Period};
use rekindle_disk::protocol::Refusal;
use rekindle_format::{ImageName, ImageRef, Selector};
use rekindle_sandbox::{DaemonHandle, HostSettings, Registry, absolute_origins};

use crate::error::Error;

/// Flags take the place of the same settings in the configuration file.
#[derive(Args)]
#[command(next_help_heading = "Host")]
pub struct Host {
    /// A URL or a folder that serves the repository; repeat it for fail-over
    #[arg(long = "origin", value_name = "URL|DIR")]
    pub origins: Vec<String>,
    /// A public key whose releases are accepted; may be repeated
    #[arg(long, value_name = "KEY.pub")]
    pub trust: Vec<PathBuf>,
    /// Certificates to trust for HTTPS origins, beside the system's; may be repeated
    #[arg(long = "ca-cert", value_name = "FILE")]
    pub ca_certs: Vec<PathBuf>,
    /// A file with an age identity, for encrypted releases; may be repeated
    #[arg(long, value_name = "FILE")]
    pub decrypt_with: Vec<PathBuf>,
    #[command(flatten)]
    pub place: Registered,
}

/// All that it takes to find a VM.
#[derive(Args, Clone)]
#[command(next_help_heading = "Host")]
pub struct Registered {
    /// [default: /var/lib/rekindle for root, ~/.local/state/rekindle for others]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The host's configuration [default: /etc/rekindle/rekindle.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "REKINDLE_CONFIG")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Image {
    /// NAME, NAME:CHANNEL or NAME:VERSION
    pub image: ImageRef,
    /// The trust domain, as the configuration names it
    #[arg(long, value_name = "NAME")]
    pub domain: Option<String>,
    /// The file or device that holds the image [default: one in the state folder]
    #[arg(long, value_name = "FILE")]
    pub disk: Option<PathBuf>,
    /// Write over a disk or an export's file even if it holds something else
    #[arg(long)]
    pub overwrite: bool,
    /// How long to wait for an origin that is away [default: 10m for a guest's read, else 30s]
    #[arg(long, value_name = "PERIOD")]
    pub deadline: Option<Period>,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
#[command(next_help_heading = "Drive")]
pub struct Drive {
    /// Refuse the guest's writes
    #[arg(long, conflicts_with = "size")]
    pub read_only: bool,
    /// Keep the guest's writes in this file [default: they are thrown away]
    #[arg(long, value_name = "FILE")]
    pub overlay: Option<PathBuf>,
    /// Make the drive larger than the image
    #[arg(long)]
    pub size: Option<ByteSize>,
    /// The most space that the overlay may take
    #[arg(long, value_name = "SIZE")]
    pub quota: Option<ByteSize>,
    /// Background healing
    #[arg(long, value_name = "on|off|delayed", default_value = "on")]
    pub heal: HealMode,
    /// How long a delayed healer waits [default: 30s]
    #[arg(long, value_name = "PERIOD")]
    pub heal_delay: Option<Period>,
    /// The most that the healer repairs in a second
    #[arg(long, value_name = "SIZE")]
    pub heal_rate: Option<ByteSize>,
    /// Look over a whole disk again this often
    #[arg(long, value_name = "PERIOD")]
    pub scrub: Option<Period>,
}

#[derive(Args)]
#[command(next_help_heading = "Drive")]
pub struct Recording {
    /// List the blocks that the guest reads in this file, for `publish --profile`
    #[arg(long, value_name = "FILE")]
    pub record_profile: Option<PathBuf>,
}

impl Host {
    pub fn settings(&self) -> HostSettings {
        HostSettings {
            origins: self.origins.clone(),
            trust: self.trust.clone(),
            ca_certs: self.ca_certs.clone(),
            decrypt_with: self.decrypt_with.clone(),
            ..self.place.settings()
        }
    }

    pub fn config(&self) -> Result<Config, Refusal> {
        self.settings().config()
    }

    pub fn registry(&self) -> Result<Registry, Refusal> {
        Registry::open(&self.config()?)
    }

    pub fn daemon(&self) -> Result<DaemonHandle, Refusal> {
        DaemonHandle::of_host(&self.settings())
    }
}

impl Registered {
    fn settings(&self) -> HostSettings {
        let Self { state_dir, config } = self.clone();
        HostSettings { state_dir, config, ..HostSettings::default() }
    }

    pub fn registry(&self) -> Result<Registry, Refusal> {
        Registry::open(&self.settings().config()?)
    }
}

impl Image {
    /// For a command that has no guest.
    pub fn spec(&self, heal_rate: Option<ByteSize>) -> Result<ImageSpec, Error> {
        validated(ImageSpec { heal_rate, ..self.base_spec() }, true)
    }

    pub fn drive_spec(&self, drive: &Drive, recording: &Recording) -> Result<ImageSpec, Error> {
        let spec = ImageSpec {
            overlay: drive.overlay.clone(),
            ephemeral: drive.overlay.is_none() && !drive.read_only,
            size: drive.size,
            quota: drive.quota,
            heal: drive.heal,
            heal_delay: drive.heal_delay,
            heal_rate: drive.heal_rate,
            scrub: drive.scrub,
            ..self.base_spec()
        };
        Ok(ImageSpec {
            record_profile: recording.record_profile.clone(),
            ..validated(spec, drive.read_only)?
        })
    }

    fn base_spec(&self) -> ImageSpec {
        ImageSpec {
            origins: absolute_origins(&self.host.origins),
            domain: self.domain.clone(),
            disk: self.disk.clone(),
            overwrite: self.overwrite,
            deadline: self.deadline,
            ..ImageSpec::new(self.image.clone())
        }
    }
}

fn validated(spec: ImageSpec, read_only: bool) -> Result<ImageSpec, Error> {
    spec.validate(read_only).map(|()| spec).map_err(Error::Usage)
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| "write an address and a port, such as 127.0.0.1:8080".to_owned())
}

/// `NAME` alone selects no channel.
pub fn selection(text: &str) -> Result<(ImageName, Option<Selector>), String> {
    let ImageRef { name, selector } = text.parse().map_err(|why| format!("{why}"))?;
    Ok((name, text.contains(':').then_some(selector)))
}

pub fn release(text: &str) -> Result<(ImageName, u64), String> {
    match text.parse().map_err(|why| format!("{why}"))? {
        ImageRef { name, selector: Selector::Version(version) } => Ok((name, version)),
        ImageRef { name, .. } => Err(format!("name a version, such as {name}:3")),
    }
}
