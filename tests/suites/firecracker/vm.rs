//! A VM whose guest runs the commands that a case types on its console.

use std::fs;
use std::io::{self, PipeWriter, Write};
use std::path::{Path, PathBuf};

use rekindle_e2e::{Api, Cmd, Process, Response, World, guest, image, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::Fixture;
use rekindle_e2e::openapi;

pub const ARGUMENTS: &str = "console=ttyS0 quiet reboot=k panic=-1 init=/init";

pub struct Vm {
    pub process: Process,
    pub api: Api,
    keyboard: PipeWriter,
    commands: usize,
    metrics: PathBuf,
}

impl Vm {
    pub fn spawn(monitor: Cmd, socket: &Path) -> Self {
        let (console, keyboard) = io::pipe().unwrap();
        let process = monitor.stdin(console).limit(guest::LIMIT / 8).spawn();
        let api = Api { socket: socket.to_owned() };
        Self { process, api, keyboard, commands: 0, metrics: socket.with_file_name("metrics") }
    }

    /// Waits until `monitor` listens at `socket`.
    pub fn launch(monitor: Cmd, socket: &Path) -> Self {
        let mut vm = Self::spawn(monitor, socket);
        vm.api = Api::await_socket(&mut vm.process, socket);
        vm
    }

    /// Our monitor, with nothing but metrics.
    pub fn blank(host: &World, flags: &[&str]) -> Self {
        let monitor =
            host.monitor_command().args(["--api-sock", "api.sock", "--metrics-path", "metrics"]);
        let monitor = monitor.flag("--daemon-socket", host.state.join("daemon.sock"));
        Self::launch(monitor.args(flags), &host.path("api.sock"))
    }

    /// Our monitor, with a kernel, a plain root drive and metrics, and not started yet.
    pub fn configure(fixture: &Fixture, host: &World) -> Self {
        let vm = Self::blank(host, &[]);
        vm.set_kernel(&fixture.path("kernel"));
        vm.set_root(json!({"path_on_host": fixture.path("root"), "is_read_only": true}));
        vm
    }

    pub fn set_kernel(&self, path: &Path) {
        self.put("/boot-source", json!({"kernel_image_path": path, "boot_args": ARGUMENTS}));
    }

    /// Its initrd has a driver for each device, and mounts the root with these options.
    pub fn set_debian_kernel(&self, host: &World, mount_options: &str) {
        let job = format!(
            "root=$(sed 's/.* root=//; s/ .*//' /proc/cmdline)
             until [ -e $root ]; do sleep 0.1; done
             mount -t ext4 -o {mount_options} $root /sysroot &&
             mount -t devtmpfs dev /sysroot/dev && exec chroot /sysroot /init"
        );
        guest::add_job(&guest::file("devices-initrd"), &job, &host.path("initrd"));
        let more = "stay_in_initrd cryptomgr.notests memhp_default_state=online_movable";
        let arguments = format!("{ARGUMENTS} {more}");
        let kernel = guest::file("vmlinux");
        self.put(
            "/boot-source",
            json!({"kernel_image_path": kernel, "initrd_path": "initrd", "boot_args": arguments}),
        );
        self.patch("/machine-config", json!({"mem_size_mib": 192}));
    }

    pub fn set_root(&self, mut drive: Value) {
        (drive["drive_id"], drive["is_root_device"]) = (json!("root"), json!(true));
        self.put("/drives/root", drive);
    }

    /// Both the request and the response must be as described.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Response {
        let text = if body.is_null() { String::new() } else { body.to_string() };
        let response = self.api.send(method, path, &text).response();
        assert_eq!(openapi::check(method, path, &text, &response), Ok(()));
        response
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let response = self.call("GET", path, &Value::Null);
        assert_eq!(response.status, 200, "{response:?}");
        response.body
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        self.call("PUT", path, &body).done();
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: Value) {
        self.call("PATCH", path, &body).done();
    }

    #[track_caller]
    pub fn act(&self, action: &str) {
        self.put("/actions", json!({"action_type": action}));
    }

    #[track_caller]
    pub fn boot(&mut self) {
        self.act("InstanceStart");
        self.process.wait_for_line("guest is ready");
    }

    /// Pauses the VM, and writes the files `s` and `m`.
    pub fn snapshot(&self, kind: &str) {
        self.patch("/vm", json!({"state": "Paused"}));
        self.put(
            "/snapshot/create",
            json!({"snapshot_type": kind, "snapshot_path": "s", "mem_file_path": "m"}),
        );
    }

    /// Ends this monitor after a snapshot, and resumes that in a new one.
    pub fn clone_by(mut self, kind: &str, host: &World) -> Self {
        self.snapshot(kind);
        self.process.signal(Signal::KILL);
        self.process.wait();
        fs::write(&self.metrics, "").unwrap();
        let vm = Self::blank(host, &[]);
        let memory = json!({"backend_type": "File", "backend_path": "m"});
        vm.put(
            "/snapshot/load",
            json!({"snapshot_path": "s", "mem_backend": memory, "resume_vm": true}),
        );
        vm
    }

    pub fn begin(&mut self, command: &str) {
        writeln!(self.keyboard, "{command}").unwrap();
        self.commands += 1;
    }

    /// What the last command has printed and its status, once it has ended.
    pub fn result(&self) -> Option<(String, String)> {
        let console = self.process.stdout().replace('\r', "");
        let (output, rest) = console.split("<<<\n").nth(self.commands)?.split_once(">>> ")?;
        Some((output.trim().to_owned(), rest.split_once('\n')?.0.to_owned()))
    }

    /// The last command must succeed.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        wait_until("the guest's command", guest::LIMIT / 8, || {
            assert!(self.process.is_running(), "{}", self.process.wait());
            std::thread::sleep(std::time::Duration::from_millis(30));
            self.result().is_some()
        });
        let (output, status) = self.result().unwrap();
        assert_eq!(status, "0", "{output}");
        output
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        self.begin(command);
        self.finish()
    }

    /// The sum of a counter over all lines so far. `name` is `GROUP/FIELD`.
    pub fn total(&self, name: &str) -> u64 {
        self.act("FlushMetrics");
        let count = |line: &str| {
            let line: Value = serde_json::from_str(line).unwrap();
            line.pointer(&format!("/{name}")).expect(name).as_u64().unwrap()
        };
        // The line of each minute may be under way.
        let lines = fs::read_to_string(&self.metrics).unwrap();
        lines.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(count).sum()
    }

    /// Starts `command`, and returns once a rate limiter has counted in `metric` that it holds it up.
    #[track_caller]
    pub fn begin_throttled(&mut self, command: &str, metric: &str) {
        self.begin(command);
        self.await_that(metric, |vm| vm.total(metric) > 0 || vm.result().is_some());
        assert_eq!(self.result(), None, "it has ended before {metric} counted");
    }

    #[track_caller]
    pub fn await_that(&self, what: &str, is_done: impl Fn(&Self) -> bool) {
        wait_until(what, guest::LIMIT / 8, || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            is_done(self)
        });
    }

    /// By Ctrl-Alt-Del, on which this guest reboots.
    #[track_caller]
    pub fn stop(&mut self) {
        self.run(AWAIT_KEYBOARD);
        self.act("SendCtrlAltDel");
        self.process.wait().exits(0);
    }
}

/// Linux probes it in the background.
pub const AWAIT_KEYBOARD: &str =
    "until grep -q Handlers=kbd /proc/bus/input/devices; do sleep 0.1; done";

/// A rate of `size` tokens a day, or no limit for zero.
pub fn daily(size: u64) -> Value {
    json!({"size": size, "refill_time": 86_400_000})
}

/// What `sha256sum` prints for that file on its input.
pub fn sha256sum(path: &Path) -> String {
    format!("{}  -", image::sha256(path))
}
