//! The guest's side of the mailbox.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rekindle_agent::job::{Job, Outcome};
use rustix::fs::{Advice, fadvise};
use rustix::mount::{MountFlags, mount};

pub struct Mailbox(File);

impl Mailbox {
    /// It is the last drive.
    pub fn open() -> io::Result<Self> {
        fs::create_dir_all("/dev")?;
        mount("dev", "/dev", "devtmpfs", MountFlags::NOSUID, None)?;
        let drives = ('b'..='z').map(|letter| format!("/dev/vd{letter}"));
        let last = drives.take_while(|path| Path::new(path).exists()).last();
        let missing = || io::Error::other("the kernel sees no drive; it needs virtio built in");
        let path = last.ok_or_else(missing)?;
        let file = File::options().read(true).write(true).open(&path)?;
        fadvise(&file, 0, None, Advice::Random)?;
        // It is none of the program's business.
        fs::remove_file(path)?;
        Ok(Self(file))
    }

    /// From the drive itself, since a host that resumes a snapshot brings a new one.
    pub fn job(&self) -> Option<Job> {
        fadvise(&self.0, 0, None, Advice::DontNeed).ok()?;
        (&self.0).rewind().ok()?;
        Job::read(&self.0)
    }

    pub fn report(&self, outcome: &Outcome) -> io::Result<()> {
        self.0.write_all_at(&outcome.encode()?, 0)?;
        self.0.sync_all()
    }
}
