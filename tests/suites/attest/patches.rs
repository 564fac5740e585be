//! Live patches in an attested guest, as a tenant sees them from outside.

use std::io::{Read, Write};
use std::net::TcpStream;

use rekindle_e2e::attested::{QUICK, WHOLE, Web, write_policy};
use rekindle_e2e::{guest, wait_until};
use serde_json::json;

use crate::Fixture;
use crate::site::{Site, attester_of, status};

fn is_nginx_patched(web: &Web) -> bool {
    let mut stream = TcpStream::connect((web.address.as_str(), 80)).unwrap();
    stream.write_all(b"HEAD / HTTP/1.0\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    reply.contains(" FIX\r\n")
}

pub fn a_service_and_the_kernel_are_patched_and_verified(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let required = format!("patches = ['nginx-fix', 'function:1']\n{}", site.identity);
    let required = write_policy(&site.host, "required", &required);
    let mut web = site.boot(WHOLE, 1, &["--patching"]);
    web.await_port(80);
    // An image that follows the docs for guests without attestation runs an agent of its own.
    web.ssh(lab, "/opt/busybox insmod /opt/rekindle.ko && systemd-run /opt/rekindle-patcher")
        .exits(0);
    wait_until("the agent", guest::LIMIT / 4, || {
        web.vm.api.get("/rekindle/patches")["agent"] == true
    });
    let patch = |verb: &str, name: &str| {
        site.host.rekindle("patch").args([verb, name]).flag("--api-sock", &web.vm.api.socket).run()
    };
    let in_force = || site.attest(&web).arg("--json").ok().json()["patches"].clone();
    let attest_required =
        || site.host.rekindle("attest").arg(attester_of(&web)).flag("--policy", &required).run();
    let probe = || web.ssh(lab, "/opt/probe kernel").exits(0).stdout;

    assert!(!is_nginx_patched(&web));
    patch("apply", "nginx-fix").exits(0);
    attest_required().refuses(4, &["requires the patch function:1 or later"]);
    patch("apply", "function").exits(0);
    patch("apply", "misplaced").refuses(1, &["has been changed already"]);
    assert!(is_nginx_patched(&web));
    assert_eq!(probe(), "100\n");
    assert_eq!(in_force(), json!(["nginx-fix:1", "function:1"]));
    assert!(attest_required().exits(0).stdout.contains("\npatch nginx-fix:1\npatch function:1\n"));

    // Nobody else can speak for the agent.
    let forge = "mknod /tmp/orders c $(tr : ' ' </sys/class/misc/rekindle/dev); : >/tmp/orders";
    assert!(web.ssh(lab, forge).stderr.contains("Operation not permitted"));
    web.ssh(lab, "systemctl restart nginx").exits(0);
    assert!(is_nginx_patched(&web));

    patch("revert", "nginx-fix").exits(0);
    assert!(!is_nginx_patched(&web));
    assert_eq!(in_force(), json!(["function:1"]));
    attest_required().refuses(4, &["requires the patch nginx-fix,"]);
    patch("revert", "function").exits(0);
    assert_eq!((probe(), in_force()), ("000\n".to_owned(), json!([])));
}

pub fn without_a_required_patch_nobody_logs_in(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    write_policy(&site.host, "policy.toml", &format!("patches = ['function']\n{}", site.identity));
    let web = site.boot(QUICK, 1, &["--patching"]);
    assert_eq!(status(&web)["state"], "unpatched");
    web.ssh(lab, "true").exits(255);
    let body = json!({"name": "function"});
    assert_eq!(web.vm.api.put("/rekindle/patches/apply", &body).status, 200);
    assert_eq!(web.ssh(lab, "/opt/probe kernel").exits(0).stdout, "100\n");
    assert_eq!(web.vm.api.put("/rekindle/patches/revert", &body).status, 200);
    web.ssh(lab, "true").exits(255);
    assert_eq!(status(&web)["violation"], json!(null));
}
