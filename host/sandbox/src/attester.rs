//! A TPM for the guest. Its attester is a thread of this process.

use std::fs::Permissions;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rekindle_attest::{Attester, Settings};
use rekindle_disk::protocol::Refusal;
use rekindle_vmm::config::{AttestationConfig, OnViolation};
use tempfile::TempDir;

pub struct Attestation {
    pub attester: Settings,
    pub on_violation: OnViolation,
}

/// What a tenant needs to know of an attester.
#[derive(Clone, Debug)]
pub struct AttesterInfo {
    pub ssh_host_key: Option<String>,
    /// Where verifiers connect.
    pub address: Option<SocketAddr>,
}

impl AttesterInfo {
    pub fn of(attester: &Attester) -> Self {
        Self { ssh_host_key: attester.ssh_host_key(), address: attester.address() }
    }
}

pub struct AttesterThread {
    pub info: AttesterInfo,
    pub config: AttestationConfig,
    is_dropped: Arc<AtomicBool>,
    _socket_folder: TempDir,
}

impl AttesterThread {
    pub fn start(Attestation { attester, on_violation }: Attestation) -> Result<Self, Refusal> {
        let failed = |why| Refusal::failed(format!("cannot start the attester: {why}"));
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("rekindle-").permissions(private).tempdir();
        let folder = folder.map_err(failed)?;
        let socket = folder.path().join("attester.sock");
        let attester = Attester::start(&socket, attester).map_err(Refusal::failed)?;
        let info = AttesterInfo::of(&attester);
        let path = folder.path().to_owned();
        let is_dropped = Arc::new(AtomicBool::new(false));
        let is_expected = is_dropped.clone();
        let serve = move || {
            // Removed at once, so that a process that is killed later leaves nothing.
            if let Err(why) = attester.run(|| drop(std::fs::remove_dir_all(path)))
                && !is_expected.load(SeqCst)
            {
                tracing::error!("the attester has lost its monitor: {why}");
            }
        };
        std::thread::Builder::new().name("attester".to_owned()).spawn(serve).map_err(failed)?;
        Ok(Self {
            info,
            config: AttestationConfig { socket, on_violation },
            is_dropped,
            _socket_folder: folder,
        })
    }
}

impl Drop for AttesterThread {
    /// If no monitor has come, the thread still waits for one. A connection that closes ends it.
    fn drop(&mut self) {
        self.is_dropped.store(true, SeqCst);
        let _ = UnixStream::connect(&self.config.socket).and_then(|stream| {
            stream.shutdown(Shutdown::Write)?;
            stream.set_read_timeout(Some(Duration::from_secs(1)))?;
            io::copy(&mut &stream, &mut io::sink())
        });
    }
}
