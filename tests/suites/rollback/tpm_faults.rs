//! A TPM that is absent, full, silent or set up otherwise: an error that names the cause, and
//! never a floor in a file instead.

use std::fs;

use rekindle_e2e::tpm::TpmFault;

use crate::host::{Host, INDEX, TOP_LEVEL};

#[test]
fn an_absent_tpm_is_named_and_nothing_starts() {
    let host = Host::new();
    fs::write(host.world.path("file"), "precious").unwrap();
    let path = |name| host.world.path(name).display().to_string();
    for (device, why) in [
        (path("absent"), "No such file"),
        (path("file"), "not a character device"),
        ("tpm0".to_owned(), "names no TPM"),
    ] {
        host.trust(TOP_LEVEL, "'key.pub'");
        host.append(&format!("[tpm]\ndevice = '{device}'\n"));
        host.heal("web").refuses(1, &[&device, why]);
        host.rekindle("daemon").run().refuses(1, &[why]);
        host.floors("adopt --force").run().refuses(1, &[why]);
    }
    assert_eq!(fs::read(host.world.path("file")).unwrap(), b"precious");
    assert!(!host.world.state.join("floors.a").exists());
}

#[test]
fn a_full_tpm_is_named_and_can_be_used_once_it_has_room() {
    let host = Host::with_new_tpm();
    let mut index = 0x0100_0000;
    for size in ["2048", "256", "1"] {
        let define =
            |index: u32| host.tpm().tool("nvdefine").args([&format!("{index:#x}"), "-s", size]);
        while define(index).run().status.success() {
            index += 1;
        }
    }
    host.floors("adopt").run().refuses(1, &["it is full"]);
    host.heal("web").refuses(4, &["vouches for no"]);
    host.tpm().tool("nvundefine").arg("0x1000000").ok();
    host.floors("adopt").ok();
    assert_eq!(host.healed("web"), 1);
}

#[test]
fn a_tpm_that_fails_stops_starts_and_no_running_guest() {
    let host = Host::with_tpm();
    let _daemon = host.daemon();
    let mut guest = host.start("web", "off");
    host.tpm().set(TpmFault::Away);
    host.heal("web").refuses(1, &["cannot use the TPM"]);
    assert!(matches!(host.finding("version floors"), (false, _)));
    host.tpm().set(TpmFault::None);
    let checked = || host.rekindle("check").arg("web").run();
    checked().exits(3);

    host.tpm().set(TpmFault::Silent);
    checked().refuses(1, &["the TPM has not answered"]);
    assert!(host.shows(&mut guest, 1));
    assert!(host.status()["floors"]["problem"].is_string());
}

#[test]
fn the_owners_password_is_needed_once_and_the_hosts_secret_always() {
    let host = Host::with_new_tpm();
    host.append("secret_file = 'secret'\n");
    host.floors("adopt").run().refuses(1, &["the TPM's secret"]);
    fs::write(host.world.path("secret"), "known to this host\n").unwrap();
    host.tpm().tool("changeauth").args(["-c", "owner", "hex:00ff"]).ok();
    host.floors("adopt").run().refuses(1, &["--owner-password-file"]);
    fs::write(host.world.path("owner"), "hex:00ff\r\n").unwrap();
    host.floors("adopt --owner-password-file owner").ok();
    assert_eq!(host.healed("web"), 1);

    // Not even the owner can write the index, nor put a copy of it in its place.
    let (tpm, held) = (host.tpm(), host.world.path("held"));
    let as_owner = |tool| tpm.tool(tool).args([INDEX, "-C", "o", "-P", "hex:00ff"]);
    as_owner("nvread").args(["-s", "40"]).flag("-o", &held).ok();
    assert!(!as_owner("nvwrite").flag("-i", &held).run().status.success());
    let ours = "authwrite|authread|ownerread|writeall|no_da";
    for (attributes, why) in
        [(ours, "does not take this host's secret"), ("authwrite|authread", "not defined as")]
    {
        as_owner("nvundefine").ok();
        as_owner("nvdefine").args(["-s", "40", "-a", attributes]).ok();
        tpm.tool("nvwrite").arg(INDEX).flag("-i", &held).ok();
        host.heal("web").refuses(4, &[why]);
        host.floors("adopt --force").run().refuses(4, &[why]);
    }
    host.append("index = 0x01800001\n");
    host.floors("adopt --force --owner-password-file owner").ok();
    assert_eq!(host.healed("web"), 1);
}
