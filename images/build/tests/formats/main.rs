//! Each form in which a source comes gives the same release as its clean twin, or is refused by its
//! cause. Real tools write the inputs wherever Debian has one.

#[path = "../common/mod.rs"]
mod common;

mod archives;
mod containers;
mod disks;

use std::fs;
use std::process::Command;

use common::Publisher;
use rekindle_build::PublishReport;

impl Publisher {
    #[track_caller]
    fn shell(&self, script: &str) {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
        let ran = Command::new("bash").args(["-ec", &script]).current_dir(self.path("")).output();
        let ran = ran.unwrap();
        assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
    }

    #[track_caller]
    fn report(&self, source: &str) -> PublishReport {
        self.publish(|options| options.source = self.path(source)).unwrap()
    }

    /// Runs `script`, which makes `out`. That must repeat the first release.
    #[track_caller]
    fn assert_twin(&self, script: &str) -> PublishReport {
        self.shell(&format!("rm -rf out; {script}"));
        let report = self.publish(|options| options.source = self.path("out")).expect(script);
        assert_eq!((report.version, report.changed), (1, false), "{script}");
        report
    }

    #[track_caller]
    fn assert_refused(&self, script: &str, words: &str) {
        self.shell(&format!("rm -rf out; {script}"));
        self.refusal(|options| options.source = self.path("out"), words);
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }
}
