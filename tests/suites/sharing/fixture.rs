//! A bootable `app` that was built on the second release of `base`, all of which is then deleted.

use std::fs;
use std::path::PathBuf;

use rekindle_e2e::updates::make_bootable_root;
use rekindle_e2e::{MIB, World, image, suite};

pub struct Fixture(pub PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        let publisher = World { repo: self.0.join("repo"), ..World::new() };
        fs::copy(&publisher.public_key, self.0.join("key.pub")).unwrap();
        let root = self.0.join("root");
        make_bootable_root(&root, "echo said $(cat /srv/note) $(sha256sum </srv/data)");
        image::noise(&root.join("srv/data"), MIB, 1);
        for (name, note, flags) in [
            ("base", "one", &[][..]),
            ("base", "two", &[]),
            ("app", "three", &["--base", "base"]),
            ("app", "four", &[]),
        ] {
            fs::write(root.join("srv/note"), note).unwrap();
            publisher.publish_command(&root, name).args(flags).ok();
        }
        publisher.rekindle("delete").arg("base").flag("--repo", &publisher.repo).ok();
        publisher.rekindle("pin").arg("app:1").flag("--repo", &publisher.repo).ok();
        publisher
            .rekindle("prune")
            .args(["--keep-retired", "0"])
            .flag("--repo", &publisher.repo)
            .ok();
    }
}
