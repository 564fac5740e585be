//! `serve`, `daemon` and `blk`: each says where it listens, and runs until it is stopped.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use rekindle_devices::vhost_user;
use rekindle_disk::protocol::Refusal;
use rekindle_server::{Config, Server, TlsFiles};

use crate::args::{Drive, Host, Image, Recording, address};
use crate::error::CommandResult;
use crate::limits::allow_many_files;
use crate::output::{keep_log, say};
use crate::{allocator, signals};

#[derive(Args)]
pub struct Serve {
    /// The repository's folder
    #[arg(long, value_name = "DIR")]
    pub repo: PathBuf,
    /// Such as 127.0.0.1:8080; port 0 takes a free one
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: SocketAddr,
    /// The server's certificate and its chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's secret key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct Daemon {
    /// [default: daemon.sock in the state folder]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    #[command(flatten)]
    pub host: Host,
}

#[derive(Args)]
pub struct Blk {
    /// Where the front end connects
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub drive: Drive,
    #[command(flatten)]
    pub recording: Recording,
}

pub fn serve(args: Serve) -> CommandResult {
    allocator::keep_heaps_small();
    allow_many_files();
    let tls = args.tls_cert.zip(args.tls_key).map(|(cert, key)| TlsFiles { cert, key });
    let server = Server::bind(Config { repo: args.repo, listen: args.listen, tls })
        .map_err(Refusal::failed)?;
    say(&format!("listening on {}", server.url()));
    notify_ready();
    server.run().map_err(Refusal::failed)?;
    Ok(ExitCode::SUCCESS)
}

pub fn daemon(args: Daemon) -> CommandResult {
    allocator::keep_heaps_small();
    allow_many_files();
    let read = move || {
        let mut config = args.host.config()?;
        config.socket = args.socket.clone().or(config.socket);
        Ok(config)
    };
    let config = read()?;
    keep_log(config.log_format);
    let daemon = rekindle_daemon::Daemon::start(&config, read)?;
    let signals = signals::ServiceSignals::new()?;
    say(&format!("listening on {}", daemon.socket().display()));
    if let Some(address) = daemon.metrics_address() {
        say(&format!("metrics on http://{address}/metrics"));
    }
    notify_ready();
    signals.run(|| drop(daemon.reload()))?;
    Ok(ExitCode::SUCCESS)
}

pub fn blk(args: Blk) -> CommandResult {
    let spec = args.image.drive_spec(&args.drive, &args.recording)?;
    // First, so that a socket in use is refused before a disk is touched.
    let server = Arc::new(vhost_user::Server::bind(&args.socket).map_err(Refusal::failed)?);
    let daemon = args.image.host.daemon()?;
    let (drive, handle) = rekindle_disk::drive::open(&spec, args.drive.read_only, daemon.socket())?;
    rekindle_disk::os::allow_io_uring();
    let stopper = Arc::downgrade(&server);
    signals::on_stop(move |_| stopper.upgrade().iter().for_each(|server| server.stop()))?;
    say(&format!("listening on {}", args.socket.display()));
    notify_ready();
    server
        .serve(Box::new(drive), &handle.status().root_hash.to_string())
        .map_err(Refusal::failed)?;
    Ok(ExitCode::SUCCESS)
}

/// Tells systemd, if that started the process, so that units ordered after it find it listening.
pub fn notify_ready() {
    if let Err(why) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell the service manager at NOTIFY_SOCKET that it is ready: {why}");
    }
}
