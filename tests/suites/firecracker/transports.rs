//! Each kind of device over virtio-mmio and over PCI, before and after a snapshot.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixListener;

use rekindle_e2e::{MIB, World, image};
use serde_json::{Value, json};

use crate::fixture::{self, Fixture, earlier_monitor};
use crate::vm::{ARGUMENTS, Vm, daily, sha256sum};

const ADDRESS: &str = "ip address add 192.0.2.2/24 dev eth0 && ip link set eth0 up";
const PING: &str = "ping -qc1 -W99 192.0.2.1";
const MEMORY_KIB: &str = "awk '/MemTotal/ { print $2 }' /proc/meminfo";
/// VMClock's magic, its count of disruptions, and its generation.
const VMCLOCK: &str = "for at in 00 10 68; do devmem 0xde0$at; done | xargs";

/// With Debian's kernel.
pub fn each_device_over_mmio_survives_a_snapshot(fixture: &Fixture) {
    let host = fixture.host();
    let mut vm = Vm::blank(&host, &[]);
    vm.set_debian_kernel(&host, "dax");
    vm = use_each_device(fixture, &host, vm);
    assert_eq!(vm.run("ls /sys/bus/pci/devices"), "");
}

/// With the default kernel.
pub fn each_device_over_pci_survives_a_snapshot(fixture: &Fixture) {
    let host = fixture.host();
    let mut vm = Vm::blank(&host, &["--enable-pci"]);
    let arguments = format!("{ARGUMENTS} rootflags=dax memhp_default_state=online_movable");
    let kernel = fixture.path("kernel");
    vm.put("/boot-source", json!({"kernel_image_path": kernel, "boot_args": arguments}));
    vm = use_each_device(fixture, &host, vm);
    assert_eq!(
        vm.run("cut -c3- /sys/bus/pci/devices/*/device | xargs"),
        "0d57 1042 1041 1053 1045 1044 1058 105b 105b"
    );
}

