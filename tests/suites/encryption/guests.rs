//! Real guests on encrypted releases.

use std::fs;
use std::io::Write;

use rekindle_e2e::function::Vm;
use rekindle_e2e::updates::files_in;
use rekindle_e2e::{Cmd, KIB, Proxy, World, guest, image};

use crate::fixture::Fixture;

fn host(fixture: &Fixture) -> World {
    let [key, public_key] = ["key", "key.pub"].map(|name| fixture.path(name).into());
    let world = World { key, public_key, ..World::new() };
    Cmd::new("cp").arg("-r").arg(fixture.path("repo")).arg(&world.repo).ok();
    world
}

fn command(fixture: &Fixture, host: &World, subcommand: &str, image: &str, origin: &str) -> Cmd {
    host.host(subcommand, image, origin)
        .flag("--decrypt-with", fixture.path("alice"))
        .limit(guest::LIMIT)
}

pub fn an_image_boots_heals_updates_and_recovers(fixture: &Fixture) {
    let host = host(fixture);
    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    let data = image::sha256(fixture.path("root/srv/data").as_ref());
    let on_disk = |subcommand, release| {
        command(fixture, &host, subcommand, release, &proxy.url).args(["--disk", "disk"])
    };
    let boots = |release, note| {
        let output = on_disk("run", release).args(["--memory", "128", "--heal", "off"]).ok();
        assert!(output.stdout.contains(&format!("said {note} {data}")), "{output}");
        output.start_record()["boot"]["kernel"].clone()
    };
    assert_eq!(boots("os:1", "one"), "recovered");
    on_disk("heal", "os:1").ok();
    proxy.take_traffic();
    on_disk("heal", "os:2").ok();
    assert!(proxy.traffic().bytes() < 64 * KIB, "{:?}", proxy.traffic());

    // The disk is wrecked, and the kept kernel lost.
    fs::write(host.path("disk"), vec![0xee; 1 << 20]).unwrap();
    let kept =
        files_in(&host.state).into_iter().find(|it| it.extension().is_some_and(|it| it == "boot"));
    fs::remove_file(kept.unwrap()).unwrap();
    assert_eq!(boots("os:2", "two"), "recovered");
}

pub fn a_snapshot_resumes(fixture: &Fixture) {
    let mut host = host(fixture);
    let repo = host.repo.to_str().unwrap().to_owned();
    let launch = |host: &World, image, flags: &[&str]| {
        let (input, keyboard) = std::io::pipe().unwrap();
        let run = command(fixture, host, "run", image, &repo).args(flags).args(["--heal", "off"]);
        (Vm::launch(run.stdin(input), host.path(image)), keyboard)
    };
    let cmdline = format!("{} init=/init stay=1", guest::ARGUMENTS);
    let (mut vm, mut keyboard) = launch(&host, "os", &["--memory", "64", "--cmdline", &cmdline]);
    guest::wait_for_text(&mut vm.process, "said two");
    writeln!(keyboard, "a-secret-in-memory").unwrap();
    guest::wait_for_text(&mut vm.process, "heard a-secret-in-memory");
    vm.save("Full", &host.path("saved")).done();
    drop(vm);

    let publish = || {
        host.publish_command("saved", "warm").args(["--memory", "saved.memory"]).limit(guest::LIMIT)
    };
    publish().run().refuses(1, &["--encrypt-to", "--plaintext"]);
    publish()
        .flag("--encrypt-to", fixture.recipient("alice"))
        .flag("--decrypt-with", fixture.path("alice"))
        .ok();
    host.rekindle("delete")
        .args(["os", "--repo", &repo])
        .run()
        .refuses(1, &["warm:1 cannot be used without it"]);

    host.state = host.path("another host");
    host.host("run", "warm", &repo).run().refuses(4, &["no key"]);
    let (mut vm, mut keyboard) = launch(&host, "warm", &[]);
    rekindle_e2e::wait_until("the VM", guest::LIMIT, || vm.api.get("/")["state"] == "Running");
    writeln!(keyboard, "hello").unwrap();
    guest::wait_for_text(&mut vm.process, "heard hello after a-secret-in-memory.");
}
