//! A guest like a serverless function, for snapshots: Debian with a Python server, on the small kernel.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rekindle_format::snapshot::Snapshot;
use serde_json::{Value, json};

use crate::{Api, Cmd, MIB, Process, Response, guest, image, project_root};

pub const MEMORY_MIB: u64 = 256;
const ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=k panic=-1 ip=192.0.2.2::192.0.2.1:255.255.255.0::eth0:off";

/// Image A with the server, and with the noise of the file `data` beside `root` as `/data`.
pub fn make_root(root: &Path) {
    Cmd::new("cp")
        .args(["--sparse=always", "--no-preserve=mode"])
        .arg(guest::file("a"))
        .arg(root)
        .ok();
    let data = root.with_file_name("data");
    image::noise(&data, MIB, 7);
    for (file, name) in
        [(project_root().join("tests/src/function.py"), "function.py"), (data, "data")]
    {
        Cmd::new("debugfs").arg("-wR").arg(format!("write {file:?} {name}")).arg(root).ok();
    }
}

/// A monitor of ours or a stock one, in a folder of its own.
pub struct Vm {
    pub process: Process,
    pub api: Api,
    pub folder: PathBuf,
    pub tracks_dirty_pages: bool,
}

impl Vm {
    /// `monitor` may be `rekindle run` too.
    pub fn launch(monitor: Cmd, folder: PathBuf) -> Self {
        std::fs::create_dir_all(&folder).unwrap();
        let monitor = monitor.current_dir(&folder).limit(guest::LIMIT);
        let (process, api) = Api::start(monitor, &folder.join("api.sock"));
        Self { process, api, folder, tracks_dirty_pages: false }
    }

    /// Boots from `root`, and returns once the server has answered its first request.
    pub fn boot(&mut self, kernel: &Path, mut root: Value, vcpus: u8, has_network: bool) {
        let arguments =
            if has_network { ARGUMENTS } else { ARGUMENTS.split(" ip=").next().unwrap() };
        let arguments = format!("{arguments} init=/usr/bin/python3 -- /function.py");
        (root["drive_id"], root["is_root_device"]) = (json!("root"), json!(true));
        for (path, body) in [
            ("/boot-source", json!({"kernel_image_path": kernel, "boot_args": arguments})),
            (
                "/machine-config",
                json!({"vcpu_count": vcpus, "mem_size_mib": MEMORY_MIB, "track_dirty_pages": self.tracks_dirty_pages}),
            ),
            ("/drives/root", root),
            ("/vsock", json!({"guest_cid": 3, "uds_path": "vsock"})),
        ] {
            self.api.put(path, &body).done();
        }
        self.api.start_instance().response().done();
        guest::wait_for_text(&mut self.process, "the server is ready");
        assert_eq!(self.hello().0, 1);
    }

    pub fn set_state(&self, state: &str) -> Response {
        self.api.send("PATCH", "/vm", &json!({ "state": state }).to_string()).response()
    }

    /// Pauses the VM. The files are `state` and `state.memory`.
    pub fn save(&self, kind: &str, state: &Path) -> Response {
        self.set_state("Paused").done();
        let memory = state.with_extension("memory");
        let body = json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory});
        self.api.put("/snapshot/create", &body)
    }

    /// Loads and resumes what [`Vm::save`] wrote, with the fields of `more`.
    pub fn load(&self, state: &Path, more: Value) -> Response {
        let memory =
            json!({"backend_type": "File", "backend_path": state.with_extension("memory")});
        let mut body = json!({"snapshot_path": state, "mem_backend": memory, "resume_vm": true});
        body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        self.api.put("/snapshot/load", &body)
    }

    /// Sends the server a line, and leaves its answer to be read.
    pub fn begin(&self, line: &str) -> UnixStream {
        begin(&self.folder.join("vsock"), line)
    }

    pub fn ask(&self, line: &str) -> String {
        ask(&self.folder.join("vsock"), line)
    }

    /// How often the server has been greeted, and some random bytes.
    pub fn hello(&self) -> (u64, String) {
        let answer = self.ask("hello");
        let (count, random) = answer.split_once(' ').expect(&answer);
        (count.parse().unwrap(), random.to_owned())
    }
}

fn begin(vsock: &Path, line: &str) -> UnixStream {
    let mut stream = UnixStream::connect(vsock).unwrap();
    stream.set_read_timeout(Some(guest::LIMIT / 4)).unwrap();
    writeln!(stream, "CONNECT 80").unwrap();
    let mut byte = [0];
    while byte != *b"\n" {
        stream.read_exact(&mut byte).expect("the guest takes no stream");
    }
    writeln!(stream, "{line}").unwrap();
    stream
}

/// Sends a line to the server behind `vsock`, and returns its answer.
pub fn ask(vsock: &Path, line: &str) -> String {
    io::read_to_string(begin(vsock, line)).unwrap().trim().to_owned()
}

/// Changes a state file, and gives it a right checksum again.
pub fn edit_state(from: &Path, to: &Path, change: impl FnOnce(&mut Value)) {
    let mut snapshot: Snapshot = Snapshot::decode(&std::fs::read(from).unwrap()).unwrap();
    change(&mut snapshot.machine);
    std::fs::write(to, snapshot.encode().unwrap()).unwrap();
}

/// Each emulated machine measures its processor's rate a little differently, and cannot change it.
pub fn forget_processor_rate(state: &Path) {
    edit_state(state, state, |saved| {
        let vcpus = saved["machine"]["vcpus"].as_array_mut().unwrap();
        vcpus.iter_mut().for_each(|vcpu| vcpu["tsc_khz"] = 0.into());
    });
}

pub fn non_zero_bytes(memory: &Path) -> u64 {
    let bytes = std::fs::read(memory).unwrap();
    4096 * bytes.chunks(4096).filter(|page| !rekindle_format::is_zero(page)).count() as u64
}
