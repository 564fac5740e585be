//! `rekindle api`, with curl as the client.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine};
use rekindle_e2e::openapi::{self, DESCRIPTION, VMS, fields};
use rekindle_e2e::{Cmd, Process, Response, guest};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::{Fixture, Host, IDLE};

pub struct Client<'a> {
    host: &'a Host,
    pub socket: String,
    /// The operations that have succeeded.
    used: Mutex<BTreeSet<String>>,
}

impl<'a> Client<'a> {
    pub fn start(host: &'a Host) -> (Process, Self) {
        let mut server = host.rekindle("api").spawn();
        let socket = server.wait_for_line("listening on ");
        (server, Self { host, socket, used: Mutex::default() })
    }

    pub fn curl(&self, method: &str, path: &str) -> Cmd {
        let curl = self.host.world.command("curl").args([
            "-sSN",
            "-X",
            method,
            "--unix-socket",
            &self.socket,
        ]);
        curl.arg(format!("http://localhost{VMS}{path}")).limit(guest::LIMIT / 3)
    }

    /// The status and the body, which must be as described. `body` may be `@FILE`.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> (u16, Vec<u8>) {
        fs::write(self.host.path("response"), "").unwrap();
        let curl =
            self.curl(method, path).args(["-o", "response", "-w", "%{http_code} %{content_type}"]);
        let said =
            curl.args(["--data-binary", body].iter().filter(|_| !body.is_empty())).ok().stdout;
        let (status, kind) = said.split_once(' ').unwrap();
        let bytes = fs::read(self.host.path("response")).unwrap();
        let route = format!("{VMS}{}", path.split('?').next().unwrap());
        let Some(operation) = openapi::operation(method, &route) else {
            return (status.parse().unwrap(), bytes);
        };
        let content = &openapi::resolve(&operation["responses"][status])["content"][kind];
        assert!(status == "204" || !content.is_null(), "{method} {path}: {said} is not described");
        if kind == "application/x-ndjson" {
            events(&bytes)
                .iter()
                .for_each(|it| openapi::validate(&content["schema"], it, "an event").unwrap());
        }
        let json = serde_json::from_slice(&bytes).ok().filter(|_| kind == "application/json");
        let response = Response { status: status.parse().unwrap(), body: json.unwrap_or_default() };
        openapi::check(method, &route, body, &response).unwrap();
        if response.status < 300 {
            self.used.lock().unwrap().insert(operation["operationId"].to_string());
        }
        (response.status, bytes)
    }

    #[track_caller]
    pub fn json(&self, method: &str, path: &str, body: Value, status: u16) -> Value {
        let (found, bytes) =
            self.call(method, path, &if body.is_null() { String::new() } else { body.to_string() });
        assert_eq!(found, status, "{}", String::from_utf8_lossy(&bytes));
        serde_json::from_slice(&bytes).unwrap_or_default()
    }
}

fn events(lines: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(lines).into_iter().map(Result::unwrap).collect()
}

fn joined(events: &[Value], stream: &str) -> Vec<u8> {
    events
        .iter()
        .filter_map(|it| it[stream].as_str())
        .flat_map(|it| BASE64_STANDARD.decode(it).unwrap())
        .collect()
}

