//! Starts, watches and stops microVMs on verified images. `rekindle run` is a thin layer over this.
//!
//! It prints nothing, installs no signal handler and touches no terminal. One process can hold many
//! [`Sandbox`]es, and use each from any thread. Calls block, so async code needs `spawn_blocking`.
//!
//! ```no_run
//! use rekindle_sandbox::{Console, DaemonConfig, DaemonHandle, Sandbox, SandboxConfig};
//!
//! let daemon = DaemonHandle::find_or_start(&DaemonConfig::default())?;
//! let mut config = SandboxConfig::new("alpine".parse()?);
//! config.program.arguments = vec!["echo".into(), "hello".into()];
//! let sandbox = Sandbox::start(&daemon, config, Console::inherit()?)?;
//! assert_eq!(sandbox.wait()?.status(), 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api;
mod attester;
mod boot;
mod config;
mod daemon;
mod discovery;
mod exit;
mod installation;
mod monitor;
mod program;
mod sandbox;
mod shutdown;
mod snapshot;
mod supervisor;
mod trial;

pub use api::{ApiClient, PatchChange, PatchList, PatchStatus};
pub use attester::{Attestation, AttesterInfo};
pub use config::{DataDrive, IpConfig, SandboxConfig, Tap};
pub use daemon::DaemonHandle;
pub use discovery::{FoundVm, find_vms};
pub use exit::{Exit, ProgramExit};
pub use installation::{GuestFile, Installation};
pub use program::Program;
pub use rekindle_daemon::Config as DaemonConfig;
pub use rekindle_vmm::config::{ApplyBody, Mac, OnViolation, RevertBody};
pub use sandbox::{Console, Sandbox};
pub use trial::trial_boot;
