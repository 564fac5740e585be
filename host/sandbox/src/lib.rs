//! Starts, watches, copies and stops microVMs on verified images. `rekindle run` is a thin layer over this.
//!
//! It prints nothing, installs no signal handler and touches no terminal. One process can hold many
//! [`Sandbox`]es, and use each from any thread. Calls block, so async code needs `spawn_blocking`.
//!
//! ```no_run
//! use std::io::Write;
//!
//! use rekindle_sandbox::{DaemonConfig, DaemonHandle, Sandbox, SandboxConfig, Streams};
//!
//! let daemon = DaemonHandle::find_or_start(&DaemonConfig::default())?;
//! let mut config = SandboxConfig::new("alpine".parse()?);
//! config.program.arguments = vec!["echo".into(), "hello".into()];
//! let streams = Streams::without_input(|_, data| std::io::stdout().write_all(data));
//! let sandbox = Sandbox::start(&daemon, config, streams)?;
//! assert_eq!(sandbox.wait()?.status(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Keeper`] is a sandbox with a name, which other processes find through the [`Registry`].

mod agent;
mod api;
mod attester;
mod boot;
mod channel;
mod checkpoint;
mod config;
mod daemon;
mod detach;
mod devices;
mod discovery;
mod exit;
mod folder;
mod fork;
mod host;
mod installation;
mod monitor;
mod name;
mod net;
mod output;
mod program;
mod provenance;
mod registry;
mod rest;
mod sandbox;
mod share;
mod shutdown;
mod snapshot;
mod supervisor;
mod trial;
mod volumes;

pub use agent::{Agent, CopyOptions, Process};
pub use api::{ApiClient, PatchChange, PatchList, PatchStatus};
pub use attester::{Attestation, AttesterInfo};
pub use checkpoint::{
    CheckpointBody, CheckpointReport, ForkBody, ForkOrder, MAX_FORKS, is_overlay, publish_overlay,
    read_public_key, read_recipients, read_signer, refusal_of,
};
pub use config::{DataDrive, IpConfig, SandboxConfig, Tap};
pub use daemon::DaemonHandle;
pub use detach::{Launch, launch};
pub use discovery::{FoundVm, find_vms};
pub use exit::{Exit, ProgramExit};
pub use host::{HostSettings, absolute_origins};
pub use installation::{GuestFile, Installation};
pub use ipnet::IpNet;
pub use name::Name;
pub use net::{Network, PortMapping, Protocol, parse_network};
pub use output::{Output, Stream, Streams};
pub use program::{Program, parse_variable};
pub use registry::{Keeper, Listing, LogQuery, Registry, STOP_TIMEOUT, State, Vm, VmInfo};
pub use rekindle_agent::protocol::{Ended, ProcessSpec, Terminal, WindowSize};
pub use rekindle_daemon::Config as DaemonConfig;
pub use rekindle_vmm::config::{ApplyBody, Mac, OnViolation, RevertBody};
pub use rest::{CreateBody, RestServer};
pub use sandbox::Sandbox;
pub use trial::trial_boot;
pub use volumes::{Volume, VolumeSource};
