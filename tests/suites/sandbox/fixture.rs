//! The images of this suite.

use std::ops::Deref;
use std::path::PathBuf;

use rekindle_e2e::sandboxes::Installed;
pub use rekindle_e2e::sandboxes::{Host, IDLE, NOBODY, pid_of};
use rekindle_e2e::{guest, suite};

pub struct Fixture(Installed);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(Installed(folder))
    }

    fn prepare(&self) {
        self.0.prepare(|publisher| {
            if suite::includes("network::nginx_serves_through_a_port") {
                publisher.publish_command(guest::file("a"), "debian").limit(guest::LIMIT).ok();
            }
        });
    }
}

impl Deref for Fixture {
    type Target = Installed;

    fn deref(&self) -> &Installed {
        &self.0
    }
}
