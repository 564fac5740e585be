//! `exec` and `cp` beside OpenSSH into the same guest, and `run` beside a bare boot of its kernel.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::time::Instant;

use rekindle_e2e::lab::{self, Lab};
use rekindle_e2e::{Cmd, MIB, World, binary, guest, network};
use serde_json::json;

use crate::fixtures;
use crate::measure::{Samples, TIME_LIMIT, in_turns, long_rounds, time};
use crate::table::{Goal, Table};

/// Makes this program measure with the files in that folder, where KVM works, and print the times.
const LAB_VARIABLE: &str = "REKINDLE_SANDBOX_LAB";
const LARGE_BYTES: u64 = 256 * MIB;
const SMALL_FILES: usize = 10_000;
const SHORT_ROUNDS: usize = 7;
/// The cheapest exchange and cipher that OpenSSH offers by default.
const SSH_CONFIG: &str = "Host vm\nHostName 192.0.2.2\nUser root\nIdentityFile login\nBatchMode yes
StrictHostKeyChecking no\nUserKnownHostsFile known\nKexAlgorithms curve25519-sha256\nLogLevel error\n";
const CIPHERS: [&str; 2] = ["aes128-gcm@openssh.com", "chacha20-poly1305@openssh.com"];

/// A case, a peer, and the seconds that we and the peer took.
type Row = (String, String, Vec<f64>, Vec<f64>);

pub fn run() -> Table {
    if let Some(folder) = std::env::var_os(LAB_VARIABLE) {
        let lab = Lab(folder.into());
        let host = host(&lab);
        let rows = [first_output(&host), entering(&host)].concat();
        println!("{}", json!(rows));
        drop(host);
        std::process::exit(0);
    }
    let publisher = fixtures::world();
    publisher.publish_command(guest::file("a"), "debian").limit(guest::LIMIT).ok();
    shell(
        &publisher,
        "mkdir -p box/bin box/dev; cp /bin/busybox box/bin; ln box/bin/busybox box/bin/echo",
    )
    .ok();
    publisher.publish(publisher.path("box"), "box");
    for (file, name) in [("small-vmlinux", "kernel"), ("agent", "agent.cpio")] {
        fs::copy(guest::file(file), publisher.path(name)).unwrap();
    }
    let (rows, is_emulated) =
        lab::with_kvm(&Lab(publisher.scratch.root().into()), LAB_VARIABLE, "sandbox");
    let mut table = Table::default();
    for (case, peer, ours, theirs) in serde_json::from_value::<Vec<Row>>(rows).unwrap() {
        let goal = match &*peer {
            "a bare boot" => Goal::AtMost(1.1),
            "ssh" => Goal::AtMost(0.5),
            "scp" => Goal::Faster(2.0),
            _ => Goal::Faster(1.0),
        };
        let case = case + if is_emulated { ", under emulation" } else { "" };
        table.compare(&case, &Samples(ours), (&peer, &Samples(theirs)), time, goal);
    }
    table
}

/// With its own copies of all files, since reading the lab may be slow.
fn host(lab: &Lab) -> World {
    let host = World::new();
    let files = ["repo", "key.pub", "kernel", "agent.cpio"].map(|name| lab.path(name));
    let programs = ["rekindle", "rekindle-vmm"].map(binary);
    host.command("cp").arg("-r").args(files).args(programs).arg(".").limit(TIME_LIMIT).ok();
    let config = "state_dir = 'state'\norigins = ['repo']\ntrust = ['key.pub']\n";
    fs::write(host.path("rekindle.toml"), config).unwrap();
    host
}

fn shell(host: &World, script: &str) -> Cmd {
    let shell = host.command("sh").args(["-ec", script]).limit(TIME_LIMIT);
    shell.env("REKINDLE_CONFIG", "rekindle.toml").env("REKINDLE_GUEST_DIR", ".")
}

/// The seconds until `script` prints a line, or ends. It must succeed.
fn seconds_to_line(host: &World, script: &str) -> f64 {
    let (output, writer) = io::pipe().unwrap();
    let began = Instant::now();
    let mut process = shell(host, script).stdout(writer).spawn();
    let mut line = String::new();
    let mut output = BufReader::new(output);
    output.read_line(&mut line).unwrap();
    let took = began.elapsed().as_secs_f64();
    assert_eq!(line.trim(), "done", "{}", process.wait());
    process.wait().exits(0);
    took
}

