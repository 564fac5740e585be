//! A TPM of a test's own: `swtpm`, behind a relay that counts its writes and can fail.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::{Cmd, Process, Scratch, wait_until};

const NV_WRITE: [u8; 4] = [0, 0, 1, 0x37];
const HEADER: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TpmFault {
    #[default]
    None,
    /// Hangs up on every command.
    Away,
    /// Answers no command.
    Silent,
    /// Never answers a write to an NV index, and does not carry it out.
    BeforeWrite,
    /// Carries it out, and never answers.
    AfterWrite,
}

#[derive(Default)]
struct State {
    fault: TpmFault,
    writes: usize,
    holding: usize,
}

pub struct Tpm {
    /// As Rekindle and `tpm2-tools` name it.
    pub device: String,
    state: Arc<Mutex<State>>,
    listeners: [TcpListener; 2],
    _swtpm: (Process, Scratch),
}

impl Tpm {
    pub fn start() -> Self {
        let scratch = Scratch::default();
        let socket = scratch.path("socket");
        let swtpm = Cmd::new("swtpm")
            .args(["socket", "--tpm2", "--flags", "not-need-init,startup-clear"])
            .flag("--tpmstate", format!("dir={}", scratch.root().display()))
            .flag("--server", format!("type=unixio,path={}", socket.display()))
            .spawn();
        wait_until("swtpm", Duration::from_secs(120), || UnixStream::connect(&socket).is_ok());

        // Clients look for the control channel on the next port.
        let (port, listeners) = std::iter::repeat_with(|| {
            let commands = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let port = commands.local_addr().unwrap().port();
            let control = TcpListener::bind((Ipv4Addr::LOCALHOST, port.checked_add(1)?)).ok()?;
            Some((port, [commands, control]))
        })
        .flatten()
        .next()
        .unwrap();
        let state = Arc::<Mutex<State>>::default();
        let (shared, turn) = (state.clone(), Mutex::new(()));
        serve(&listeners[0], move |client| relay(client, &socket, &turn, &shared));
        // All that they send there is to choose locality 0, which is the one in force.
        serve(&listeners[1], |mut client| {
            client.read_exact(&mut [0; 5])?;
            client.write_all(&[0; 4])
        });
        let device = format!("swtpm:host=127.0.0.1,port={port}");
        Self { device, state, listeners, _swtpm: (swtpm, scratch) }
    }

    pub fn set(&self, fault: TpmFault) {
        self.state.lock().unwrap().fault = fault;
    }

    /// How many writes to NV indexes have reached it.
    pub fn writes(&self) -> usize {
        self.state.lock().unwrap().writes
    }

    /// Whether a client is waiting for an answer that will not come.
    pub fn is_holding(&self) -> bool {
        self.state.lock().unwrap().holding > 0
    }

    /// One of `tpm2-tools`, such as `clear`, on this TPM.
    pub fn tool(&self, name: &str) -> Cmd {
        Cmd::new(format!("tpm2_{name}")).flag("--tcti", &self.device)
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        for listener in &self.listeners {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Read);
        }
    }
}

fn serve(
    listener: &TcpListener,
    work: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) {
    let (listener, work) = (listener.try_clone().unwrap(), Arc::new(work));
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            let work = work.clone();
            thread::spawn(move || work(client));
        }
    });
}

fn relay(
    mut client: TcpStream,
    socket: &Path,
    turn: &Mutex<()>,
    state: &Mutex<State>,
) -> io::Result<()> {
    loop {
        let command = read_message(&mut client)?;
        let (is_write, fault) = (command[6..HEADER] == NV_WRITE, state.lock().unwrap().fault);
        let carry_out = || {
            let _turn = turn.lock().unwrap();
            state.lock().unwrap().writes += usize::from(is_write);
            let mut swtpm = UnixStream::connect(socket)?;
            swtpm.write_all(&command)?;
            read_message(&mut swtpm)
        };
        match (fault, is_write) {
            (TpmFault::Away, _) => return Ok(()),
            (TpmFault::Silent, _) | (TpmFault::BeforeWrite, true) => break,
            (TpmFault::AfterWrite, true) => break drop(carry_out()?),
            _ => client.write_all(&carry_out()?)?,
        }
    }
    state.lock().unwrap().holding += 1;
    let _ = client.read(&mut [0]);
    state.lock().unwrap().holding -= 1;
    Ok(())
}

/// A command or a response, each of which has its size at the same place.
fn read_message(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut message = vec![0; HEADER];
    from.read_exact(&mut message)?;
    message.resize(u32::from_be_bytes(message[2..6].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut message[HEADER..]).map(|()| message)
}
