//! An SSH agent whose key is the attester's. Nothing depends on its honesty.
//!
//! Its files are in devtmpfs, which every later `/dev` shows, so it needs nothing of the image.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use rekindle_witness::{MAX_BODY, Question};

use crate::tpm;

const SSHD_CONFIG: &str =
    "HostKey /dev/rekindle/ssh_host_key.pub\nHostKeyAgent /dev/rekindle/ssh-agent\n";
const RETRY_AFTER: Duration = Duration::from_millis(10);

pub fn listen(key: &[u8]) -> io::Result<UnixListener> {
    let folder = Path::new("/dev/rekindle");
    DirBuilder::new().mode(0o700).create(folder)?;
    fs::write(folder.join("sshd.conf"), SSHD_CONFIG)?;
    // sshd first takes it for a secret key, and would complain if others could read it.
    let mut private = File::options();
    private.write(true).create(true).mode(0o600);
    private.open(folder.join("ssh_host_key.pub"))?.write_all(key)?;
    UnixListener::bind(folder.join("ssh-agent"))
}

pub fn serve(listener: &UnixListener) -> ! {
    loop {
        let relay = |(client, _)| thread::Builder::new().spawn(move || relay(client));
        if listener.accept().and_then(relay).is_err() {
            thread::sleep(RETRY_AFTER);
        }
    }
}

fn relay(mut client: UnixStream) -> io::Result<()> {
    loop {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut request = [0; MAX_BODY];
        let request = request.get_mut(..u32::from_be_bytes(length) as usize);
        let request = request.ok_or(ErrorKind::InvalidData)?;
        client.read_exact(request)?;
        let answer = tpm::ask(Question::Agent, request)?.ok_or(ErrorKind::Other)?;
        client.write_all(&[&(answer.len() as u32).to_be_bytes()[..], &answer].concat())?;
    }
}
