//! Firecracker's flags, and a few of our own. Comments on fields are the help text.

use std::path::PathBuf;

use clap::Parser;
use rekindle_vmm::api::http::DEFAULT_BODY_LIMIT;
use rekindle_vmm::log;

/// Where a jailed monitor looks for the daemon, since the jailer clears the environment.
const SOCKET_IN_JAIL: &str = "/rekindle.sock";

/// Runs one microVM, whose drives can verify and heal themselves.
#[derive(Parser)]
pub struct Args {
    /// Where to serve the REST API
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,
    /// The VM's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "anonymous-instance", value_parser = instance_id)]
    pub id: String,
    /// Start at once, from this JSON file
    #[arg(long, value_name = "PATH")]
    pub config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    pub no_api: bool,
    /// The largest body of a request
    #[arg(long, value_name = "BYTES", default_value_t = DEFAULT_BODY_LIMIT)]
    pub http_api_max_payload_size: usize,
    /// A JSON file for the metadata service
    #[arg(long, value_name = "PATH")]
    pub metadata: Option<PathBuf>,
    /// The most metadata [default: the largest body of a request]
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,
    /// Put the virtio devices on a PCI bus, where they can be added and removed while the VM runs
    #[arg(long)]
    pub enable_pci: bool,
    /// Log the time at which the guest says that it has booted
    #[arg(long)]
    pub boot_timer: bool,
    /// Print the version
    #[arg(long)]
    pub version: bool,
    /// Print the format version of the snapshots that this monitor takes
    #[arg(long)]
    pub snapshot_version: bool,
    /// Check a snapshot's state file, and print its format version
    #[arg(long, value_name = "PATH")]
    pub describe_snapshot: Option<PathBuf>,

    /// A file or FIFO for the log [default: standard error]
    #[arg(long, value_name = "PATH", help_heading = "Log and metrics")]
    log_path: Option<PathBuf>,
    /// Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long, help_heading = "Log and metrics")]
    level: Option<String>,
    /// Log only from modules whose path starts with this
    #[arg(long, help_heading = "Log and metrics")]
    module: Option<String>,
    /// Put the level in each line
    #[arg(long, help_heading = "Log and metrics")]
    show_level: bool,
    /// Put the source file and line in each line
    #[arg(long, help_heading = "Log and metrics")]
    show_log_origin: bool,
    /// A file or FIFO for the metrics
    #[arg(long, value_name = "PATH", help_heading = "Log and metrics")]
    pub metrics_path: Option<PathBuf>,

    /// Filter no system calls
    #[arg(long, help_heading = "Sandbox")]
    pub no_seccomp: bool,
    /// Also apply these filters, from Firecracker's seccompiler-bin
    #[arg(long, value_name = "PATH", conflicts_with = "no_seccomp", help_heading = "Sandbox")]
    pub seccomp_filter: Option<PathBuf>,
    /// Do not use Landlock
    #[arg(long, help_heading = "Sandbox")]
    pub no_landlock: bool,
    /// Open files only below these paths; may be repeated
    #[arg(long, value_name = "PATH", conflicts_with = "no_landlock", help_heading = "Sandbox")]
    pub allow_path: Vec<PathBuf>,

    /// The socket of `rekindle daemon`, for verified drives; @NAME is an abstract socket
    #[arg(long, value_name = "PATH", env = "REKINDLE_DAEMON_SOCKET")]
    daemon_socket: Option<PathBuf>,
    /// Hold the guest up while nobody reads its console, in place of dropping output
    #[arg(long)]
    pub lossless_console: bool,

    // The jailer's.
    #[arg(long, hide = true)]
    pub start_time_us: Option<u64>,
    #[arg(long, hide = true)]
    pub start_time_cpu_us: Option<u64>,
    #[arg(long, hide = true)]
    pub parent_cpu_time_us: Option<u64>,
}

fn instance_id(id: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_alphanumeric() || c == '-';
    if (1..=64).contains(&id.len()) && id.chars().all(allowed) {
        Ok(id.to_owned())
    } else {
        Err("it must be 1 to 64 letters, digits and hyphens")
    }
}

impl Args {
    pub fn log_settings(&self) -> Result<log::Settings, String> {
        Ok(log::Settings {
            log_path: self.log_path.clone(),
            level: self.level.clone().map(log::Level::try_from).transpose()?,
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        })
    }

    pub fn daemon_socket(&self) -> PathBuf {
        let in_jail = self.parent_cpu_time_us.map(|_| SOCKET_IN_JAIL.into());
        self.daemon_socket.clone().or(in_jail).unwrap_or_else(rekindle_disk::config::default_socket)
    }
}
