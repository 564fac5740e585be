//! Serves a folder or a file of the host to a guest, in 9P2000.L.
//!
//! The guest may be hostile, and may ignore how it was told to mount. So every file is held by a
//! descriptor, a step takes one name and follows no link, and only files and folders are ever opened.
//! The guest resolves links itself, within its own root.

mod node;
mod session;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use self::node::Node;
use self::session::Session;
use self::wire::{MAX_MESSAGE_BYTES, Reply};

pub struct Share {
    root: Arc<Node>,
    read_only: bool,
}

impl Share {
    pub fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        Ok(Self { root: Node::open_root(path)?.into(), read_only })
    }

    pub fn is_folder(&self) -> bool {
        self.root.is_folder()
    }

    /// Answers one request after another, until the stream ends. Unless this process is root, its
    /// user's files are shown as those of `uid` and `gid`.
    pub fn serve(&self, mut guest: &UnixStream, uid: u32, gid: u32) -> io::Result<()> {
        let shown_owner = (!rustix::process::geteuid().is_root()).then_some((uid, gid));
        let mut session = Session::new(self.root.clone(), self.read_only, shown_owner);
        let mut requests = BufReader::new(guest);
        let mut request = Vec::new();
        let mut reply = Reply::default();
        loop {
            let mut size = [0; 4];
            requests.read_exact(&mut size)?;
            let size = u32::from_le_bytes(size);
            if !(7..=MAX_MESSAGE_BYTES).contains(&size) {
                return Err(io::Error::other("a request has an impossible size"));
            }
            request.resize(size as usize - 4, 0);
            requests.read_exact(&mut request)?;
            session.answer(&request, &mut reply);
            guest.write_all(reply.finish())?;
        }
    }
}
