//! Two identities, and two encrypted releases of a bootable `os` for the first.

use std::fs;
use std::path::PathBuf;

use rekindle_e2e::updates::{Site, make_bootable_root};
use rekindle_e2e::{Cmd, MIB, World, image, suite};

/// The guest answers each line on its console, unless it is to end at once.
const SCRIPT: &str = r#"echo said $(cat /srv/note) $(sha256sum </srv/data)
    while [ "$stay" ] && read line; do echo "heard $line after $last."; last=$line; done"#;

pub struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        for name in ["alice", "bob"] {
            Cmd::new("age-keygen").flag("-o", self.path(name)).ok();
            let recipient = Cmd::new("age-keygen").flag("-y", self.path(name)).ok().stdout;
            fs::write(self.path(&format!("{name}.pub")), recipient.trim()).unwrap();
        }
        let publisher = World { repo: self.0.join("repo"), ..World::new() };
        fs::copy(&publisher.key, self.path("key")).unwrap();
        fs::copy(&publisher.public_key, self.path("key.pub")).unwrap();
        let root = self.0.join("root");
        make_bootable_root(&root, SCRIPT);
        image::noise(&root.join("srv/data"), MIB, 1);
        for note in ["one", "two"] {
            fs::write(root.join("srv/note"), note).unwrap();
            let publish = publisher
                .publish_command(&root, "os")
                .flag("--encrypt-to", self.recipient("alice"));
            publish.flag("--decrypt-with", self.path("alice")).ok();
        }
    }
}

impl Fixture {
    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().to_owned()
    }

    pub fn recipient(&self, name: &str) -> String {
        fs::read_to_string(self.path(&format!("{name}.pub"))).unwrap()
    }

    /// The secret line of an identity.
    pub fn secret(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap().lines().last().unwrap().to_owned()
    }

    /// With a disk that is published as `os` for Alice, on a host that has her key.
    pub fn site(&self, mut site: Site) -> Site {
        site.host_flags = vec!["--decrypt-with".to_owned(), self.path("alice")];
        site.publish("os", &["--encrypt-to", &self.recipient("alice")]);
        site
    }
}
