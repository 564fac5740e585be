//! `rekindle run` of the test image, on the default kernel.

use std::collections::BTreeSet;
use std::fs;

use rekindle_e2e::World;

use crate::fixture::{AS_ROOT, Fixture, e2fsprogs};

pub fn the_entrypoint_runs_as_the_image_says(fixture: &Fixture) {
    let host = World::new();
    let who = "uid=1000(app) gid=100(users) groups=7(extra),100(users) in /srv, home /home/app";
    let plain = fixture.on(&host, "run", "app").run().exits(42);
    assert_eq!(plain.stdout, format!("{who}, hello, default\n"));
    // A guest that hung at its end would add a warning.
    assert_eq!(plain.stderr, "to standard error\n");

    let changed =
        ["--read-only", "--verbose", "--cpus=2", "--env=GREETING=hi", "--", "two words", "--flag"];
    let changed = fixture.on(&host, "run", "app").args(changed).run().exits(42);
    assert_eq!(changed.stdout, format!("{who}, hi, two words --flag\n"));
    assert!(changed.stderr.contains("the guest has powered off"), "{changed}");
}

/// In a PID namespace, the agent's call to power off ends only the agent.
const NEVER_POWERS_OFF: &str = r#"
mkdir guest initrd; cd initrd
cp -L "$0/kernel" ../guest; cp /bin/busybox .
cpio --quiet -i --to-stdout init <"$0/agent.cpio" >agent
printf '#!/busybox sh\n/busybox unshare -pf /agent\n/busybox sleep 1d\n' >init
chmod +x agent init
ls | cpio --quiet -o -H newc >../guest/agent.cpio"#;

pub fn a_guest_that_never_powers_off_is_ended_and_loses_nothing(fixture: &Fixture) {
    let host = World::new();
    host.command("sh").args(["-ec", NEVER_POWERS_OFF]).arg(fixture.path("guest")).ok();
    let run = fixture.on(&host, "run", AS_ROOT).env("REKINDLE_GUEST_DIR", host.path("guest"));
    let script = "echo unflushed >/note; seq 2000; exit 7";
    let output =
        run.args(["--overlay=overlay", "--entrypoint=sh", "--", "-c", script]).run().exits(7);
    assert!(output.stderr.contains("the guest has not powered off"), "{output}");
    assert!(!output.stderr.contains("may be lost"), "{output}");
    assert_eq!(output.stdout, String::from_iter((1..=2000).map(|number| format!("{number}\n"))));

    fixture.on(&host, "export", AS_ROOT).args(["--raw=raw", "--overlay=overlay"]).ok();
    assert_eq!(e2fsprogs(&["debugfs", "-R", "cat note"], &host.path("raw")), "unflushed\n");
}

pub fn every_file_matches_umoci_unpack(fixture: &Fixture) {
    let host = World::new();
    // The second mount shows the image's own /dev, /proc and /sys.
    let list = ["--entrypoint=sh", "--", "-c", "mount --bind / /mnt && list /mnt"];
    let found = fixture.on(&host, "run", AS_ROOT).args(list).ok().stdout;
    let expected = fs::read_to_string(fixture.path("expected")).unwrap();
    for sign in ["-rwsr-s--x 3000000:70000", "capability=0x", "posix_acl_access=0x", "103:12c"] {
        assert!(expected.contains(sign), "the reference lacks {sign}:\n{expected}");
    }
    let [found, expected] = [&found, &expected].map(|text| text.lines().collect::<BTreeSet<_>>());
    let [extra, lacking] = [&found - &expected, &expected - &found];
    assert!(found == expected, "only in the guest: {extra:#?}\nonly from umoci: {lacking:#?}");
}

pub fn a_larger_drive_is_filled_and_stays_clean(fixture: &Fixture) {
    let host = World::new();
    let script = "echo new >/many/new; df -m / | awk 'END { print ($4 > 900) }'; kill -9 $$";
    let run = fixture.on(&host, "run", AS_ROOT).args(["--size=1G", "--overlay=overlay"]);
    assert_eq!(run.args(["--entrypoint=sh", "--", "-c", script]).run().exits(137).stdout, "1\n");

    fixture.on(&host, "export", AS_ROOT).args(["--raw=raw", "--overlay=overlay"]).ok();
    let said = e2fsprogs(&["e2fsck", "-fn"], &host.path("raw"));
    assert!(!said.contains("? no") && !said.contains("journal"), "{said}");
    assert_eq!(e2fsprogs(&["debugfs", "-R", "cat many/new"], &host.path("raw")), "new\n");
}

pub fn a_missing_program_is_named(fixture: &Fixture) {
    let host = World::new();
    let run = fixture.on(&host, "run", "app").arg("--entrypoint=absent");
    let output = run.run().exits(127);
    let line = "rekindle: app:1: cannot run \"absent\": No such file";
    assert!(output.stdout.is_empty() && output.stderr.contains(line), "{output}");
}
