//! The snapshots that the cases start from: `state`, of a guest that is writing; and `rest`, of the same
//! guest before that, which is published as `warm`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::ExitCode;

use rekindle_e2e::function::{self, Vm};
use rekindle_e2e::suite::{self, Fixture as _};
use rekindle_e2e::{Cmd, Process, Proxy, Server, World, guest, network, project_root};
use serde_json::json;

/// Makes this program take the snapshot, into that folder.
pub const TAKE_VARIABLE: &str = "REKINDLE_TAKE_SNAPSHOT";

pub struct Fixture(PathBuf);

impl suite::Fixture for Fixture {
    fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn prepare(&self) {
        function::make_root(&self.path("root"));
        symlink(guest::file("small-vmlinux"), self.path("kernel")).unwrap();
        let source = project_root().join("tests/suites/snapshot/page-server.c");
        Cmd::new("gcc").flag("-o", self.path("page-server")).arg(source).ok();
        let world = World::new();
        fs::copy(&world.key, self.path("key")).unwrap();
        fs::copy(&world.public_key, self.path("key.pub")).unwrap();
        let publisher = self.world();
        publisher.publish_command(self.path("root"), "root").limit(guest::LIMIT).ok();
        suite::run_again_with_kvm(&[], TAKE_VARIABLE, &self.0)
            .unwrap_or_else(|said| panic!("{said}"));
        for name in ["state", "rest"] {
            function::forget_processor_rate(&self.path(name));
        }
        // Here, since an emulated machine is slow to read all the memory.
        let in_use = function::non_zero_bytes(&self.path("rest.memory"));
        fs::write(self.path("rest.in-use"), in_use.to_string()).unwrap();
        publisher
            .publish_command(self.path("rest"), "warm")
            .flag("--memory", self.path("rest.memory"))
            .arg("--plaintext")
            .limit(guest::LIMIT)
            .ok();
    }
}

/// With every kind of device, and the writer at work.
pub fn take(folder: PathBuf) -> ExitCode {
    let fixture = Fixture::at(folder);
    let host = fixture.host();
    let mut vm = host.monitor("first");
    for (path, body) in [
        ("/network-interfaces/a", json!({"iface_id": "a", "host_dev_name": "tap%d"})),
        ("/mmds/config", json!({"network_interfaces": ["a"]})),
        ("/entropy", json!({})),
        (
            "/balloon",
            json!({"amount_mib": 4, "deflate_on_oom": true, "stats_polling_interval_s": 60}),
        ),
    ] {
        vm.api.put(path, &body).done();
    }
    let root = json!({"image": {"name": "root", "ephemeral": true, "heal": "off"}});
    vm.boot(&fixture.path("kernel"), root, 1, true);
    assert_eq!(vm.ask("echo before >/srv/note"), "");
    vm.save("Full", &fixture.path("rest")).done();
    vm.set_state("Resumed").done();
    vm.ask("write on");
    assert_eq!(vm.ask("until [ -e /srv/file-1 ]; do sleep 1; done"), "");
    // The clones must get over a stream that was open.
    let _open = vm.begin("sleep 0.1");
    vm.save("Full", &fixture.path("state")).done();
    ExitCode::SUCCESS
}

/// One that has nothing yet, in a network of its own.
pub struct Host {
    _daemon: Process,
    pub proxy: Proxy,
    _server: Server,
    pub world: World,
}

impl Fixture {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn world(&self) -> World {
        let [repo, key, public_key] = ["repo", "key", "key.pub"].map(|name| self.path(name));
        World { repo, key, public_key, ..World::new() }
    }

    pub fn host(&self) -> Host {
        network::make_tap();
        Host::of(self.world())
    }

    /// A world that may publish: it has a copy of the repository.
    pub fn own_world(&self) -> World {
        let world = self.world();
        let world = World { repo: world.path("repo"), ..world };
        Cmd::new("cp").arg("-r").args([&self.path("repo"), &world.repo]).ok();
        world
    }
}

impl Host {
    pub fn of(world: World) -> Self {
        let server = world.serve();
        let proxy = Proxy::start(&server.url);
        Self { _daemon: world.daemon(&proxy.url).0, proxy, _server: server, world }
    }

    pub fn monitor(&self, name: &str) -> Vm {
        let socket = self.world.state.join("daemon.sock");
        Vm::launch(
            self.world.monitor_command().flag("--daemon-socket", socket),
            self.world.path(name),
        )
    }
}
