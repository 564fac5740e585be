//! Mistakes, which need no guest.

use std::net::TcpListener;

use rekindle_e2e::Cmd;
use serde_json::{Value, json};

use crate::fixture::{Fixture, IDLE, NOBODY};
use crate::rest::Client;

pub fn mistakes_are_named_and_leave_nothing(fixture: &Fixture) {
    let host = fixture.host();
    for words in
        ["logs absent", "exec absent true", "cp absent:/a b", "cp a absent:/b", "stop absent"]
    {
        host.rekindle(words).run().refuses(1, &["no VM named absent"]);
    }
    assert_eq!(host.rekindle("ps").ok().stdout.lines().count(), 1);
    assert!(!host.path("state").exists());

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("-p {}:80", taken.local_addr().unwrap());
    for (flags, words) in [
        (&*taken, &["cannot listen on 127.0.0.1", "in use"][..]),
        ("-v new:/a -v ./absent:/b", &["./absent", "No such file"]),
        ("-v /dev/null:/a", &["/dev/null", "neither a folder nor"]),
        ("-v new:/a -v .:/a/", &["/a", "twice"]),
        ("-v .:/", &["is the root"]),
    ] {
        for detach in ["", "-d"] {
            host.rekindle(&format!("run box --name vm {detach} {flags}"))
                .args(IDLE)
                .run()
                .refuses(1, words);
        }
    }
    host.rekindle("run absent -d").run().refuses(1, &["absent"]);
    let refused = host.rekindle("run box -d --drive absent").args(IDLE).run().exits(1);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("absent"), "{refused}");
    assert_eq!(host.shell("cd state/sandboxes-0; find vms volumes -mindepth 1"), "");

    for (words, cause) in [
        ("run box --name ../up", "is no name"),
        ("run box -p 80:http", "is no port mapping"),
        ("run box -v data", "is no volume"),
        ("run box --net --net-allow example.com", "is no address"),
        ("run box --net --tap tap0", "cannot be used with"),
        ("cp a b", "VM:PATH"),
        ("cp one:/a two:/b", "VM:PATH"),
    ] {
        let output = host.rekindle(words).run().exits(2);
        assert!(output.stderr.contains(cause), "{output}");
    }
}

pub fn the_api_is_for_its_owner_alone(fixture: &Fixture) {
    let host = fixture.host();
    let (_server, client) = Client::start(&host);
    for (method, path, body, status, cause) in [
        ("GET", "/absent", Value::Null, 404, "no VM named absent"),
        ("POST", "/..%2f/stop", Value::Null, 404, "no VM named"),
        ("DELETE", "", Value::Null, 404, "no route"),
        ("GET", "?everything=1", Value::Null, 400, "everything"),
        ("POST", "", json!({"image": "box", "port": []}), 400, "unknown field `port`"),
        ("POST", "", json!({"image": "box", "ports": ["x"]}), 400, "no port mapping"),
        ("POST", "", json!({"image": "absent"}), 400, "absent"),
    ] {
        let fault = client.json(method, path, body, status);
        assert!(fault["fault_message"].as_str().unwrap().contains(cause), "{fault}");
    }

    // Even where the modes let another user connect.
    assert_eq!(host.shell("stat -c %a state/sandboxes-0 state/sandboxes-0/api.sock"), "700\n600\n");
    host.shell(&format!("chmod 755 .; ln {:?} open.sock; chmod 666 open.sock", client.socket));
    let curl = |socket| {
        host.world.command("curl").args(["-sS", "--unix-socket", socket, "http://a/rekindle/vms"])
    };
    assert_eq!(curl("open.sock").ok().stdout, r#"{"vms":[]}"#);
    let nobody = Cmd::new("setpriv").args(["--reuid", &NOBODY.to_string()]);
    assert!(
        curl("open.sock").under(nobody).ok().stdout.contains("only for the user who serves it")
    );

    let mut daemon = host.rekindle("daemon").spawn();
    daemon.wait_for_line("listening on ");
    host.rekindle("grant box --socket granted.sock").ok();
    let output = curl("granted.sock").args(["--max-time", "20"]).run();
    assert!(!output.status.success() && !output.stdout.contains("vms"), "{output}");
}
