//! The file system under an overlay, which the daemon's cache may share.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::ByteSize;
use crate::drive::session::Session;
use crate::os::HostFile;
use crate::protocol::{Control, OverlayLimits, client};
use crate::space::{Quota, Usage, Volume};

/// Enough for a daemon to restart. The drive's other requests wait meanwhile.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(5);
/// After the daemon has freed nothing, it is left alone for this long, and ten times what it took.
const PAUSE: Duration = Duration::from_millis(500);

struct SharedVolume {
    overlay: Arc<HostFile>,
    keep_free: Option<u64>,
    socket: PathBuf,
    ask_at: Instant,
}

/// Holds writes to `overlay` to the host's limits, and to the drive's `own` quota.
pub(crate) fn quota(overlay: Arc<HostFile>, session: &Session, own: Option<ByteSize>) -> Quota {
    quota_on(overlay, session.opened.overlay_limits, &session.target.socket, own)
}

pub(crate) fn quota_on(
    overlay: Arc<HostFile>,
    host: OverlayLimits,
    daemon: &Path,
    own: Option<ByteSize>,
) -> Quota {
    let socket = daemon.to_owned();
    let volume =
        SharedVolume { overlay, keep_free: host.keep_free, socket, ask_at: Instant::now() };
    Quota::new(Box::new(volume), host.quota, own.map(|quota| quota.0))
}

impl Volume for SharedVolume {
    fn usage(&self) -> io::Result<Usage> {
        Ok(Usage {
            used: self.overlay.allocated()?,
            room: self.overlay.room_above(self.keep_free)?,
        })
    }

    fn make_room(&mut self, bytes: u64) -> bool {
        let began = Instant::now();
        if began < self.ask_at {
            return false;
        }
        let request = Control::MakeRoom { bytes };
        let file = Some(self.overlay.file());
        let response = client::call_with(&self.socket, &request, file, DAEMON_TIMEOUT);
        let has_freed = matches!(response, Ok((Control::Freed { bytes: 1.. }, _)));
        if !has_freed {
            self.ask_at = began + PAUSE + 10 * began.elapsed();
        }
        has_freed
    }
}
