//! The folder of all VMs: claims names in it, finds them, and clears away those that have ended.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rekindle_daemon::Config;
use rekindle_disk::config::default_state_dir;
use rekindle_disk::os::socket::{Socket, is_alive};
use rekindle_disk::protocol::Refusal;
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::geteuid;

use super::record::{KEEPER_SOCKET, Record, SOCKETS, VmInfo, now};
use super::vm::Vm;
use crate::folder::Folder;
use crate::name::Name;

/// How many VMs that have ended keep their records and logs, and for how many seconds.
const MAX_ENDED: usize = 32;
const KEPT_FOR: u64 = 24 * 3600;
const TIDY_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Registry {
    root: PathBuf,
}

impl Registry {
    /// That of this process's user. It lies in the state folder or, for one who only uses its daemon,
    /// in that user's own.
    pub fn open(host: &Config) -> Result<Self, Refusal> {
        let uid = geteuid().as_raw();
        let state = match rustix::fs::access(host.state_dir(), Access::WRITE_OK | Access::EXEC_OK) {
            Ok(()) | Err(Errno::NOENT) => host.state_dir(),
            Err(_) => default_state_dir(),
        };
        let root = state.join(format!("sandboxes-{uid}"));
        match fs::symlink_metadata(&root) {
            Ok(found) if found.uid() != uid || found.mode() & 0o077 != 0 => Err(Refusal::failed(
                format!("{root:?} must be a folder that belongs to this user, with the mode 0700"),
            )),
            _ => Ok(Self { root }),
        }
    }

    pub fn volume_dir(&self) -> PathBuf {
        self.root.join("volumes")
    }

    /// Where the REST API is served by default.
    pub fn api_socket(&self) -> io::Result<PathBuf> {
        make_private(&self.root).map(|()| self.root.join("api.sock"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join("vms").join(name)
    }

    pub(super) fn failed(&self, why: io::Error) -> Refusal {
        Refusal::failed(format!("cannot use {:?}: {why}", self.root))
    }

    /// Whoever makes or removes a VM's folder holds it.
    fn lock(&self) -> io::Result<File> {
        File::open(self.path("")).and_then(|folder| folder.lock().map(|()| folder))
    }

    /// `None` if there is no such VM.
    pub fn get(&self, name: &Name) -> Result<Option<Vm>, Refusal> {
        match Folder::open(&self.path(name.as_str())) {
            Ok(folder) => Ok(Some(Vm { name: name.clone(), folder })),
            Err(why) if why.kind() == ErrorKind::NotFound => Ok(None),
            Err(why) => Err(self.failed(why)),
        }
    }

    pub fn find(&self, name: &Name) -> Result<Vm, Refusal> {
        self.get(name)?.ok_or_else(|| Refusal::failed(format!("there is no VM named {name}")))
    }

    /// The oldest first. It also clears away what dead VMs have left, and records that have expired.
    pub fn list(&self) -> Result<Vec<VmInfo>, Refusal> {
        let _lock = match self.lock() {
            Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            lock => lock.map_err(|why| self.failed(why))?,
        };
        let folders = fs::read_dir(self.path("")).map_err(|why| self.failed(why))?;
        let mut all = Vec::from_iter(folders.flatten().filter_map(|it| tidy(&it.path())));
        all.sort_by_key(|vm| std::cmp::Reverse(vm.ended_at));
        let mut ended = 0;
        all.retain(|vm| {
            let Some(end) = vm.ended_at else { return true };
            ended += 1;
            let is_kept = ended <= MAX_ENDED && now().saturating_sub(end) < KEPT_FOR;
            is_kept || fs::remove_dir_all(self.path(vm.name.as_str())).is_err()
        });
        all.sort_by(|one, other| (one.started_at, &one.name).cmp(&(other.started_at, &other.name)));
        Ok(all)
    }

    /// Nobody may ever list them. It reads every record, so a start does this only now and then.
    pub(super) fn tidy_if_due(&self) {
        let marker = self.root.join("tidied");
        let age = fs::metadata(&marker).ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        if age.is_none_or(|age| age > TIDY_EVERY) && fs::write(marker, "\n").is_ok() {
            let _ = self.list();
        }
    }

    /// A VM that has ended gives way, with its logs.
    pub(super) fn claim(&self, record: &Record) -> io::Result<(Folder, Socket)> {
        make_private(&self.path(""))?;
        let _lock = self.lock()?;
        let path = self.path(record.info.name.as_str());
        if let Ok(old) = Folder::open(&path) {
            if is_alive(&old.path(KEEPER_SOCKET)) {
                return Err(ErrorKind::AddrInUse.into());
            }
            fs::remove_dir_all(&path)?;
        }
        let fill = || {
            make_private(&path.join(SOCKETS))?;
            let folder = Folder::open(&path)?;
            record.write(&folder)?;
            let socket = Socket::bind(&folder.path(KEEPER_SOCKET)).map_err(io::Error::other)?;
            Ok((folder, socket))
        };
        fill().inspect_err(|_| drop(fs::remove_dir_all(&path)))
    }

    /// For its keeper, which holds the name until this returns.
    pub(super) fn remove(&self, name: &Name) {
        let _ = self.lock().and_then(|_lock| fs::remove_dir_all(self.path(name.as_str())));
    }
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn tidy(path: &Path) -> Option<VmInfo> {
    let folder = Folder::open(path).ok()?;
    match Record::read(&folder) {
        Ok((record, is_abandoned)) => {
            if is_abandoned {
                let _ = record.write(&folder);
            }
            if record.info.state.is_over() {
                let _ = fs::remove_dir_all(folder.path(SOCKETS));
                let _ = is_abandoned.then(|| fs::remove_file(folder.path(KEEPER_SOCKET)));
            }
            Some(record.info)
        }
        Err(_) if is_alive(&folder.path(KEEPER_SOCKET)) => None,
        // A power loss has cut it short.
        Err(_) => fs::remove_dir_all(path).ok().and(None),
    }
}
