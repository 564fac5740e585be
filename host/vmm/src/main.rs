//! `rekindle-vmm` runs one microVM, and takes Firecracker's flags, configuration file and API.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rekindle_vmm::config::Config;
use rekindle_vmm::error::Error;
use rekindle_vmm::monitor::Monitor;
use rekindle_vmm::{FIRECRACKER_VERSION, api, threads};

/// Runs one microVM, whose drives can verify and heal themselves.
#[derive(Parser)]
struct Args {
    /// Where to serve the REST API
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    api_sock: PathBuf,

    /// The VM's name: up to 64 letters, digits and hyphens
    #[arg(long, default_value = "anonymous-instance", value_parser = instance_id)]
    id: String,

    /// Start at once, from this JSON file
    #[arg(long, value_name = "PATH")]
    config_file: Option<PathBuf>,

    /// Serve no API
    #[arg(long, requires = "config_file")]
    no_api: bool,

    /// The socket of `rekindle daemon`, for verified drives; @NAME is an abstract socket
    #[arg(long, value_name = "PATH", env = "REKINDLE_DAEMON_SOCKET")]
    daemon_socket: Option<PathBuf>,

    /// Print the version
    #[arg(long)]
    version: bool,
}

fn instance_id(id: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if (1..=64).contains(&id.len()) && id.chars().all(allowed) {
        Ok(id.to_owned())
    } else {
        Err("it must be 1 to 64 letters, digits and hyphens")
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    if args.version {
        let ours = env!("CARGO_PKG_VERSION");
        let _ = writeln!(io::stdout(), "Firecracker v{FIRECRACKER_VERSION}\nrekindle-vmm {ours}");
        return ExitCode::SUCCESS;
    }
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    threads::exit_on_panic();
    match run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", error.one_line());
            ExitCode::from(error.exit_status())
        }
    }
}

fn run(args: Args) -> Result<(), Error> {
    let config = args.config_file.as_deref().map(Config::from_file).transpose()?;
    let daemon_socket = args.daemon_socket.unwrap_or_else(rekindle_proto::default_socket);
    let (monitor, main_loop) = Monitor::new(args.id, daemon_socket, config);
    let _api = (!args.no_api).then(|| api::serve(&args.api_sock, monitor)).transpose()?;
    main_loop.run()
}
