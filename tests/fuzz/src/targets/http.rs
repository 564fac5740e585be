//! What comes from HTTP clients: the origin server's `Range` header, and the monitor's requests.

use rekindle_server::range::{Selection, select};
use rekindle_vmm::api::http::{self, Parsed, Response};
use serde_json::Value;

use crate::Parser;
use crate::input::Input;

pub(super) const PARSERS: &[Parser] =
    &[Parser { run: range, seeds: range_seeds }, Parser { run: request, seeds: request_seeds }];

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
    let parse = |bytes| http::parse(bytes, http::DEFAULT_BODY_LIMIT);
    match parse(data) {
        Ok(whole @ Parsed::Whole { length, .. }) => {
            assert_eq!(parse(&data[..length]).unwrap(), whole);
            assert!(matches!(parse(&data[..length - 1]), Ok(Parsed::Partial { .. })));
            true
        }
        Ok(Parsed::Partial { .. }) => false,
        Err(error) => {
            let response = String::from_utf8(Response::from(error).to_bytes(true)).unwrap();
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
