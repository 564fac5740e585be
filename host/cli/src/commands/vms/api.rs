//! `api`.

use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{CreateBody, RestServer, absolute_origins};

use super::checkpoint::keep_copy;
use crate::args::Host;
use crate::commands::run::detached;
use crate::commands::services::notify_ready;
use crate::error::CommandResult;
use crate::output::say;
use crate::{allocator, limits, signals};

#[derive(Args)]
pub struct Api {
    /// [default: sandboxes-UID/api.sock in the state folder]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    host: Host,
}

pub fn api(Api { socket, host }: Api) -> CommandResult {
    if detached::is_keeper() {
        let mut request = Vec::new();
        io::stdin().read_to_end(&mut request).map_err(Refusal::failed)?;
        if let Ok(order) = serde_json::from_slice(&request) {
            return keep_copy(order);
        }
        let (listing, mut config) = CreateBody::parse(&request)?;
        config.image.origins = absolute_origins(&host.origins);
        return detached::keep(&host.settings(), listing, config);
    }
    allocator::keep_heaps_small();
    limits::allow_many_files();
    let registry = host.registry()?;
    let socket = socket.map_or_else(|| registry.api_socket(), Ok);
    let socket =
        socket.map_err(|why| Refusal::failed(format!("cannot make the socket's folder: {why}")))?;
    let signals = signals::ServiceSignals::new()?;
    let _server = RestServer::start(&socket, registry, detached::keeper_command)?;
    say(&format!("listening on {}", socket.display()));
    notify_ready();
    signals.run(|| {})?;
    Ok(ExitCode::SUCCESS)
}
