//! VMs in the background.

use std::fs;
use std::path::Path;

use rekindle_e2e::{Api, Cmd, guest, wait_until};
use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::fixture::{Fixture, Host, IDLE, pid_of};

fn read_overlay(host: &Host, file: &str) -> String {
    host.rekindle("export box --raw raw --overlay overlay --overwrite").ok();
    let checked = host.shell("e2fsck -fn raw");
    assert!(!checked.contains("? no") && !checked.contains("journal"), "{checked}");
    host.shell(&format!("debugfs -R 'cat {file}' raw"))
}

pub fn a_vm_is_entered_and_stopped(fixture: &Fixture) {
    let host = fixture.host();
    let script = "trap 'echo last words >>/tmp/note; echo leaving; exit 3' TERM
        echo out; echo error >&2; while :; do sleep 0.2; done";
    // The terminal's session ends with `run`.
    let run =
        host.rekindle("run box -d --name web --overlay overlay -u app -w /tmp -e A=1 -- sh -c");
    let hang_up =
        Cmd::new("setsid").args(["--wait", "sh", "-c", r#""$0" "$@"; trap '' HUP; kill -HUP 0"#]);
    assert_eq!(run.arg(script).under(hang_up).ok().stdout, "web\n");
    assert_eq!(host.inside("web", "echo $(id -u) $PWD $A $HOSTNAME"), "1000 /tmp 1 web\n");
    let exec = host
        .rekindle("exec web -u 0 -w /etc -e A=2 -- sh -c")
        .arg("echo $(id -u) $PWD $A; echo e >&2; exit 7");
    let output = exec.run().exits(7);
    assert_eq!((&*output.stdout, &*output.stderr), ("0 /etc 2\n", "e\n"));
    assert!(host.inside("web", "cat /etc/hosts").contains("from-the-image"));
    assert_eq!(host.inside("web", "ls /sys/class/net"), "lo\n");
    host.rekindle("exec web absent").run().refuses(127, &["web", "absent"]);
    host.rekindle("exec web /etc/passwd").run().refuses(126, &["Permission denied"]);
    host.rekindle("exec web -w /absent true").run().refuses(125, &["/absent"]);
    host.rekindle("exec web -u absent true").run().refuses(125, &["absent"]);
    host.rekindle("run box -d --name web").args(IDLE).run().refuses(1, &["web", "in use"]);

    // What a command leaves behind neither holds it up nor loses its output's reader.
    host.inside("web", "(sleep 2; echo late; echo >survived; sleep 1d) &");
    host.inside("web", "until [ -e survived ]; do sleep 0.2; done");
    // Input that is never read holds up no signal, and a client that dies takes its command along.
    let unread = |script| {
        let exec = host
            .rekindle("exec -i web sh -c")
            .arg(script)
            .stdin(fs::File::open("/dev/zero").unwrap());
        let mut exec = exec.spawn();
        exec.wait_for_line("up");
        exec
    };
    let mut exec = unread("echo up; exec sleep 1d");
    exec.signal(Signal::TERM);
    exec.wait().exits(143);
    unread("trap 'echo >hung-up; exit' HUP; echo up; sleep 1d & wait").kill();
    host.inside("web", "until [ -e hung-up ]; do sleep 0.2; done");
    let all =
        Vec::from_iter((0..20).map(|it| host.rekindle(&format!("exec web echo {it}")).spawn()));
    for (number, mut exec) in all.into_iter().enumerate() {
        assert_eq!(exec.wait().exits(0).stdout, format!("{number}\n"));
    }

    let table = host.rekindle("ps").ok().stdout;
    assert!(table.lines().nth(1).unwrap().starts_with("web   box:1  running"), "{table}");
    let mut follower = host.rekindle("logs -f web").spawn();
    let mut entered = unread("echo up; exec sleep 1d");
    host.inside("web", "echo unsynced >note");
    assert_eq!(host.rekindle("stop web").ok().stdout, "web\n");
    assert_eq!(read_overlay(&host, "tmp/note"), "unsynced\nlast words\n");
    entered.wait().exits(137);
    let logs = follower.wait().exits(0);
    assert_eq!((&*logs.stdout, &*logs.stderr), ("out\nleaving\n", "error\n"));
    assert_eq!(host.rekindle("logs --tail 1 web").ok().stdout, "leaving\n");
    assert_eq!(host.rekindle("ps -q").ok().stdout, "");
    assert_eq!(
        json!([host.info("web")["state"], host.info("web")["exit_status"]]),
        json!(["stopped", 3])
    );
    host.rekindle("exec web true").run().refuses(1, &["web", "not running"]);

    // The name and the overlay are free at once. This one floods its log, and ignores SIGTERM.
    let script =
        "trap '' TERM; head -c 20000000 /dev/zero; echo killed >/tmp/note; echo end; sleep 1d";
    host.rekindle("run box -d --name web --overlay overlay -- sh -c").arg(script).ok();
    host.inside("web", "until grep -q killed /tmp/note; do sleep 0.2; done");
    host.rekindle("stop -t 1 web").ok();
    assert_eq!(host.info("web")["exit_status"], 137);
    assert_eq!(read_overlay(&host, "tmp/note"), "killed\n");
    let logs = host.rekindle("logs web").ok().stdout;
    assert!(
        logs.ends_with("\0end\n") && (4_000_000..8 << 20).contains(&logs.len()),
        "{}",
        logs.len()
    );
}

pub fn a_vm_outlives_the_daemon_and_one_that_dies_is_shown(fixture: &Fixture) {
    let host = fixture.host();
    let daemon = || {
        let mut daemon = host.rekindle("daemon").spawn();
        daemon.wait_for_line("listening on ");
        daemon
    };
    let mut first = daemon();
    host.start("one", "--heal off -p 80");
    host.start("two", "--heal off");
    first.kill();
    let _second = daemon();
    // Nothing has read this file yet, so it comes through the new daemon.
    assert_eq!(host.inside("one", "cat /seeded/sub/file"), "seed\n");
    assert!(host.rekindle("status").ok().stdout.contains("box:1"));

    let one = host.info("one");
    let keeper = pid_of(&one).unwrap();
    let monitor = host.shell(&format!("cat /proc/{keeper}/task/*/children"));
    kill_process(keeper, Signal::KILL).unwrap();
    host.try_in("two", "kill -9 -1");
    for (vm, state) in [("one", "dead"), ("two", "exited")] {
        wait_until(state, guest::LIMIT / 8, || host.info(vm)["state"] == state);
    }
    let is_gone =
        || fs::read(format!("/proc/{}/cmdline", monitor.trim())).unwrap_or_default().is_empty();
    wait_until("the monitor's end", guest::LIMIT / 8, is_gone);
    assert!(host.rekindle("ps").ok().stdout.contains("exited (137)"));
    wait_until("no socket", guest::LIMIT / 8, || {
        host.shell("find state/sandboxes-0 -type s").is_empty()
    });
    std::net::TcpListener::bind(one["ports"][0]["host"].as_str().unwrap()).unwrap();
    assert_eq!(host.rekindle("stop one two").ok().stdout, "one\ntwo\n");
    assert_eq!(host.rekindle("ps -q").ok().stdout, "");

    host.rekindle("run box -d --name one absent").run().refuses(127, &["cannot run \"absent\""]);
    assert!(!Path::exists(&host.path("state/sandboxes-0/vms/one")));
}

pub fn an_init_is_asked_to_stop(fixture: &Fixture) {
    let host = fixture.host();
    host.rekindle("run box -d --name machine --cmdline")
        .arg(guest::ARGUMENTS.to_owned() + " reboot=k")
        .ok();
    host.await_log("machine", "init is up");
    host.rekindle("exec machine true").run().refuses(1, &["own init", "no agent"]);
    host.rekindle("stop -t 100 machine").ok();
    assert!(host.rekindle("logs --monitor machine").ok().stdout.contains("start record"));
    assert!(host.rekindle("logs machine").ok().stdout.contains("init shuts down"));
}

pub fn a_snapshot_of_a_program_is_entered_again(fixture: &Fixture) {
    let host = fixture.host();
    let script = "until [ -e /tmp/go ]; do sleep 0.2; done; echo resumed; exec httpd -f -h /tmp";
    host.rekindle("run box -d --name first --memory 96 -p 80 --api-sock api -- sh -c")
        .arg(script)
        .ok();
    host.inside("first", "echo remembered >/dev/shm/note");
    let api = Api { socket: host.path("api") };
    api.send("PATCH", "/vm", r#"{"state": "Paused"}"#).response().done();
    api.put("/snapshot/create", &json!({"snapshot_path": "saved", "mem_file_path": "memory"}))
        .done();
    kill_process(pid_of(&host.info("first")).unwrap(), Signal::KILL).unwrap();

    host.shell(&format!(
        "cp -r {:?} repo; install -m 600 {:?} key",
        fixture.path("repo"),
        fixture.path("key")
    ));
    host.rekindle("publish saved --memory memory --plaintext --name warm --key key --repo repo")
        .ok();
    host.rekindle("run warm -d --name second -p 80 --origin repo").ok();
    host.inside("second", "cp /dev/shm/note /tmp/go");
    host.await_log("second", "resumed");
    let address = host.info("second")["ports"][0]["host"].clone();
    let page = host.shell(&format!("curl -sS --retry 9 --retry-all-errors http://{address}/go"));
    assert_eq!(page, "remembered\n");
    host.rekindle("stop second").ok();
    assert_eq!(host.info("second")["exit_status"], 143);
}
