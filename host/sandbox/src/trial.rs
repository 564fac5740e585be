//! A trial boot. Some machines have a KVM that makes VMs and cannot run Linux, so only a boot tells.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rekindle_vmm::config::{BootSourceBody, ConfigFile};

use crate::monitor;

/// Returns how long it took. With no disk, a kernel that gets to the end of its boot says so, and
/// reboots.
pub fn trial_boot(monitor: &Path, kernel: &Path, limit: Duration) -> io::Result<Duration> {
    let mut config = ConfigFile::default();
    config.boot_source = Some(BootSourceBody {
        kernel_image_path: Some(kernel.to_owned()),
        boot_args: Some("console=ttyS0 quiet reboot=k panic=-1".to_owned()),
        ..BootSourceBody::default()
    });
    let mut output = monitor::memory_file("output")?;
    let mut command = monitor::command(monitor, &config, Vec::new())?;
    command.args(["--no-api", "--level", "Error"]);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let began = Instant::now();
    let mut child = command.spawn()?;
    while child.try_wait()?.is_none() {
        if began.elapsed() > limit {
            child.kill().and_then(|()| child.wait())?;
            return Err(io::Error::other(format!("it was not done after {limit:?}")));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut said = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut said))?;
    let said = String::from_utf8_lossy(&said);
    match said.contains("Unable to mount root fs") {
        true => Ok(began.elapsed()),
        false => Err(io::Error::other(said.lines().last().unwrap_or("it said nothing").to_owned())),
    }
}
