//! What the cases share and only read: guest files, and a repository with two images.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rekindle_e2e::{Cmd, MIB, World, guest, image, suite};

pub struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Publishes the images `debian` and `small`, each from the file of that name.
    fn prepare(&self) {
        for name in ["kernel", "vmlinux", "initrd"] {
            symlink(guest::file(name), self.path(name)).unwrap();
        }
        symlink(guest::file("a"), self.path("debian")).unwrap();
        let digest = image::sha256(&self.path("debian"));
        fs::write(self.path("debian.sha256"), digest.to_string()).unwrap();
        image::noise(&self.path("small"), 2 * MIB, 1);

        let publisher = World { repo: self.path("repo"), ..World::new() };
        for name in ["debian", "small"] {
            publisher.publish_command(self.path(name), name).limit(guest::LIMIT).ok();
        }
        fs::copy(&publisher.public_key, self.path("key.pub")).unwrap();

        let export = publisher.host("export", "debian", &publisher.repo);
        let root_hash = export.flag("--verity", self.path("debian.verity")).ok().stdout;
        fs::write(self.path("debian.root-hash"), root_hash.trim()).unwrap();
    }
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A host that has nothing yet, and trusts the publisher.
    pub fn host(&self) -> World {
        World { repo: self.path("repo"), public_key: self.path("key.pub"), ..World::new() }
    }

    /// An initrd with which the guest runs `job`.
    pub fn initrd(&self, host: &World, job: &str) -> PathBuf {
        guest::add_job(&self.path("initrd"), job, &host.path("initrd"));
        host.path("initrd")
    }

    /// `rekindle run` of `image` on the file `disk`, with all but the command line.
    pub fn run(&self, host: &World, image: &str, origin: &str, disk: &Path, job: &str) -> Cmd {
        host.host("run", image, origin)
            .flag("--disk", disk)
            .flag("--kernel", self.path("kernel"))
            .flag("--initrd", self.initrd(host, job))
            .flag("--memory", "256")
            .limit(guest::LIMIT)
    }
}
