//! The images and an installation that any user can read, and a host that uses them.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{Cmd, Output, World, binary, guest, project_root, wait_until};

pub const NOBODY: u32 = 65534;
/// A command that lasts, and ends on SIGTERM.
pub const IDLE: [&str; 3] = ["--", "sleep", "1d"];

/// `box` is BusyBox, and `bare` is that one file with no folder beside it.
const IMAGES: &str = r#"
mkdir -p box/bin box/etc box/sbin box/tmp box/home/app box/seeded/sub bare
cp /bin/busybox box/bin; cp /bin/busybox bare; box/bin/busybox --install box/bin
gcc -O -s -static -o box/bin/probe "$0"
ln -s ../bin/init box/sbin/init; chmod 1777 box/tmp
printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n' >box/etc/passwd
echo '192.0.2.77 from-the-image' >box/etc/hosts
ln -s /run/absent box/etc/resolv.conf
printf '::sysinit:/bin/echo init is up\n::ctrlaltdel:/bin/kill 1\n::shutdown:/bin/echo init shuts down\n' >box/etc/inittab
echo seed >box/seeded/sub/file; chown -R 1000:100 box/seeded box/home/app; chmod 750 box/seeded"#;

pub struct Installed(pub PathBuf);

impl Installed {
    /// `more` may publish further images, and finds the folder `box`.
    pub fn prepare(&self, more: impl FnOnce(&World)) {
        let publisher = World { repo: self.0.join("repo"), ..World::new() };
        publisher
            .command("sh")
            .args(["-ec", IMAGES])
            .arg(project_root().join("tests/suites/sandbox/probe.c"))
            .ok();
        for name in ["box", "bare"] {
            publisher.publish(publisher.path(name), name);
        }
        more(&publisher);
        for (from, to) in [
            (publisher.key.clone(), "key"),
            (publisher.public_key.clone(), "key.pub"),
            (binary("rekindle"), "bin/rekindle"),
            (binary("rekindle-vmm"), "bin/rekindle-vmm"),
            (guest::file("small-vmlinux"), "bin/guest/kernel"),
            (guest::file("agent"), "bin/guest/agent.cpio"),
        ] {
            Cmd::new("install").arg("-D").arg(from).arg(self.0.join(to)).ok();
        }
        Cmd::new("chmod").args(["-R", "a+rX"]).arg(&self.0).ok();
    }
}

/// Dropping it kills the keepers that it has started.
pub struct Host {
    pub world: World,
    pub program: PathBuf,
    /// What makes a command another user's.
    wrapper: Option<String>,
}

impl Installed {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn host(&self) -> Host {
        let world = World::new();
        let [repo, key] = ["repo", "key.pub"].map(|name| self.path(name));
        let config = format!("state_dir = 'state'\norigins = [{repo:?}]\ntrust = [{key:?}]\n");
        fs::write(world.path("rekindle.toml"), config).unwrap();
        Host { world, program: self.path("bin/rekindle"), wrapper: None }
    }

    /// One whose user has no privilege but to open `/dev/kvm`, and whose name server is on loopback.
    pub fn unprivileged_host(&self) -> Host {
        let mut host = self.host();
        host.shell(&format!(
            "echo nameserver 127.0.0.1 >resolv.conf; mkdir dev; chown -R {NOBODY}:{NOBODY} ."
        ));
        host.wrapper = Some(format!(
            r#"mount -t tmpfs dev dev; mount --bind resolv.conf /etc/resolv.conf
            if [ -e /dev/kvm ]; then cp -a /dev/kvm dev; chown {NOBODY} dev/kvm; mount --bind dev/kvm /dev/kvm; fi
            exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$0" "$@""#
        ));
        host
    }
}

impl Host {
    pub fn path(&self, name: &str) -> PathBuf {
        self.world.path(name)
    }

    /// `words` are split at spaces.
    pub fn rekindle(&self, words: &str) -> Cmd {
        let command = self.world.command(&self.program).args(words.split_whitespace());
        let command =
            command.env("REKINDLE_CONFIG", self.path("rekindle.toml")).limit(guest::LIMIT / 3);
        match &self.wrapper {
            Some(script) => {
                command.under(Cmd::new("unshare").args(["--mount", "sh", "-ec", script]))
            }
            None => command,
        }
    }

    /// Runs a script on the host, in its folder, and returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.world.command("sh").args(["-ec", script]).limit(guest::LIMIT / 3).ok().stdout
    }

    /// Starts an idle VM named `vm`.
    #[track_caller]
    pub fn start(&self, vm: &str, flags: &str) {
        let run = self.rekindle(&format!("run box -d --memory 128 --name {vm} {flags}"));
        let output = run.args(IDLE).ok();
        assert_eq!((&*output.stdout, &*output.stderr), (&*format!("{vm}\n"), ""));
    }

    #[track_caller]
    pub fn try_in(&self, vm: &str, script: &str) -> Output {
        self.rekindle("exec").args([vm, "--", "sh", "-ec", script]).run()
    }

    /// Runs a script in a VM, and returns its output.
    #[track_caller]
    pub fn inside(&self, vm: &str, script: &str) -> String {
        self.try_in(vm, script).exits(0).stdout
    }

    /// What `ps --all` says of `vm`.
    #[track_caller]
    pub fn info(&self, vm: &str) -> Value {
        self.vms().into_iter().find(|it| it["name"] == vm).unwrap_or_default()
    }

    #[track_caller]
    pub fn vms(&self) -> Vec<Value> {
        self.rekindle("ps --all --json").ok().json()["vms"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn await_log(&self, vm: &str, text: &str) {
        let has_it = || self.rekindle("logs").arg(vm).ok().stdout.contains(text);
        wait_until(text, guest::LIMIT / 6, has_it);
    }
}

pub fn pid_of(vm: &Value) -> Option<Pid> {
    Pid::from_raw(vm["pid"].as_i64()? as i32)
}

impl Drop for Host {
    fn drop(&mut self) {
        let listed = self.rekindle("ps --json").run().stdout;
        let listed: Value = serde_json::from_str(&listed).unwrap_or_default();
        for vm in listed["vms"].as_array().into_iter().flatten() {
            if std::thread::panicking() {
                let logs = |flags| self.rekindle(flags).args(vm["name"].as_str()).run();
                eprintln!("{vm}\n{}{}", logs("logs"), logs("logs --monitor"));
            }
            pid_of(vm).map(|keeper| kill_process(keeper, Signal::KILL));
        }
    }
}
