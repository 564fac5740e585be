//! The monitor as a process: its binary, its log and its signals. No guest runs.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;

use rekindle_e2e::{Api, Cmd, binary};
use rustix::fs::OFlags;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::Fixture;

pub fn the_binary_is_static(_: &Fixture) {
    let headers = Cmd::new("readelf")
        .args(["--program-headers", "--dynamic"])
        .arg(binary("rekindle-vmm"))
        .ok()
        .stdout;
    assert!(
        headers.contains("LOAD") && !headers.contains("INTERP") && !headers.contains("NEEDED"),
        "{headers}"
    );
}

pub fn the_log_has_firecrackers_format_and_a_stopped_reader_blocks_nothing(fixture: &Fixture) {
    let host = fixture.host();
    host.command("mkfifo").arg("log").ok();
    let flags = "--id vm-7 --log-path log --show-level --show-log-origin --level warning --metrics-path metrics";
    let (mut monitor, api) =
        Api::start(host.monitor_command().args(flags.split(' ')), &host.path("api.sock"));
    api.put("/entropy", &json!({})).done();
    for _ in 0..100 {
        api.put("/entropy", &json!({"\n".repeat(5000): 1})).refuses("unknown field");
    }

    let reader = File::options()
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits() as i32)
        .open(host.path("log"));
    let mut log = Vec::new();
    reader.unwrap().read_to_end(&mut log).unwrap_err();
    let log = String::from_utf8(log).unwrap();
    let shape = log[..log.find(']').unwrap()].replace(|c: char| c.is_ascii_digit(), "0");
    assert!(
        shape.starts_with(
            "0000-00-00T00:00:00.000000000 [vm-0:fc_api:ERROR:host/vmm/src/api/call.rs:0"
        ),
        "{shape}"
    );

    monitor.signal(Signal::HUP);
    monitor.wait().exits(156);
    let metrics: Value = serde_json::from_slice(&fs::read(host.path("metrics")).unwrap()).unwrap();
    assert_eq!(metrics["logger"]["missed_log_count"], 100 - log.lines().count());
    assert_eq!(metrics["signals"]["sighup"], 1);
}

pub fn a_log_file_says_when_the_api_is_up_and_how_the_process_ends(fixture: &Fixture) {
    let host = fixture.host();
    fs::write(host.path("config"), r#"{"boot-source": {"kernel_image_path": "config"}}"#).unwrap();
    let flags = ["--api-sock", "api.sock", "--log-path", "log", "--config-file", "config"];
    host.monitor_command().args(flags).run().exits(1);
    let log = fs::read_to_string(host.path("log")).unwrap();
    assert!(!log.contains("API server") && log.ends_with(" exit_code=1\n"), "{log}");
    assert!(!host.path("api.sock").exists());

    let monitor = host.monitor_command().flag("--log-path", "log");
    let (_monitor, api) = Api::start(monitor, &host.path("api.sock"));
    api.put("/vsock", &json!({"vsock_id": "a", "guest_cid": 3, "uds_path": "v"})).done();
    let log = fs::read_to_string(host.path("log")).unwrap();
    assert!(log.contains("] API server started.\n"), "{log}");
    assert!(log.contains("] PUT /vsock: vsock_id field is deprecated.\n"), "{log}");
}

pub fn a_stalled_vhost_user_server_blocks_no_other_request(fixture: &Fixture) {
    let host = fixture.host();
    let server = UnixListener::bind(host.path("silent")).unwrap();
    let (_monitor, api) = Api::start(host.monitor_command(), &host.path("api.sock"));
    let mut waiting = api.send(
        "PUT",
        "/drives/a",
        r#"{"drive_id": "a", "is_root_device": false, "socket": "silent"}"#,
    );
    let accepted = server.accept().unwrap();
    api.put("/entropy", &json!({})).done();
    assert_eq!(api.get("/vm/config")["drives"], json!([]));
    drop(accepted);
    let response = waiting.response();
    assert!(!response.body.to_string().contains("does not answer"), "it has waited to the end");
    response.refuses("vhost-user socket silent");
}

pub fn a_drive_that_is_put_again_follows_its_vhost_user_server(fixture: &Fixture) {
    let host = fixture.host();
    let (_monitor, api) = Api::start(host.monitor_command(), &host.path("api.sock"));
    let drive = json!({"drive_id": "a", "is_root_device": false, "socket": "blk.sock"});
    let put = || api.put("/drives/a", &drive);
    let mut first = fixture.blk(&host, "root", "disk");
    put().done();
    put().done();
    first.kill();
    put().refuses("vhost-user socket blk.sock");
    let _second = fixture.blk(&host, "root", "disk");
    put().done();

    // The old server runs on, and its path is another's.
    fs::remove_file(host.path("blk.sock")).unwrap();
    drop(UnixListener::bind(host.path("blk.sock")).unwrap());
    put().refuses("vhost-user socket blk.sock");
}

pub fn signals_give_firecrackers_statuses(fixture: &Fixture) {
    let host = fixture.host();
    let end_by = |signal| {
        let (mut monitor, _) = Api::start(host.monitor_command(), &host.path("api.sock"));
        monitor.signal(signal);
        monitor.wait()
    };
    for (signal, status) in [
        (Signal::BUS, 149),
        (Signal::SEGV, 150),
        (Signal::XFSZ, 151),
        (Signal::XCPU, 154),
        (Signal::ILL, 157),
    ] {
        assert!(end_by(signal).exits(status).stderr.contains("ends on sig"));
    }
    assert_eq!(end_by(Signal::TERM).status.signal(), Some(Signal::TERM.as_raw()));
}