pub fn each_call_is_as_described(fixture: &Fixture) {
    let host = fixture.host();
    host.shell("mkdir shared; echo shared >shared/file; tar -cf in.tar shared");
    let (mut server, client) = Client::start(&host);
    let create = json!({
        "image": "box", "name": "vm", "entrypoint": "sh", "command": ["-c", "echo $A; id -u >&2; sleep 1d"],
        "env": ["A=hello"], "user": "app", "working_dir": "/tmp", "ports": ["80"], "volumes": ["./shared:/s:ro"],
        "memory_mib": 128, "cpus": 1, "overlay": "overlay", "size": "2G",
    });
    let created = client.json("POST", "", create.clone(), 201);
    assert_eq!((&created, &created["state"]), (&host.info("vm"), &json!("running")));
    assert!(
        client.json("POST", "", create, 400)["fault_message"].as_str().unwrap().contains("in use")
    );

    // The server holds nothing.
    server.signal(Signal::KILL);
    server.wait();
    let used = client.used;
    let (_server, client) = Client::start(&host);
    let client = Client { used, ..client };
    assert_eq!(client.json("GET", "", Value::Null, 200), json!({ "vms": [created] }));
    assert_eq!(client.json("GET", "/vm", Value::Null, 200), created);

    let exec =
        json!({"command": ["sh", "-c", "cat; cat /s/file >&2; exit 4"], "interactive": true});
    fs::write(host.path("request"), [exec.to_string().as_bytes(), b"\n\n\xff\0input"].concat())
        .unwrap();
    let said = events(&client.call("POST", "/vm/exec", "@request").1);
    assert_eq!(
        (joined(&said, "stdout"), joined(&said, "stderr")),
        (b"\n\xff\0input".into(), b"shared\n".into())
    );
    assert_eq!(said.last(), Some(&json!({"exit_status": 4, "error": null})));
    assert_eq!(
        client.json("POST", "/vm/exec", json!({"command": ["absent"]}), 200)["exit_status"],
        127
    );

    // A process that is talked to while it runs.
    let script =
        "trap 'stty size; exit 6' USR1; read -r it; echo >/tmp/$it; while :; do sleep 0.2; done";
    let exec = json!({"command": ["sh", "-c", script], "interactive": true, "terminal": {"rows": 1, "columns": 1}});
    let (input, mut keys) = std::io::pipe().unwrap();
    let mut talk =
        client.curl("POST", "/vm/exec").args(["-T", ".", "-H", "Expect:"]).stdin(input).spawn();
    writeln!(keys, "{exec}").unwrap();
    let process: i64 = talk.wait_for_line("{\"process\":").trim_end_matches('}').parse().unwrap();
    writeln!(keys, "typed").unwrap();
    host.inside("vm", "until [ -e typed ]; do sleep 0.2; done");
    client.json("POST", "/vm/resize", json!({"process": process, "rows": 50, "columns": 60}), 204);
    client.json("POST", "/vm/signal", json!({"process": process, "signal": 10}), 204);
    assert_eq!(talk.wait_for_line("\"exit_status\":"), "6}");
    assert!(joined(&events(talk.stdout().as_bytes()), "stdout").ends_with(b"50 60\r\n"));
    client.json("POST", "/vm/signal", json!({"process": 1, "signal": 9}), 400);
    let script = "trap 'echo >hung-up; exit' HUP; echo up; sleep 1d & wait";
    let mut abandoned = client
        .curl("POST", "/vm/exec")
        .flag("-d", json!({"command": ["sh", "-c", script]}).to_string())
        .spawn();
    abandoned.wait_for_line("stdout");
    abandoned.kill();
    host.inside("vm", "until [ -e hung-up ]; do sleep 0.2; done");

    assert_eq!(client.call("PUT", "/vm/files?path=/tmp/a%20b", "@in.tar").0, 204);
    assert_eq!(client.call("GET", "/vm/files?path=/tmp/a+b/shared", "").0, 200);
    assert_eq!(host.shell("tar -xOf response shared/file"), "shared\n");
    client.json("GET", "/vm/files?path=/absent", Value::Null, 400);
    assert_eq!(client.call("GET", "/vm/logs?stream=stderr&tail=1", "").1, b"1000\n");

    let mut follower = client.curl("GET", "/vm/logs?follow=true&stream=stdout").spawn();
    follower.wait_for_line("hello");
    client.json("POST", "/vm/stop", json!({"timeout_seconds": 30}), 204);
    assert_eq!(follower.wait().exits(0).stdout, "hello\n");
    assert_eq!(client.json("GET", "?all=true", Value::Null, 200)["vms"][0]["exit_status"], 143);

    client.json(
        "POST",
        "",
        json!({"image": "box", "name": "plain", "command": IDLE[1..], "memory_mib": 96}),
        201,
    );
    host.inside("plain", "echo inherited >/tmp/note");
    let copies = client.json("POST", "/plain/fork", json!({"name": "copy"}), 201);
    assert_eq!(copies, json!({ "vms": [host.info("copy")] }));
    assert_eq!(host.inside("copy", "cat /tmp/note; hostname"), "inherited\ncopy\n");
    client.json("POST", "/plain/fork", json!({"count": 0}), 400);
    let mut request =
        json!({"name": "saved", "key": host.world.key, "repo": "saved", "stop": true});
    client.json("POST", "/copy/checkpoint", request.clone(), 400);
    request["plaintext"] = true.into();
    assert_eq!(client.json("POST", "/copy/checkpoint", request, 201)["version"], 1);
    assert_eq!(host.info("copy")["state"], "stopped");

    let paths = fields(&DESCRIPTION["paths"]).filter(|(path, _)| path.starts_with(VMS));
    let described =
        paths.flat_map(|(_, methods)| fields(methods)).filter_map(|(_, it)| it.get("operationId"));
    assert_eq!(*client.used.lock().unwrap(), described.map(Value::to_string).collect());
}
