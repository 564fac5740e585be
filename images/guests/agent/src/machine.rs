//! The guest's drives, mounts and console.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, chroot, symlink};
use std::path::Path;

use rustix::mount::{MountFlags, mount, mount_move, mount_remount};
use rustix::termios::{self, OptionalActions, OutputModes};

use crate::context::about;
use crate::system;

const ROOT_DRIVE: &str = "/dev/vda";
const RESOLVER: &str = "/etc/resolv.conf";

/// Where, what, and its options.
const MOUNTS: [(&str, &str, &CStr); 7] = [
    ("/proc", "proc", c""),
    ("/sys", "sysfs", c""),
    ("/sys/fs/cgroup", "cgroup2", c""),
    ("/dev", "devtmpfs", c""),
    ("/dev/pts", "devpts", c"gid=5,mode=620,ptmxmode=666"),
    ("/dev/shm", "tmpfs", c"mode=1777"),
    ("/dev/mqueue", "mqueue", c""),
];

pub fn open_mailbox() -> io::Result<File> {
    fs::create_dir_all("/dev")?;
    mount("dev", "/dev", "devtmpfs", MountFlags::NOSUID, None)?;
    let drives = ('b'..='z').map(|letter| format!("/dev/vd{letter}"));
    let last = drives.take_while(|path| Path::new(path).exists()).last();
    let path =
        last.ok_or_else(|| io::Error::other("the kernel sees no drive; it needs virtio built in"))?;
    let mailbox = File::options().read(true).write(true).open(&path)?;
    // It is none of the program's business.
    fs::remove_file(path)?;
    Ok(mailbox)
}

/// Makes the image this process's root, with what programs expect mounted in it.
pub fn enter_root() -> io::Result<()> {
    fs::create_dir_all("/root")?;
    let try_mount = |flags| mount(ROOT_DRIVE, "/root", "ext4", flags | MountFlags::NOATIME, None);
    let is_writable = try_mount(MountFlags::empty()).is_ok();
    if is_writable {
        // The program may well run without the extra room.
        grow().unwrap_or_else(|why| eprintln!("rekindle-agent: cannot fill the drive: {why}"));
    } else {
        try_mount(MountFlags::RDONLY).map_err(about("cannot mount the image as ext4"))?;
    }
    std::env::set_current_dir("/root")?;
    mount_move(".", "/")?;
    chroot(".")?;

    for (path, kind, options) in MOUNTS {
        let made = fs::create_dir_all(path);
        // A read-only image that lacks a mount point does without.
        if is_writable || made.is_ok() {
            made.and_then(|()| Ok(mount(kind, path, kind, MountFlags::NOSUID, options)?))
                .map_err(about(format!("cannot mount {path}")))?;
        }
    }
    if Path::new(ROOT_DRIVE).exists() {
        for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
            symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
        }
    }
    // The kernel shows here the name server from its `ip=` argument.
    let resolver = fs::read_to_string("/proc/net/pnp").unwrap_or_default();
    if is_writable && resolver.contains("nameserver") {
        // It may be a link to the file of a service that does not run.
        let _ = fs::remove_file(RESOLVER);
        fs::create_dir_all("/etc")
            .and_then(|()| fs::write(RESOLVER, resolver))
            .map_err(about(RESOLVER))?;
    }
    system::raise_loopback().map_err(about("cannot bring up the loopback interface"))
}

/// Grows the file system to a drive that is larger than its image.
fn grow() -> io::Result<()> {
    /// A file system may end this far before its drive, where a last group would be too small.
    const SLACK: u64 = 16 << 20;
    let mut drive = File::open(ROOT_DRIVE)?;
    let mut count = [0; 4];
    drive.read_exact_at(&mut count, 1024 + 4)?;
    let size = drive.seek(SeekFrom::End(0))?;
    let block = rustix::fs::statvfs("/root")?.f_bsize;
    match size > u64::from(u32::from_le_bytes(count)) * block + SLACK {
        true => system::resize_ext4(&File::open("/root")?, size / block),
        false => Ok(()),
    }
}

/// Leaves a kept overlay with a clean file system.
pub fn close_root() {
    let _ = mount_remount("/", MountFlags::RDONLY, "");
    rustix::fs::sync();
}

/// The serial port, set to pass output as it is, since the host's terminal ends lines.
pub fn open_console() -> io::Result<File> {
    let console = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0)?);
    let mut modes = termios::tcgetattr(&console).map_err(about("the kernel has no console"))?;
    modes.output_modes -= OutputModes::OPOST;
    termios::tcsetattr(&console, OptionalActions::Now, &modes)?;
    Ok(console)
}

pub fn drain_console() {
    let _ = termios::tcdrain(io::stdout());
}
