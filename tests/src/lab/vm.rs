//! A VM of the lab's, whose guest runs what is typed on its console.

use std::io::{self, PipeWriter, Write};
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, setpriority_process};
use serde_json::{Value, json};

use super::Lab;
use crate::function::Vm;
use crate::{Response, World, guest, wait_until};

/// Self-tests take seconds under emulation.
const ARGUMENTS: &str = "console=ttyS0 quiet reboot=k panic=-1 oops=panic \
                         cryptomgr.notests i8042.noaux i8042.nokbd maxcpus=1";

pub struct Guest {
    pub vm: Vm,
    keyboard: PipeWriter,
    commands: usize,
}

impl Guest {
    /// A monitor in the folder `name`, which uses the daemon of `host`.
    pub fn launch(host: &World, name: &str) -> Self {
        let (console, keyboard) = io::pipe().unwrap();
        let monitor =
            host.monitor_command().stdin(console).args(["--lossless-console", "--boot-timer"]);
        let monitor = monitor.flag("--daemon-socket", host.state.join("daemon.sock"));
        Self { vm: Vm::launch(monitor, host.path(name)), keyboard, commands: 0 }
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        self.vm.api.put(path, &body).done();
    }

    /// For a guest that [`Lab::make_guest`] has made.
    pub fn source(lab: &Lab, name: &str, arguments: &str) -> Value {
        let [kernel, initrd] =
            ["vmlinux", "initrd"].map(|file| lab.path(&format!("{name}.{file}")));
        let arguments = format!("{ARGUMENTS} {arguments}");
        json!({"kernel_image_path": kernel, "initrd_path": initrd, "boot_args": arguments})
    }

    #[track_caller]
    pub fn boot(&mut self, source: Value, vcpus: u8, is_shuffled: bool) {
        let machine =
            json!({"vcpu_count": vcpus, "mem_size_mib": 192, "shuffle_functions": is_shuffled});
        self.put("/machine-config", machine);
        self.put("/boot-source", source);
        self.vm.api.start_instance().response().done();
        guest::wait_for_text(&mut self.vm.process, "guest is ready");
        // Under emulation, a boot on two is several times slower.
        if vcpus > 1 {
            self.run("echo 1 >/sys/devices/system/cpu/cpu1/online");
        }
    }

    /// Ends this VM, and goes on with a new one from a snapshot of it.
    pub fn clone_by_snapshot(mut self, host: &World, name: &str) -> Self {
        let (state, clone) = (host.path(&format!("{name}.state")), Self::launch(host, name));
        self.vm.save("Full", &state).done();
        self.vm.process.kill();
        clone.vm.load(&state, json!({})).done();
        clone
    }

    pub fn console(&self) -> String {
        self.vm.process.stdout().replace('\r', "")
    }

    /// Panics as soon as the VM ends or the probe has seen a fault.
    #[track_caller]
    pub fn await_console(&mut self, what: &str, is_done: impl Fn(&str) -> bool) {
        wait_until(what, guest::LIMIT / 4, || {
            std::thread::sleep(Duration::from_millis(20));
            let console = self.console();
            let is_well = self.vm.process.is_running() && !console.contains("FAULT:");
            assert!(is_well, "{}", self.vm.process.kill());
            is_done(&console)
        });
    }

    /// What the command prints, and whether it succeeds.
    #[track_caller]
    pub fn attempt(&mut self, command: &str) -> (String, bool) {
        eprintln!("guest: {command}");
        writeln!(self.keyboard, "{command}").unwrap();
        self.commands += 1;
        let number = self.commands;
        let result = |console: &str| {
            let (output, rest) = console.split("<<<\n").nth(number)?.split_once(">>> ")?;
            // The probes in the background write to the console too.
            let lines = output.lines().filter(|line| !line.starts_with('@'));
            Some((Vec::from_iter(lines).join("\n"), rest.split_once('\n')?.0 == "0"))
        };
        self.await_console(command, |console| result(console).is_some());
        result(&self.console()).unwrap()
    }

    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        let (output, is_done) = self.attempt(command);
        assert!(is_done, "{command}: {output}");
        output
    }

    /// Keeps each of two vCPUs busy with `probe WHAT`.
    pub fn start_probes(&mut self, what: &str) {
        self.run(&format!("for n in 0 1; do taskset -c $n probe {what} @$n & done"));
    }

    /// An emulated machine has one processor, which busy vCPUs would take from the daemon and the API.
    pub fn put_vcpus_last(&self) {
        for task in
            std::fs::read_dir(format!("/proc/{}/task", self.vm.process.id())).unwrap().flatten()
        {
            if std::fs::read_to_string(task.path().join("comm"))
                .is_ok_and(|it| it.starts_with("fc_vcpu"))
            {
                let thread = Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap());
                setpriority_process(thread, 19).unwrap();
            }
        }
    }

    /// Until the last word of both probes is `digits`.
    #[track_caller]
    pub fn await_probes(&mut self, digits: &str) {
        let says = |console: &str, probe| console.rsplit(probe).next().unwrap().starts_with(digits);
        self.await_console(digits, |console| says(console, "@0=") && says(console, "@1="));
    }

    pub fn start_nginx(&mut self) {
        self.run("ifconfig lo up && nginx -e stderr -c /etc/nginx.conf");
    }

    pub fn start_agent(&mut self) {
        self.run("rekindle-patcher &");
        self.await_agent();
    }

    pub fn await_agent(&self) {
        wait_until("the agent", guest::LIMIT, || {
            std::thread::sleep(Duration::from_millis(100));
            self.vm.api.get("/rekindle/patches")["agent"] == true
        });
    }

    /// `verb` is `apply` or `revert`.
    pub fn request(&self, verb: &str, name: &str) -> Response {
        self.vm.api.put(&format!("/rekindle/patches/{verb}"), &json!({"name": name}))
    }

    #[track_caller]
    pub fn patch(&self, verb: &str, name: &str) -> Value {
        let response = self.request(verb, name);
        assert_eq!(response.status, 200, "{response:?}");
        response.body
    }

    /// Each patch as `NAME:VERSION STATE`.
    pub fn patches(&self) -> Vec<String> {
        let list = self.vm.api.get("/rekindle/patches");
        let line = |it: &Value| format!("{} {}", it["name"], it["state"]).replace('"', "");
        list["patches"].as_array().unwrap().iter().map(line).collect()
    }

    pub fn socket(&self) -> &Path {
        &self.vm.api.socket
    }
}
