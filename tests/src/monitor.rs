//! A client of the monitor's REST API.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Cmd, Process, World, binary, guest, wait_until};

impl World {
    pub fn monitor_command(&self) -> Cmd {
        self.command(binary("rekindle-vmm"))
    }
}

/// The API on one socket. Each call makes a connection of its own.
pub struct Api {
    pub socket: PathBuf,
}

impl Api {
    /// Starts `rekindle-vmm` or `rekindle run` with an API, and waits until that listens.
    #[track_caller]
    pub fn start(command: Cmd, socket: &Path) -> (Process, Self) {
        let mut process = command.flag("--api-sock", socket).spawn();
        let api = Self::await_socket(&mut process, socket);
        (process, api)
    }

    #[track_caller]
    pub fn await_socket(process: &mut Process, socket: &Path) -> Self {
        wait_until("the API's socket", guest::LIMIT, || {
            assert!(process.is_running(), "{}", process.wait());
            UnixStream::connect(socket).is_ok()
        });
        Self { socket: socket.to_owned() }
    }

    pub fn connect(&self) -> Connection {
        let stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(guest::LIMIT / 8)).unwrap();
        Connection(BufReader::new(stream))
    }

    /// Sends a request, and leaves the response to be read.
    pub fn send(&self, method: &str, path: &str, body: &str) -> Connection {
        let mut connection = self.connect();
        let length = body.len();
        connection
            .write(format!("{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}"));
        connection
    }

    /// The body of a response that must be a 200.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let response = self.send("GET", path, "").response();
        assert_eq!(response.status, 200, "{response:?}");
        response.body
    }

    pub fn put(&self, path: &str, body: &Value) -> Response {
        self.send("PUT", path, &body.to_string()).response()
    }

    /// Waits until the healer has finished a verified drive, and returns the drive's status.
    #[track_caller]
    pub fn wait_until_whole(&self, drive: &str) -> Value {
        let mut status = Value::Null;
        wait_until("a whole disk", guest::LIMIT, || {
            // Each call takes time from the healer, which counts under emulation.
            std::thread::sleep(Duration::from_millis(250));
            status = self.get(&format!("/rekindle/drives/{drive}"));
            assert_ne!(status["healing"]["state"], "failed", "{status}");
            status["healing"]["state"] == "whole"
        });
        status
    }

    pub fn start_instance(&self) -> Connection {
        self.send("PUT", "/actions", &json!({"action_type": "InstanceStart"}).to_string())
    }
}

pub struct Connection(pub BufReader<UnixStream>);

impl Connection {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn response(&mut self) -> Response {
        let lines = self.0.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = head.first().expect("the monitor hung up").split(' ').nth(1).unwrap();
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
        let body = length.map_or(Value::Null, |length| {
            let text =
                std::io::read_to_string(self.0.by_ref().take(length.parse().unwrap())).unwrap();
            serde_json::from_str(&text).unwrap_or(Value::String(text))
        });
        Response { status: status.parse().unwrap(), body }
    }
}

#[must_use]
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: Value,
}

impl Response {
    #[track_caller]
    pub fn done(self) {
        assert_eq!((self.status, self.body), (204, Value::Null));
    }

    /// It is a 400 in Firecracker's shape, whose one line holds `cause`.
    #[track_caller]
    pub fn refuses(self, cause: &str) {
        let message = self.body["fault_message"].as_str().unwrap_or_default();
        assert!(message.contains(cause) && !message.contains('\n'), "no {cause:?} in {self:?}");
        assert_eq!((self.status, &self.body), (400, &json!({"fault_message": message})));
    }
}