/// `vm` has only its kernel so far. Returns the restored VM.
fn use_each_device(fixture: &Fixture, host: &World, mut vm: Vm) -> Vm {
    fixture::make_tap();
    fs::copy(fixture.path("root"), host.path("root")).unwrap();
    vm.patch("/machine-config", json!({"track_dirty_pages": true}));
    vm.put("/pmem/root", json!({"id": "root", "path_on_host": "root", "root_device": true}));
    vm.put(
        "/pmem/late",
        json!({"id": "late", "path_on_host": fixture.path("late"), "read_only": true}),
    );
    vm.put("/hotplug/memory", json!({"total_size_mib": 512}));
    vm.put("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true}));
    add_older_devices(fixture, &vm);
    vm.boot();
    vm.run(ADDRESS);
    assert!(vm.run("grep ' / ' /proc/mounts").contains("dax"));
    assert_eq!(vm.run("cat /sys/bus/acpi/devices/AMZNC10C:00/path"), "\\_SB_.VCLK");
    assert_eq!(vm.run(VMCLOCK), "0x4B4C4356 0x00000000 0x00000000");

    let unplugged: u64 = vm.run(MEMORY_KIB).parse().unwrap();
    resize(&mut vm, unplugged, 160);
    hint(&vm, 2);

    // Linux puts these files in the plugged memory, and only the diff has the second.
    vm.run("cp /dev/vda /tmp/first");
    vm.snapshot("Full");
    vm.patch("/vm", json!({"state": "Resumed"}));
    vm.run("dd if=/dev/pmem1 of=/tmp/second bs=1M count=1 && echo before >/file");
    let mut vm = vm.clone_by("Diff", host);

    assert_eq!(vm.run(VMCLOCK), "0x4B4C4356 0x00000001 0x00000001");
    assert_eq!(vm.run("sha256sum </tmp/first"), sha256sum(&fixture.path("data")));
    assert_eq!(vm.run("sha256sum </tmp/second"), sha256sum(&fixture.path("late")));
    use_older_devices(fixture, host, &mut vm);

    // The file is padded to 2 MiB, and no write reaches it.
    let late = sha256sum(&fixture.path("late"));
    vm.run("dd if=/dev/zero of=/dev/pmem1 bs=512 count=1 oflag=direct");
    assert_eq!(vm.run("cat /sys/block/pmem1/size"), "4096");
    assert_eq!(vm.run("dd if=/dev/pmem1 bs=1M count=1 iflag=direct status=none | sha256sum"), late);

    vm.patch("/pmem/root", json!({"id": "root", "rate_limiter": {"ops": daily(1)}}));
    let write =
        "for _ in 1 2 3; do echo after | dd of=/file bs=1 seek=7 conv=fsync status=none; done";
    vm.begin_throttled(write, "pmem_root/rate_limiter_throttled_events");
    vm.patch("/pmem/root", json!({"id": "root", "rate_limiter": {"ops": daily(0)}}));
    vm.finish();
    let root = fs::read(host.path("root")).unwrap();
    assert!(root.chunks(4096).any(|block| block.starts_with(b"before\nafter\n")));

    hint(&vm, 3);
    resize(&mut vm, unplugged, 0);
    assert_eq!(vm.run("sha256sum </tmp/second"), late);
    vm
}

/// Those that every release has had.
fn add_older_devices(fixture: &Fixture, vm: &Vm) {
    let data = fixture.path("data");
    let drive = json!({"drive_id": "a", "is_root_device": false, "is_read_only": true, "path_on_host": data});
    vm.put("/drives/a", drive);
    vm.put("/network-interfaces/a", json!({"iface_id": "a", "host_dev_name": "tap0"}));
    vm.put("/vsock", json!({"guest_cid": 3, "uds_path": "v"}));
    vm.put("/entropy", json!({}));
}

fn use_older_devices(fixture: &Fixture, host: &World, vm: &mut Vm) {
    let read = "dd if=$(ls /dev/vd? | tail -1) bs=1M iflag=direct status=none | sha256sum";
    assert_eq!(vm.run(read), sha256sum(&fixture.path("data")));
    vm.run(PING);
    assert_eq!(vm.run("head -c 999 /dev/hwrng | wc -c"), "999");
    let listener = UnixListener::bind(host.path("v_52")).unwrap();
    vm.begin("vsock call 52 'echo hello'");
    let mut received = String::new();
    listener.accept().unwrap().0.read_to_string(&mut received).unwrap();
    assert_eq!(received, "hello\n");
    vm.finish();
}

fn resize(vm: &mut Vm, unplugged_kib: u64, mib: u64) {
    vm.patch("/hotplug/memory", json!({"requested_size_mib": mib}));
    vm.await_that("the guest to follow", |vm| vm.get("/hotplug/memory")["plugged_size_mib"] == mib);
    let total = unplugged_kib + (mib << 10);
    vm.run(&format!("until [ $({MEMORY_KIB}) = {total} ]; do sleep 0.1; done"));
}

fn hint(vm: &Vm, run: u64) {
    vm.patch("/balloon/hinting/start", json!({"acknowledge_on_stop": false}));
    let status = |vm: &Vm| vm.get("/balloon/hinting/status");
    let freed = |vm: &Vm| vm.total("balloon/free_page_hint_freed");
    vm.await_that("the last hint", |vm| {
        freed(vm) > 0 && status(vm) == json!({"host_cmd": run, "guest_cmd": 0})
    });
    vm.patch("/balloon/hinting/stop", Value::Null);
    assert_eq!(status(vm)["host_cmd"], 1);
    assert!(freed(vm) > 32 * MIB);
}

pub fn devices_come_and_go_on_pci(fixture: &Fixture) {
    fixture::make_tap();
    let host = fixture.host();
    let _daemon = host.daemon(&host.repo);
    image::noise(&host.path("noise"), 2 * MIB, 4);
    let mut vm = Vm::blank(&host, &["--enable-pci"]);
    vm.set_debian_kernel(&host, "ro");
    vm.set_root(json!({"path_on_host": fixture.path("root"), "is_read_only": true}));
    vm.boot();

    let add_all = |vm: &Vm| {
        vm.put("/pmem/a", json!({"id": "a", "path_on_host": "noise"}));
        vm.put("/network-interfaces/a", json!({"iface_id": "a", "host_dev_name": "tap0"}));
        let image = json!({"name": "data"});
        let drive =
            json!({"drive_id": "a", "is_root_device": false, "is_read_only": true, "image": image});
        vm.put("/drives/a", drive);
    };
    let rescan = "echo 1 >/sys/bus/pci/rescan; until [ -e /dev/pmem? ]; do sleep 0.1; done";
    let use_all = |vm: &mut Vm| {
        let read = |device| {
            format!("dd if=$(echo /dev/{device}) bs=1M iflag=direct status=none | sha256sum")
        };
        assert_eq!(vm.run(&read("vdb")), sha256sum(&fixture.path("data")));
        assert_eq!(vm.run(&read("pmem?")), sha256sum(&host.path("noise")));
        assert_eq!(vm.get("/rekindle/drives/a")["name"], "data");
        vm.run(PING);
    };
    add_all(&vm);
    vm.run(&format!("{rescan}; {ADDRESS}"));
    use_all(&mut vm);

    // Their places on the bus are not in the order of the configuration.
    let mut vm = vm.clone_by("Full", &host);
    use_all(&mut vm);
    vm.run("for it in /sys/bus/pci/devices/*:0[234].0; do echo 1 >$it/remove; done");
    for path in ["/drives/a", "/network-interfaces/a", "/pmem/a"] {
        vm.call("DELETE", path, &Value::Null).done();
    }
    assert_eq!(vm.run("echo 1 >/sys/bus/pci/rescan; ls /sys/bus/pci/devices | wc -l"), "2");
    let files = fs::read_dir(format!("/proc/{}/fd", vm.process.id())).unwrap();
    let files = Vec::from_iter(files.filter_map(|it| fs::read_link(it.unwrap().path()).ok()));
    assert!(!files.iter().any(|it| it.ends_with("noise") || it.ends_with("tun")), "{files:?}");

    image::noise(&host.path("noise"), 4 * MIB, 5);
    add_all(&vm);
    vm.run(&format!("{rescan}; {ADDRESS}"));
    use_all(&mut vm);
}

pub fn a_snapshot_of_an_earlier_release_resumes(fixture: &Fixture) {
    fixture::make_tap();
    let host = fixture.host();
    let monitor = host.command(earlier_monitor().unwrap()).args(["--api-sock", "api.sock"]);
    let mut vm = Vm::launch(monitor, &host.path("api.sock"));
    vm.set_kernel(&fixture.path("kernel"));
    vm.set_root(json!({"path_on_host": fixture.path("root"), "is_read_only": true}));
    vm.put("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true}));
    add_older_devices(fixture, &vm);
    vm.boot();
    vm.run(ADDRESS);
    let mut vm = vm.clone_by("Full", &host);
    use_older_devices(fixture, &host, &mut vm);
    vm.patch("/balloon", json!({"amount_mib": 4}));
    vm.run("until grep -q 'balloon_inflate 1024' /proc/vmstat; do sleep 0.1; done");
    vm.stop();
}
