//! The guest's root, with what programs expect in it.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, chroot, symlink};
use std::path::{Path, PathBuf};

use rekindle_agent::context::about;
use rekindle_agent::system;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move, mount_remount};

const ROOT_DRIVE: &str = "/dev/vda";
/// The agent's own files, which are in memory whatever the image is.
pub const OWN_FOLDER: &str = "/dev/.rekindle";
const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";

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

pub struct Root {
    is_read_only: bool,
}

impl Root {
    /// Makes the image this process's root. Even a read-only one takes mount points until it is sealed.
    pub fn enter(hostname: &str) -> io::Result<Self> {
        fs::create_dir_all("/root")?;
        let is_read_only =
            mount_ext4(ROOT_DRIVE, "/root").map_err(about("cannot mount the image"))?;
        // On a kernel without overlayfs, it does without what it has no mount point for.
        let is_writable = !is_read_only || cover_with_overlay().is_ok();
        std::env::set_current_dir("/root")?;
        mount_move(".", "/")?;
        chroot(".")?;

        for (path, kind, options) in MOUNTS {
            let made = fs::create_dir_all(path);
            if is_writable || made.is_ok() || path == "/dev" {
                made.and_then(|()| Ok(mount(kind, path, kind, MountFlags::NOSUID, options)?))
                    .map_err(about(format!("cannot mount {path}")))?;
            }
        }
        for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
            symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
        }
        fs::create_dir(OWN_FOLDER)?;
        rustix::system::sethostname(hostname.as_bytes())?;
        provide_names(hostname);
        system::raise_loopback().map_err(about("cannot bring up the loopback interface"))?;
        Ok(Self { is_read_only })
    }

    pub fn seal(self) -> io::Result<()> {
        match self.is_read_only {
            true => Ok(mount_remount("/", MountFlags::RDONLY, "")?),
            false => Ok(()),
        }
    }
}

/// Says whether the drive is read-only. If not, the file system is grown to fill it.
pub fn mount_ext4(drive: &str, folder: &str) -> io::Result<bool> {
    let try_mount =
        |flags, options| mount(drive, folder, "ext4", flags | MountFlags::NOATIME, options);
    if try_mount(MountFlags::empty(), c"").is_ok() {
        // The program may well run without the extra room.
        grow(drive, folder)
            .unwrap_or_else(|why| eprintln!("rekindle-agent: cannot fill {drive}: {why}"));
        return Ok(false);
    }
    try_mount(MountFlags::RDONLY, c"").map(|()| true).map_err(|why| match why {
        rustix::io::Errno::ROFS => {
            io::Error::other("it was not shut down cleanly; use it once with writing allowed")
        }
        why => about("it is no ext4")(why),
    })
}

fn grow(drive: &str, folder: &str) -> io::Result<()> {
    /// A file system may end this far before its drive, where a last group would be too small.
    const SLACK: u64 = 16 << 20;
    let mut drive = File::open(drive)?;
    let mut count = [0; 4];
    drive.read_exact_at(&mut count, 1024 + 4)?;
    let size = drive.seek(SeekFrom::End(0))?;
    let block = rustix::fs::statvfs(folder)?.f_bsize;
    match size > u64::from(u32::from_le_bytes(count)) * block + SLACK {
        true => system::resize_ext4(&File::open(folder)?, size / block),
        false => Ok(()),
    }
}

fn cover_with_overlay() -> io::Result<()> {
    fs::create_dir("/layer")?;
    mount("layer", "/layer", "tmpfs", MountFlags::empty(), None)?;
    ["/layer/upper", "/layer/work"].into_iter().try_for_each(fs::create_dir)?;
    // The upper folder lends the root its mode.
    fs::set_permissions("/layer/upper", fs::metadata("/root")?.permissions())?;
    let layers = c"lowerdir=/root,upperdir=/layer/upper,workdir=/layer/work";
    Ok(mount("overlay", "/root", "overlay", MountFlags::NOATIME, layers)?)
}

/// A program may well run without these files, as it must on a disk that is full.
fn provide_names(hostname: &str) {
    let own = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n"
    );
    let _ = cover(HOSTS, &[own.into_bytes(), fs::read(HOSTS).unwrap_or_default()].concat());
    if Path::new(HOSTNAME).exists() {
        let _ = cover(HOSTNAME, format!("{hostname}\n").as_bytes());
    }
    // The kernel shows here the name servers from its `ip=` argument.
    let resolver = fs::read_to_string("/proc/net/pnp").unwrap_or_default();
    if resolver.contains("nameserver") {
        let _ = cover("/etc/resolv.conf", resolver.as_bytes());
    }
}

/// Gives a guest that has resumed the name of its new VM. The files that it has changed keep their own.
pub fn rename(hostname: &str) {
    let old = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let _ = rustix::system::sethostname(hostname.as_bytes());
    for (path, before) in [(HOSTS, "127.0.1.1\t"), (HOSTNAME, "")] {
        let line = |name: &str| format!("{before}{name}\n");
        let renamed = |text: String| text.replacen(&line(&old), &line(hostname), 1);
        let _ = fs::read_to_string(cover_of(path))
            .and_then(|it| fs::write(cover_of(path), renamed(it)));
    }
}

fn cover_of(path: &str) -> PathBuf {
    Path::new(OWN_FOLDER).join(path.replace('/', "-"))
}

/// Mounts a file over `path`, so that a kept overlay holds nothing of this run.
fn cover(path: &str, content: &[u8]) -> io::Result<()> {
    let own = cover_of(path);
    fs::write(&own, content)?;
    if fs::symlink_metadata(path).is_err() {
        make_mount_point(path.as_ref(), false)?;
    }
    // It may be a link to the file of a service that does not run.
    let covered = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
    Ok(mount_bind(own, format!("/proc/self/fd/{}", covered.as_raw_fd()))?)
}

pub fn make_mount_point(path: &Path, is_folder: bool) -> io::Result<()> {
    match (is_folder, path.parent()) {
        _ if path.exists() => Ok(()),
        (false, Some(parent)) => fs::create_dir_all(parent).and_then(|()| fs::write(path, "")),
        _ => fs::create_dir_all(path),
    }
}

/// Leaves each of these file systems clean on its drive.
pub fn close<'a>(mount_points: impl Iterator<Item = &'a str>) {
    mount_points.for_each(|path| _ = mount_remount(path, MountFlags::RDONLY, ""));
    rustix::fs::sync();
}

pub fn drain_console() {
    let _ = rustix::termios::tcdrain(io::stdout());
}
