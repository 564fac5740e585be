//! The pool's memory, and hosts that have no pool.

use std::fs;

use rekindle_e2e::fleet::Host;
use rekindle_e2e::{Cmd, MIB, image, pool, wait_until};

use crate::fixture::{Fixture, LIMIT, NO_HEALER, held, host, read_all, read_until_pooled, used};

pub fn it_keeps_its_limit_and_an_idle_image_gives_way(_: &Fixture) {
    let (host, bytes) = host(40 * MIB, "pool_limit = '16M'");
    let (mut guest, blk) = host.attach("first", "web", NO_HEALER);
    read_until_pooled(&mut guest, &blk, &bytes, 11 * MIB);
    (0..5).for_each(|_| read_all(&mut guest, &bytes));
    assert!(held(&host) <= 13 * MIB);
    assert_eq!(host.status()["pool"]["evicted_bytes"], 0, "a large working set causes no churn");
    assert!(host.rekindle("status").ok().stdout.contains("of 16.0 MiB used"));
    drop((guest, blk));

    let source = host.world.path("other.img");
    image::noise(&source, 10 * MIB, 2);
    host.world.publish(&source, "other");
    let (mut guest, blk) = host.attach("second", "other", NO_HEALER);
    read_until_pooled(&mut guest, &blk, &fs::read(source).unwrap(), 10 * MIB);
    assert!(held(&host) <= 16 * MIB);
    drop((guest, blk));

    wait_until("the drive to go", LIMIT, || host.status()["disks"][0].is_null());
    host.rekindle("remove").arg("other").ok();
    wait_until("its memory to go", LIMIT, || held(&host) == 0);
}

fn restart_under(host: &mut Host, wrapper: Cmd) {
    host.daemon.take().map(|mut daemon| daemon.kill());
    let mut daemon = host.rekindle("daemon").under(wrapper).spawn();
    daemon.wait_for_line("listening on ");
    host.daemon = Some(daemon);
}

pub fn it_gives_memory_back_under_pressure(_: &Fixture) {
    let (mut host, bytes) = host(20 * MIB, "");
    let figures = host.world.path("meminfo");
    let set_available = |mib: u64| {
        let file = fs::File::options().write(true).create(true).truncate(false).open(&figures);
        let text = format!("MemTotal: 1048576 kB\nMemAvailable: {:9} kB\n", mib << 10);
        std::io::Write::write_all(&mut file.unwrap(), text.as_bytes()).unwrap();
    };
    set_available(900);
    // In a mount namespace of its own, the daemon sees those figures.
    let script = r#"mount --bind "$0" /proc/meminfo && exec "$@""#;
    restart_under(
        &mut host,
        Cmd::new("unshare").args(["--mount", "sh", "-c", script]).arg(&figures),
    );
    assert!(host.status()["pool"]["limit_bytes"].as_u64().unwrap() / 4 * 3 >= 256 * MIB);
    let (mut guest, blk) = host.attach("blk", "web", NO_HEALER);
    read_until_pooled(&mut guest, &blk, &bytes, 20 * MIB);

    set_available(20);
    wait_until("both to let go", LIMIT, || held(&host) + pool::mapped_by(&blk, "Size") == 0);
    (0..3).for_each(|_| read_all(&mut guest, &bytes));
    set_available(900);
    read_until_pooled(&mut guest, &blk, &bytes, 20 * MIB);
}

pub fn without_it_drives_run_and_doctor_says_what_is_lost(_: &Fixture) {
    let (mut host, bytes) = host(2 * MIB, "");
    // It plays a kernel that lacks the call. With -D, the command itself is the test's child.
    let lacking = |call: &str| {
        let strace = Cmd::new("strace").args(["-D", "-f", "-o", "/dev/null"]);
        strace.arg(format!("--trace={call}")).arg(format!("--inject={call}:error=ENOSYS"))
    };
    let finding = |doctor: Cmd| {
        let report = doctor.arg("--json").run().json();
        let all = report["findings"].as_array().unwrap();
        let finding = all.iter().find(|it| it["subject"] == "pool").unwrap();
        assert_eq!(finding["ok"], true);
        finding["detail"].as_str().unwrap().to_owned()
    };
    // With no guest files to find, it boots no trial guest.
    let doctor = |host: &Host| host.rekindle("doctor").env("REKINDLE_GUEST_DIR", "none");
    assert!(finding(doctor(&host)).contains("for drives and clones"));
    assert!(finding(doctor(&host).under(lacking("userfaultfd"))).contains("each clone copies"));
    assert!(finding(doctor(&host).under(lacking("memfd_create"))).contains("each read is hashed"));

    let runs_without = |host: &Host, name| {
        let (mut guest, _blk) = host.attach(name, "web", NO_HEALER);
        for _ in 0..4 {
            read_all(&mut guest, &bytes);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        assert_eq!(used(host), 0);
    };
    restart_under(&mut host, lacking("memfd_create"));
    runs_without(&host, "old kernel");
    host.configure("pool_limit = 0");
    assert!(finding(doctor(&host)).contains("pool_limit is 0"));
    runs_without(&host, "turned off");
    fs::write(&host.config, "pool_limit = '1M'").unwrap();
    host.rekindle("daemon").run().refuses(1, &["pool_limit must be 0, or at least 2"]);
}
