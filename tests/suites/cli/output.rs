//! Reports for programs, and progress for people.

use std::fs::File;
use std::time::Duration;

use rekindle_e2e::{Cmd, Fault, Proxy, World, binary, wait_until};

use super::{SIZE, on_disk, publish, source};

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn reports_as_json_agree_with_each_other() {
    let world = World::new();
    let json = |command: Cmd| command.arg("--json").ok().json();
    assert_eq!(json(world.rekindle("keygen").arg("new"))["public_path"], "new.pub");

    let source = source(&world, 1);
    let published = json(world.publish_command(&source, "os").flag("--version", "7"));
    assert!(published["version"] == 7 && published["size"] == SIZE, "{published}");
    let again = json(world.publish_command(&source, "os"));
    assert!(published["changed"] == true && again["changed"] == false, "{again}");
    let promoted = json(world.promote_command("os:7").flag("--channel", "stable"));
    assert!(promoted["channel"] == "stable" && promoted["sequence"] == 1, "{promoted}");

    let healed = json(on_disk(&world, "heal", "os:stable"));
    let checked = json(on_disk(&world, "check", "os"));
    let exported = json(on_disk(&world, "export", "os").flag("--verity", "tree"));
    assert!(checked["sound"] == true && healed["fetched_bytes"].as_u64() > Some(0), "{healed}");
    for report in [again, healed, checked, exported] {
        for field in ["name", "version", "root_hash", "size"] {
            assert_eq!(report[field], published[field], "{report}");
        }
    }
}

#[test]
fn long_work_shows_plain_lines_off_a_terminal() {
    let world = World::new();
    let (release, _) = publish(&world, 1);
    let server = world.serve();
    let proxy = Proxy::start(&server.url);
    proxy.set(Fault::StallAt(release.frame(0).unwrap()));
    let mut heal = world.host("heal", "os", &proxy.url).arg("--json").spawn();
    wait_until("a line of progress", TIMEOUT, || heal.stderr().contains("% of "));
    proxy.set(Fault::None);

    let output = heal.wait().exits(0);
    assert!(!output.stderr.contains(['\r', '\x1b']), "{output}");
    assert_eq!(output.json()["name"], "os");
}

#[test]
fn long_work_shows_a_bar_on_a_terminal() {
    let world = World::new();
    source(&world, 1);
    for (arguments, doing, result) in [
        ("publish source-1 --name os --key key --repo repo", "packing", "published os:1"),
        (
            "heal os --origin repo --trust key.pub --state-dir state --heal-rate 1M",
            "healing",
            "is whole",
        ),
    ] {
        let script = world.command("script").args(["--quiet", "--return", "/dev/null"]);
        let script = script.flag("--command", format!("stty cols 100; \"$PROGRAM\" {arguments}"));
        let script = script.env("PROGRAM", binary("rekindle")).env("SHELL", "/bin/sh");
        let screen = script.env("TERM", "xterm").ok().stdout;
        // The bar is erased before the result is printed.
        let (bar, rest) = screen.rsplit_once("\x1b[2K").expect(&screen);
        assert!(bar.contains('░') && bar.contains(doing) && rest.contains(result), "{screen:?}");
    }
}

#[test]
fn a_second_publisher_says_that_it_waits() {
    let world = World::new();
    publish(&world, 1);
    let lock = File::open(world.repo.join("os/.lock")).unwrap();
    lock.lock().unwrap();
    let mut second = world.publish_command(source(&world, 2), "os").spawn();
    wait_until("a word from it", TIMEOUT, || second.stderr().contains("another writer"));
    lock.unlock().unwrap();
    assert!(second.wait().exits(0).stdout.contains("os:2"));
}
