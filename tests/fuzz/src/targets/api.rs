//! Any series of requests to a monitor, and any configuration file. No VM is started.

use std::path::Path;
use std::sync::mpsc;

use rekindle_vmm::api::http::{Request, Response};
use rekindle_vmm::api::route;
use rekindle_vmm::config::ConfigFile;
use rekindle_vmm::main_loop::{MainLoop, Options};
use serde_json::{Value, json};

use crate::Parser;

pub(super) const PARSERS: &[Parser] =
    &[Parser { run: requests, seeds: request_seeds }, Parser { run: file, seeds: file_seeds }];

/// A monitor opens what a body names, so the fuzzer must not get to choose that.
fn confine(value: &mut Value, folder: &Path) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| confine(item, folder)),
        Value::Object(fields) => {
            for (name, field) in fields {
                match name.as_str() {
                    _ if !field.is_string() => confine(field, folder),
                    "host_dev_name" => *field = json!("too long for the name of a tap"),
                    "uds_path" => *field = json!(folder.join("vsock")),
                    "socket" => *field = json!(folder.join("nobody")),
                    name if name.contains("path") || name == "cpu-config" => {
                        *field = json!(folder.join("file"))
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// `None` for a list where an object belongs, whose items serde would take for the fields.
fn confined(json: &[u8], folder: &Path) -> Option<Vec<u8>> {
    fn hides_fields(value: &Value, in_list: bool) -> bool {
        match value {
            Value::Array(items) => in_list || items.iter().any(|item| hides_fields(item, true)),
            Value::Object(fields) => fields.iter().any(|(name, field)| {
                let is_object = ["boot-source", "logger", "metrics", "serial", "vsock"]
                    .contains(&name.as_str());
                hides_fields(field, is_object)
            }),
            _ => false,
        }
    }
    let Ok(mut value) = serde_json::from_slice(json) else {
        // A body that this cannot read must not get a path past it.
        return (!json.contains(&b'"')).then(|| json.to_vec());
    };
    confine(&mut value, folder);
    (!hides_fields(&value, false)).then(|| value.to_string().into_bytes())
}

fn scratch() -> tempfile::TempDir {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    std::fs::write(folder.path().join("file"), "").unwrap();
    folder
}

fn call(main: &mut MainLoop, method: &str, path: &str, body: Vec<u8>) -> Response {
    let (later, answers) = mpsc::channel();
    let request = Request { method: method.into(), path: path.into(), body };
    let mut response =
        route(&main.handle(), &request, move |response| later.send(response).unwrap());
    loop {
        if let Some(response) = response.or(answers.try_recv().ok()) {
            return response;
        }
        assert!(main.step().is_continue(), "a request has ended the monitor");
        response = None;
    }
}

/// One request a line. Each gets an answer, and one that is refused changes nothing.
fn requests(data: &[u8]) -> bool {
    let folder = scratch();
    let options = Options {
        daemon_socket: folder.path().join("nobody"),
        enable_pci: false,
        boot_timer: false,
        lossless_console: false,
    };
    let main = &mut MainLoop::new("fuzz".into(), 200, options).unwrap();
    let state = |main: &mut _| {
        ["/vm/config", "/mmds"].map(|path| call(main, "GET", path, Vec::new()).outcome.unwrap())
    };
    let mut are_all_taken = !data.is_empty();
    for line in String::from_utf8_lossy(data).lines().take(32) {
        let mut words = line.splitn(3, ' ');
        let [method, path, body] = [(); 3].map(|()| words.next().unwrap_or_default());
        // These would wait for a daemon.
        let path = if path.contains("staging") { "" } else { path };
        let Some(body) = confined(body.as_bytes(), folder.path()) else { return false };
        let before = state(main);
        let response = call(main, method, path, body);
        assert!(String::from_utf8(response.to_bytes(false)).is_ok());
        assert!(response.outcome.is_ok() || state(main) == before, "{line} was half done");
        are_all_taken &= response.outcome.is_ok();
    }
    let machine = call(main, "GET", "/machine-config", Vec::new()).outcome.unwrap().unwrap();
    let again = call(main, "PUT", "/machine-config", machine.to_string().into_bytes());
    assert!(again.outcome.is_ok(), "what GET shows, PUT takes");
    are_all_taken
}

fn request_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        r#"PUT /machine-config {"vcpu_count":2,"mem_size_mib":256,"smt":true,"huge_pages":"2M"}
PATCH /machine-config {"track_dirty_pages":true,"cpu_template":"None"}
PUT /balloon {"amount_mib":200,"deflate_on_oom":true,"stats_polling_interval_s":1}
GET /balloon"#,
        r#"PUT /boot-source {"kernel_image_path":"","initrd_path":"","boot_args":"quiet -- a"}
PUT /drives/a {"drive_id":"a","is_root_device":true,"path_on_host":"","rate_limiter":{"ops":{"size":1,"refill_time":9}}}
PUT /drives/b {"drive_id":"b","is_root_device":false,"image":{"name":"web:3","ephemeral":true}}
PUT /vsock {"guest_cid":3,"uds_path":""}
PUT /entropy {}
PUT /serial {"serial_out_path":""}
PUT /metrics {"metrics_path":""}"#,
        r#"PUT /mmds {"a":{"b":"c"}}
PATCH /mmds {"a":{"b":null,"d":[1]}}
PUT /cpu-config {"kvm_capabilities":["!5"],"msr_modifiers":[{"addr":"0x10a","bitmap":"0b1x_0"}],"cpuid_modifiers":[{"leaf":"0x1","subleaf":"0b0","flags":0,"modifiers":[{"register":"ecx","bitmap":"0bx1"}]}]}"#,
    ];
    seeds.map(Vec::from).into()
}

fn file(data: &[u8]) -> bool {
    // Parsing opens nothing, so it can have the bytes as they are.
    if ConfigFile::parse(data).is_err() {
        return false;
    }
    let folder = scratch();
    let check = |json: Vec<u8>| ConfigFile::parse(&json).and_then(ConfigFile::check).ok();
    let Some(config) = confined(data, folder.path()).and_then(check) else { return false };
    assert!(config.drives().skip(1).all(|drive| !drive.is_root));
    let arguments = config.root_arguments(None);
    assert!(!arguments.concat().contains([' ', '"', '\0']), "a drive cannot add kernel arguments");
    let shown = config.to_json();
    drop(config);
    let again =
        check(shown.to_string().into_bytes()).expect("what /vm/config shows is a valid file");
    assert_eq!(again.to_json(), shown);
    true
}

fn file_seeds() -> Vec<Vec<u8>> {
    let image = json!({
        "name": "web:3", "origins": ["repo"], "overlay": "overlay", "size": "1GiB",
        "heal": "delayed", "heal_delay": 5, "heal_rate": "1M", "scrub": "1d", "deadline": "1m",
    });
    let file = json!({
        "boot-source": {"kernel_image_path": "", "initrd_path": "", "boot_args": "quiet -- a"},
        "machine-config": {"vcpu_count": 2, "mem_size_mib": 256, "cpu_template": "None"},
        "drives": [
            {"drive_id": "a", "is_root_device": false, "path_on_host": "", "is_read_only": true,
             "cache_type": "Unsafe", "io_engine": "Sync", "rate_limiter": null},
            {"drive_id": "b", "is_root_device": true, "partuuid": "0e-01", "image": image},
        ],
        "balloon": {"amount_mib": 1, "deflate_on_oom": false},
        "entropy": {"rate_limiter": {"bandwidth": {"size": 1, "one_time_burst": 2, "refill_time": 3}}},
        "vsock": {"guest_cid": 3, "uds_path": ""},
        "network-interfaces": [],
    });
    vec![file.to_string().into_bytes()]
}
