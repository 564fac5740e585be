//! Debian's stock kernel, OpenSSH and nginx, published for attestation as the image `web`.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::function::Vm;
use crate::lab::Lab;
use crate::{Cmd, Output, World, guest, wait_until};

/// Starts sshd and nothing else.
pub const QUICK: &str = "web:1";
/// Starts systemd.
pub const WHOLE: &str = "web:2";
pub const ARGUMENTS: &str = "console=ttyS0 quiet reboot=k panic=-1 cryptomgr.notests i8042.noaux";

const QUICK_JOB: &str = "mount -t ext4 /dev/vda /sysroot; mount -t tmpfs tmp /sysroot/tmp
mkdir /run/sshd; [ ! -e /sysroot/opt/rekindle.ko ] || insmod /sysroot/opt/rekindle.ko
for folder in dev proc sys run; do mount --bind /$folder /sysroot/$folder; done
chroot /sysroot /usr/sbin/sshd -De";

pub fn publish_command(world: &World, disk: &Path) -> Cmd {
    let publish = world.publish_command(disk, "web").arg("--attestable").limit(guest::LIMIT);
    let publish = publish.flag("--kernel", guest::file("vmlinux"));
    publish.env("REKINDLE_GUEST_DIR", guest::file("witness").parent().unwrap())
}

/// Publishes both releases, with `files` in `/opt`, and makes the key `login` that lets root in.
/// `QUICK` loads the guest module if it is among them.
pub fn prepare(lab: &Lab, files: &[PathBuf], witness: &Path) {
    let (world, disk, network) = (lab.world(), lab.path("disk"), guest::file("network-initrd"));
    Cmd::new("cp").arg("--no-preserve=mode").arg(guest::file("a")).arg(&disk).ok();
    Cmd::new("ssh-keygen")
        .args(["-q", "-t", "ed25519", "-N", "", "-f"])
        .arg(lab.path("login"))
        .ok();
    let config = "Include /dev/rekindle/*.conf\nAuthorizedKeysFile /login.pub\nLoginGraceTime 0\n";
    fs::write(lab.path("sshd.conf"), config).unwrap();
    let own = ["write login.pub login.pub", "write sshd.conf etc/ssh/sshd_config.d/rekindle.conf"];
    let files =
        files.iter().map(|it| format!("write {it:?} opt/{}", it.file_name().unwrap().display()));
    for write in files.chain(own.map(str::to_owned)) {
        Cmd::new("debugfs").args(["-wR", &write]).arg(&disk).current_dir(&lab.0).ok();
    }
    guest::add_job(&network, QUICK_JOB, &lab.path("initrd"));
    for (initrd, more) in [(lab.path("initrd"), " stay_in_initrd"), (network, "")] {
        let publish = publish_command(&world, &disk).flag("--initrd", initrd);
        let publish = publish.env("REKINDLE_GUEST_DIR", witness.parent().unwrap());
        publish.flag("--cmdline", format!("{ARGUMENTS}{more}")).ok();
    }
    fs::remove_file(disk).unwrap();
}

/// For the publisher of `host`, with more keys and tables.
pub fn write_policy(host: &World, name: &str, more: &str) -> PathBuf {
    let text = format!("image = 'web'\nsigners = [{:?}]\n{more}", host.public_key);
    fs::write(host.path(name), text).unwrap();
    host.path(name)
}

/// A guest on a tap of its own.
pub struct Web {
    pub vm: Vm,
    pub address: String,
}

impl Web {
    /// The thread must be in a network of its own. `number` tells its guests apart.
    pub fn launch(host: &World, release: &str, number: u8, flags: impl FnOnce(Cmd) -> Cmd) -> Self {
        let (tap, address) = (format!("web{number}"), format!("198.18.{number}.2"));
        let setup = format!(
            "ip tuntap add {tap} mode tap; ip address add 198.18.{number}.1/24 dev {tap}
             ip link set {tap} up && ip link set lo up"
        );
        Cmd::new("sh").args(["-c", &setup]).ok();
        let run = host.host("run", release, &host.repo).args(["--heal", "off", "--memory", "256"]);
        let run = run.flag("--tap", &tap).flag("--ip", format!("{address}/24"));
        Self { vm: Vm::launch(flags(run), host.path(&tap)), address }
    }

    /// What follows `marker` in the lines that `run` starts with.
    pub fn told(&self, marker: &str) -> String {
        let said = self.vm.process.stderr();
        said.lines().find_map(|line| line.strip_prefix(marker)).expect(&said).to_owned()
    }

    pub fn await_port(&mut self, port: u16) {
        let address = format!("{}:{port}", self.address).parse().unwrap();
        wait_until("the guest's server", guest::LIMIT, || {
            assert!(self.vm.process.is_running(), "{}", self.vm.process.wait());
            std::thread::sleep(Duration::from_millis(250));
            TcpStream::connect_timeout(&address, Duration::from_millis(250)).is_ok()
        });
    }

    /// With nothing but a `known_hosts` line.
    pub fn ssh_command(&self, lab: &Lab, host_key: &str, command: &str) -> Cmd {
        let known = self.vm.folder.join("known_hosts");
        fs::write(&known, format!("{} {host_key}\n", self.address)).unwrap();
        let ssh =
            Cmd::new("ssh").args(["-F", "none", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes"]);
        // The default exchange takes seconds under emulation.
        let ssh = ssh.args(["-oKexAlgorithms=curve25519-sha256", "-oIdentityAgent=none"]);
        let ssh = ssh.arg(format!("-oUserKnownHostsFile={}", known.display()));
        let ssh = ssh.flag("-i", lab.path("login")).arg(format!("root@{}", self.address));
        ssh.arg(command).limit(guest::LIMIT / 3)
    }

    pub fn ssh(&self, lab: &Lab, command: &str) -> Output {
        self.ssh_command(lab, &self.told("SSH host key: "), command).run()
    }

    pub fn fetch_page(&self) {
        let mut stream = TcpStream::connect((self.address.as_str(), 80)).unwrap();
        stream.set_read_timeout(Some(guest::LIMIT / 8)).unwrap();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let reply = io::read_to_string(Read::by_ref(&mut stream)).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200") && reply.ends_with("</html>\n"), "{reply}");
    }
}
