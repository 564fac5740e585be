//! Has the daemon fetch a release ahead of the next boot, and asks how that goes.

use std::path::Path;

use crate::config::ImageSpec;
use crate::drive::{COMMAND_TIMEOUT, Target};
use crate::protocol::{Control, Refusal, StagingStatus, client};

/// Blocks until the daemon has found the release and queued it.
pub fn stage(spec: &ImageSpec, socket: &Path) -> Result<StagingStatus, Refusal> {
    let target = Target::new(spec, socket, true);
    match client::call(socket, &Control::Stage(target.request.clone()), target.timeout())?.0 {
        Control::Staging { mut jobs } => jobs.pop().ok_or_else(client::nonsense),
        _ => Err(client::nonsense()),
    }
}

/// All the jobs that this socket may see. Blocks while the daemon is away.
pub fn staging(socket: &Path) -> Result<Vec<StagingStatus>, Refusal> {
    match client::call(socket, &Control::GetStaging, COMMAND_TIMEOUT)?.0 {
        Control::Staging { jobs } => Ok(jobs),
        _ => Err(client::nonsense()),
    }
}
