//! What stays running: an SSH agent whose key is the attester's, and a reporter of files' names.
//!
//! It lives in devtmpfs, which every later `/dev` shows, so it outlasts the initrd and needs nothing
//! of the image. Nothing depends on its honesty.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rekindle_witness::{HEADER_BYTES, MAX_BODY, NamedFile, Question, message};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::context::about;

/// The `@` has systemd spare it when it leaves an initrd.
pub const NAME: &str = "@rekindle-witness";
const SSHD_CONFIG: &str =
    "HostKey /dev/rekindle/ssh_host_key.pub\nHostKeyAgent /dev/rekindle/ssh-agent\n";
const AUDIT_READERS: u32 = 1;
const AUDIT_INTEGRITY_RULE: u16 = 1805;
const NETLINK_HEADER_BYTES: usize = 16;
/// So that one command names many files.
const GATHER_FOR: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(10);
const RETRIES: usize = 1000;

/// The sockets exist when this returns, so no record is missed and no sshd comes too early.
pub fn start(dev: &Path) -> io::Result<()> {
    // An attester without a policy has no key.
    let Some(key) = ask(dev, Question::HostKey, &[])? else { return Ok(()) };
    let folder = dev.join("rekindle");
    DirBuilder::new().mode(0o700).create(&folder)?;
    fs::write(folder.join("sshd.conf"), SSHD_CONFIG)?;
    // sshd first takes it for a secret key, and would complain if others could read it.
    let mut private = File::options();
    private.write(true).create(true).mode(0o600);
    private.open(folder.join("ssh_host_key.pub"))?.write_all(&key)?;
    let agent = OwnedFd::from(UnixListener::bind(folder.join("ssh-agent"))?);

    let null = || File::options().write(true).open(dev.join("null"));
    let audit = listen_to_audit().or_else(|why| {
        eprintln!("rekindle-witness: files will go unnamed, since the kernel has no audit: {why}");
        null().map(OwnedFd::from)
    })?;
    let mut service = Command::new("/rekindle-witness");
    service.arg0(NAME).current_dir(dev).stdin(agent).stdout(audit).stderr(null()?);
    service.spawn().map(drop).map_err(about("cannot start the service"))
}

fn listen_to_audit() -> io::Result<OwnedFd> {
    let family = AddressFamily::NETLINK;
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(netlink::AUDIT))?;
    net::bind(&socket, &SocketAddrNetlink::new(0, AUDIT_READERS))?;
    net::sockopt::set_socket_recv_buffer_size_force(&socket, 4 << 20)?;
    Ok(socket)
}

/// Standard input is the agent's socket, standard output that of audit, and the folder is `/dev`.
pub fn run() -> io::Error {
    thread::spawn(|| while report_names().is_ok() {});
    let listener = match io::stdin().as_fd().try_clone_to_owned() {
        Ok(socket) => UnixListener::from(socket),
        Err(why) => return why,
    };
    loop {
        let accepted = listener.accept();
        let relay = |(client, _)| thread::Builder::new().spawn(move || relay(client));
        if accepted.and_then(relay).is_err() {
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
        let answer = ask(Path::new("."), Question::Agent, request)?.ok_or(ErrorKind::Other)?;
        client.write_all(&[&(answer.len() as u32).to_be_bytes()[..], &answer].concat())?;
    }
}

/// Waits for a record, and reports the files in it and in those that soon follow.
fn report_names() -> io::Result<()> {
    let mut record = [0; 9000];
    let mut body = Vec::new();
    let mut flags = RecvFlags::empty();
    let send =
        |body: &mut Vec<u8>| drop(ask(Path::new("."), Question::Names, &std::mem::take(body)));
    loop {
        let size = match net::recv(io::stdout(), &mut record, flags) {
            Ok((size, _)) => size,
            Err(rustix::io::Errno::AGAIN) => break,
            Err(rustix::io::Errno::NOBUFS | rustix::io::Errno::INTR) => continue,
            Err(why) => return Err(why.into()),
        };
        let text = record.get(NETLINK_HEADER_BYTES..size).map(String::from_utf8_lossy);
        let text = text.filter(|_| record[4..6] == AUDIT_INTEGRITY_RULE.to_ne_bytes());
        let Some(file) = text.as_deref().and_then(NamedFile::from_audit) else { continue };
        if flags.is_empty() {
            thread::sleep(GATHER_FOR);
            flags = RecvFlags::DONTWAIT;
        }
        let encoded = file.encode();
        if body.len() + encoded.len() > MAX_BODY {
            send(&mut body);
        }
        body.extend(encoded);
    }
    send(&mut body);
    Ok(())
}

/// `None` if the attester refuses. The device takes one user at a time, so it is not kept open.
fn ask(dev: &Path, question: Question, body: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let open = || File::options().read(true).write(true).open(dev.join("tpm0"));
    let is_busy = |opened: &io::Result<File>| {
        let is_busy = opened.as_ref().is_err_and(|why| why.kind() == ErrorKind::ResourceBusy);
        is_busy.then(|| thread::sleep(RETRY_AFTER)).is_some()
    };
    let opened = std::iter::repeat_with(open).take(RETRIES).find(|opened| !is_busy(opened));
    let mut tpm = opened.unwrap_or_else(open).map_err(about("cannot open the TPM"))?;
    tpm.write_all(&message(question as u32, body))?;
    let mut response = [0; 4096];
    let size = tpm.read(&mut response)?;
    let answer = response.get(HEADER_BYTES..size).filter(|_| response[6..HEADER_BYTES] == [0; 4]);
    Ok(answer.map(<[u8]>::to_vec))
}
