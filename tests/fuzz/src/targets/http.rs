//! What comes from HTTP clients: the origin server's `Range` header, and the monitor's requests
//! with their JSON, which its configuration file shares.

use std::path::Path;

use rekindle_server::range::{Selection, select};
use rekindle_vmm::api::http::{self, Parsed, Response};
use rekindle_vmm::config::{self, BootSourceBody, Config, DriveBody, MachineBody};
use serde_json::{Value, json};

use crate::Parser;
use crate::input::Input;

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: range, seeds: range_seeds },
    Parser { run: request, seeds: request_seeds },
    Parser { run: body, seeds: body_seeds },
];

fn range(data: &[u8]) -> bool {
    let mut input = Input(data);
    let (size, header) = (input.u64(), String::from_utf8_lossy(input.0));
    let Selection::Part(part) = select(Some(&header), size) else { return false };
    assert!(part.start < part.end && part.end <= size);
    let exact = format!("bytes={}-{}", part.start, part.end - 1);
    assert_eq!(select(Some(&exact), size), Selection::Part(part));
    true
}

fn range_seeds() -> Vec<Vec<u8>> {
    let seed = |header: &str| [&100_u64.to_le_bytes(), header.as_bytes()].concat();
    ["bytes=0-9", "bytes=90-", "bytes=-7", "bytes=1-18446744073709551615"].map(seed).into()
}

/// A request is the same whatever follows it, and is incomplete without its last byte.
fn request(data: &[u8]) -> bool {
    match http::parse(data) {
        Ok(whole @ Parsed::Whole { length, .. }) => {
            assert_eq!(http::parse(&data[..length]).unwrap(), whole);
            assert!(matches!(http::parse(&data[..length - 1]), Ok(Parsed::Partial { .. })));
            true
        }
        Ok(Parsed::Partial { .. }) => false,
        Err(error) => {
            let response = String::from_utf8(Response::Fault(error).to_bytes(true)).unwrap();
            let (head, body) = response.split_once("\r\n\r\n").unwrap();
            assert!(head.ends_with(&format!("Content-Length: {}", body.len())));
            assert!(serde_json::from_str::<Value>(body).unwrap()["fault_message"].is_string());
            false
        }
    }
}

fn request_seeds() -> Vec<Vec<u8>> {
    let requests = [
        "GET / HTTP/1.0\r\nTransfer-Encoding: identity\r\n\r\n",
        "PUT /actions HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n{}GET",
        "PATCH http://localhost/drives/a HTTP/1.1\r\nConnection: keep-alive, close\r\n\r\n",
    ];
    requests.map(Vec::from).into()
}

/// Checking a body opens the files that it names, so the fuzzer must not get to choose them.
fn confine_paths(value: &mut Value, file: &Path) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| confine_paths(item, file)),
        Value::Object(fields) => {
            for (name, field) in fields {
                if name.contains("path") && field.is_string() {
                    *field = json!(file);
                }
                confine_paths(field, file);
            }
        }
        _ => {}
    }
}

fn body(data: &[u8]) -> bool {
    let shapes = [
        config::parse::<MachineBody>(data).is_ok(),
        config::parse::<BootSourceBody>(data).is_ok(),
        config::parse::<DriveBody>(data).is_ok(),
    ];
    let Ok(mut value) = serde_json::from_slice(data) else {
        assert_eq!(shapes, [false; 3], "it is not JSON");
        return false;
    };
    if let Ok(machine) = config::parse(data).and_then(MachineBody::check) {
        let shown = machine.to_json();
        let again = config::parse(shown.to_string().as_bytes()).and_then(MachineBody::check);
        assert_eq!(again.unwrap().to_json(), shown, "what GET shows, PUT takes");
        return true;
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    confine_paths(&mut value, file.path());
    let Ok(config) = Config::from_json(value.to_string().as_bytes()) else { return false };
    assert!(config.drives().skip(1).all(|drive| !drive.is_root));
    let arguments = config.root_arguments(None);
    assert!(!arguments.concat().contains([' ', '"', '\0']), "a drive cannot add kernel arguments");
    true
}

fn body_seeds() -> Vec<Vec<u8>> {
    let machine = json!({
        "vcpu_count": 2, "mem_size_mib": 256, "smt": false, "track_dirty_pages": false,
        "huge_pages": "None", "cpu_template": "None",
    });
    let image = json!({
        "name": "web:3", "origins": ["repo"], "overlay": "overlay", "size": "1GiB",
        "heal": "delayed", "heal_delay": 5, "heal_rate": "1M", "scrub": "1d", "deadline": "1m",
    });
    let file = json!({
        "boot-source": {"kernel_image_path": "", "initrd_path": "", "boot_args": "quiet -- a"},
        "machine-config": machine,
        "drives": [
            {"drive_id": "a", "is_root_device": false, "path_on_host": "", "is_read_only": true,
             "cache_type": "Unsafe", "io_engine": "Sync", "rate_limiter": null},
            {"drive_id": "b", "is_root_device": true, "partuuid": "0e-01", "image": image},
        ],
        "network-interfaces": [],
    });
    [machine, file].map(|value| value.to_string().into_bytes()).into()
}