fn first_output(host: &World) -> Vec<Row> {
    shell(host, "./rekindle heal box; ./rekindle export box --raw disk").ok();
    let arguments = "console=ttyS0 loglevel=0 reboot=k panic=-1 init=/bin/echo -- done";
    let bare = json!({
        "boot-source": {"kernel_image_path": "kernel", "boot_args": arguments},
        "drives": [{"drive_id": "root", "path_on_host": "disk", "is_root_device": true, "is_read_only": false}],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 512},
    });
    fs::write(host.path("bare.json"), bare.to_string()).unwrap();
    let scripts = [
        "exec ./rekindle run box -- echo done",
        "exec ./rekindle-vmm --no-api --config-file bare.json",
    ];
    let [ours, bare] = in_turns(SHORT_ROUNDS, |turn| seconds_to_line(host, scripts[turn]));
    vec![("From run to the first output".into(), "a bare boot".into(), ours.0, bare.0)]
}

fn entering(host: &World) -> Vec<Row> {
    network::make_tap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |bytes: usize| {
        let mut noise = vec![0; bytes];
        random.fill(&mut noise);
        noise
    };
    fs::write(host.path("large"), noise(LARGE_BYTES as usize)).unwrap();
    for number in 0..SMALL_FILES {
        let folder = host.path(&format!("small/{}", number / 100));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(number.to_string()), noise(number % 4096)).unwrap();
    }
    shell(host, "./rekindle heal debian; ssh-keygen -q -t ed25519 -N '' -f login").ok();
    let run = "exec ./rekindle run debian --name vm --memory 1024 --tap tap0 --ip 192.0.2.2/24 \
        -v ./login.pub:/login.pub:ro -- sh -ec 'mkdir -p /run/sshd /root/.ssh; ssh-keygen -A >&2
        cp /login.pub /root/.ssh/authorized_keys; /usr/sbin/sshd; echo up; exec sleep 1d'";
    let mut vm = shell(host, run).spawn();
    guest::wait_for_line(&mut vm, "up");
    let timed = |script: &str| seconds_to_line(host, &format!("{script}; echo done"));

    let configure =
        |cipher| fs::write(host.path("ssh"), format!("{SSH_CONFIG}Ciphers {cipher}\n")).unwrap();
    configure(CIPHERS[0]);
    timed("ssh -F ssh vm true");
    let costs = CIPHERS.map(|cipher| {
        configure(cipher);
        timed("head -c 16M large | ssh -F ssh vm 'cat >/dev/null'")
    });
    configure(CIPHERS[usize::from(costs[1] < costs[0])]);

    let scripts = ["./rekindle exec vm -- true", "ssh -F ssh vm true"];
    let [ours, ssh] = in_turns(SHORT_ROUNDS, |turn| timed(scripts[turn]));
    let mut rows = vec![("exec of true".into(), "ssh".into(), ours.0, ssh.0)];
    for (name, what) in [("large", "256 MiB"), ("small", "10,000 small files")] {
        let inward = [
            format!("./rekindle cp {name} vm:/dev/shm"),
            format!("scp -F ssh -r {name} vm:/dev/shm"),
            format!("tar -c {name} | ssh -F ssh vm tar -C /dev/shm -x"),
        ];
        let outward = [
            format!("./rekindle cp vm:/dev/shm/{name} back"),
            format!("scp -F ssh -r vm:/dev/shm/{name} back"),
            format!("ssh -F ssh vm tar -C /dev/shm -c {name} | tar -C back -x"),
        ];
        let sum = format!("find {name} -type f | sort | xargs cat | md5sum");
        let expected = shell(host, &sum).ok().stdout;
        for (direction, scripts, before, after) in [
            (
                "into",
                inward,
                "./rekindle exec vm -- find /dev/shm -mindepth 1 -delete",
                format!("./rekindle exec -w /dev/shm vm -- sh -c '{sum}'"),
            ),
            ("out of", outward, "rm -rf back; mkdir back", format!("cd back; {sum}")),
        ] {
            let [ours, scp, tar] = in_turns(long_rounds(), |turn| {
                timed(before);
                let took = timed(&scripts[turn]);
                assert_eq!(shell(host, &after).ok().stdout, expected);
                took
            });
            let case = format!("cp of {what} {direction} the guest");
            rows.push((case.clone(), "scp".into(), ours.0.clone(), scp.0));
            rows.push((case, "tar over ssh".into(), ours.0, tar.0));
        }
    }
    rows
}
