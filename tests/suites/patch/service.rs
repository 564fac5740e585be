//! Service patches: Debian's nginx in a guest, and a harder program on this machine.

use rekindle_e2e::lab::Guest;
use rekindle_e2e::{Cmd, binary, guest, wait_until};
use serde_json::json;

use crate::{Fixture, own};

/// This VM also gets its patches at boot.
pub fn nginx_is_patched_under_load(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut guest = Guest::launch(&host, "vm");
    guest.put("/boot-source", Guest::source(lab, "debian", ""));
    guest.put("/rekindle/patching", json!({"at_boot": [{"name": "stranger"}]}));
    guest.vm.api.start_instance().response().refuses("trusted");
    let names = ["inlined", "other-build", "nginx-fix"].map(|name| json!({"name": name}));
    guest.put("/rekindle/patching", json!({"at_boot": [names[0], names[1], names[2]]}));
    guest.boot(Guest::source(lab, "debian", ""), 2, false);
    assert_eq!(
        guest.patches(),
        ["inlined:1 waiting", "other-build:1 waiting", "nginx-fix:1 waiting"]
    );
    assert_eq!(guest.run("insmod /rekindle.ko && probe kernel"), "010");
    assert_eq!(guest.patches()[..2], ["inlined:1 applied", "other-build:1 failed"]);
    guest.patch("revert", "inlined");
    guest.patch("revert", "other-build");

    // A program that starts after the patch gets it too.
    guest.start_agent();
    guest.start_nginx();
    guest.put_vcpus_last();
    guest.start_probes("nginx");
    guest.await_probes("001");
    wait_until("all of nginx", guest::LIMIT / 8, || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        guest.vm.api.get("/rekindle/patches")["patches"][0]["processes"] == 3
    });

    let processes = guest.run("pidof nginx");
    for _ in 0..3 {
        guest.patch("revert", "nginx-fix");
        guest.await_probes("000");
        assert_eq!(guest.patch("apply", "nginx-fix")["processes"], 3);
        guest.await_probes("001");
    }
    guest.request("apply", "nginx-fix").refuses("applied already");
    guest.request("apply", "other-nginx").refuses("another build");
    guest.request("apply", "misplaced").refuses("ngx_http_time has been changed already");
    assert_eq!(guest.patches(), ["nginx-fix:1 applied"]);
    assert_eq!(guest.run("pidof nginx"), processes);
    guest.run("[ $(pidof probe | wc -w) = 2 ] && killall probe");

    // New workers are born with it, and lose it with the rest, even after a snapshot.
    let workers = "$(pidof nginx | xargs -n1 | grep -vxf /nginx.pid)";
    guest.run(&format!("killall -STOP rekindle-patcher; kill -9 {workers}"));
    guest.await_console("their ends", |console| console.matches("exited on signal").count() == 2);
    assert_eq!(guest.run("probe nginx"), "001");
    assert_ne!(guest.run("killall -CONT rekindle-patcher; pidof nginx"), processes);
    let mut clone = guest.clone_by_snapshot(&host, "clone");
    clone.patch("revert", "nginx-fix");
    assert_eq!(clone.run("for n in 1 2 3 4 5 6; do probe nginx; done | sort -u"), "000");
    assert!(clone.patches().is_empty());
}

pub fn threads_forks_and_libraries_are_patched(Fixture(lab): &Fixture) {
    let world = lab.world();
    let gcc = |flags: &str| {
        world
            .command("gcc")
            .args(["-O2", "-Wl,--build-id"])
            .arg(own("busy.c"))
            .args(flags.split(' '))
            .ok()
    };
    gcc("-DLIBRARY -shared -fPIC -o libbusy.so");
    gcc("-pthread -no-pie -L. -lbusy -Wl,-rpath,$ORIGIN -o busy");
    for (target, macro_name) in [("libbusy.so", "LIBRARY_FIX"), ("busy", "PROGRAM_FIX")] {
        let build =
            world.rekindle("patch").arg("service").arg(own("busy.c")).flag("--program", target);
        build
            .flag("--output", format!("{target}.patch"))
            .arg("--")
            .arg(format!("-D{macro_name}"))
            .ok();
    }
    // In a namespace of its own, the agent sees no other process of this machine.
    let alone = Cmd::new("unshare").args([
        "--map-root-user",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]);
    let busy = world.command("./busy").arg(binary("rekindle-patcher")).under(alone);
    assert!(busy.ok().stdout.ends_with("all is well\n"));
}
