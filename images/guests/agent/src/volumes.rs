//! Mounts the host's folders and files, and named volumes.

use std::ffi::CString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use rekindle_agent::context::about;
use rekindle_agent::job::{Job, Mount, MountSource, VOLUME_FOLDER};
use rekindle_agent::pack::Source;
use rekindle_agent::protocol::Purpose;
use rekindle_agent::unpack::{Rules, unpack};
use rekindle_agent::user::User;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use crate::channel;
use crate::machine::{self, OWN_FOLDER};

/// Nothing is cached but the pages of mapped files, so the guest sees the host's changes at once.
const SHARE_OPTIONS: &str =
    "trans=fd,version=9p2000.L,access=client,cache=mmap,noxattr,msize=524288";

pub fn mount_all(job: &Job) -> io::Result<()> {
    job.mounts.iter().try_for_each(|volume| {
        let mounted = match volume.source {
            MountSource::Share { number, is_folder } => mount_share(job, volume, number, is_folder),
            MountSource::Drive(number) => mount_drive(volume, number),
        };
        mounted.map_err(about(format!("cannot mount the volume at {:?}", volume.path)))
    })
}

fn mount_share(job: &Job, volume: &Mount, number: usize, is_folder: bool) -> io::Result<()> {
    machine::make_mount_point(volume.path.as_ref(), is_folder)?;
    // The user may yet come from a volume. If there is none, the program's start says so.
    let (uid, gid) =
        User::in_image(job.program.user.as_deref()).map_or((0, 0), |it| (it.uid, it.gid));
    let host = channel::dial(&job.secret, Purpose::Share { number, uid, gid })?;
    let fd = host.as_raw_fd();
    let options = CString::new(format!("{SHARE_OPTIONS},rfdno={fd},wfdno={fd}"))?;
    let writes = if volume.read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    let flags = writes | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    mount("host", &volume.path, "9p", flags, &*options).map_err(|why| match why {
        Errno::NODEV => io::Error::other("the kernel needs CONFIG_9P_FS and CONFIG_NET_9P_FD"),
        why => why.into(),
    })
}

fn mount_drive(volume: &Mount, number: u8) -> io::Result<()> {
    let whole = format!("{OWN_FOLDER}/volume");
    fs::create_dir_all(&whole)?;
    let drive = format!("/dev/vd{}", char::from(b'a' + number));
    let is_read_only = machine::mount_ext4(&drive, &whole)?;
    let content = Path::new(&whole).join(VOLUME_FOLDER);
    let path = Path::new(&volume.path);
    if !is_read_only && path.is_dir() && fs::read_dir(&content)?.next().is_none() {
        seed(path, &content).map_err(about("cannot fill it from the image"))?;
    }
    machine::make_mount_point(path, true)?;
    mount_bind(content, path)?;
    if volume.read_only {
        mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(unmount(whole, UnmountFlags::empty())?)
}

/// An empty volume gets what the image has at its place, owners and all, whole or not at all.
fn seed(from: &Path, content: &Path) -> io::Result<()> {
    let copy = content.with_extension("new");
    match fs::remove_dir_all(&copy) {
        Err(why) if why.kind() != ErrorKind::NotFound => return Err(why),
        _ => {}
    }
    let source = Source::find(from, true)?;
    let rules = Rules { replaces: false, is_trusted: true, keeps_owners: true };
    let (mut reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        let packer = scope.spawn(|| source.pack(writer));
        let unpacked = unpack(&mut reader, &copy, from.file_name(), rules);
        io::copy(&mut reader, &mut io::sink())?;
        packer.join().map_err(|_| ErrorKind::Other)?.and(unpacked)
    })?;
    rustix::fs::syncfs(fs::File::open(&copy)?)?;
    fs::rename(copy, content)
}
