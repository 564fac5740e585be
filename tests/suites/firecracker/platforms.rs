//! The flags, files and requests with which three platforms start Firecracker.

use std::fs;

use rekindle_e2e::{Cmd, World};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::{self, Fixture};
use crate::vm::{ARGUMENTS, Vm, sha256sum};

fn start(host: &World, flags: &str, config: &Value) -> Vm {
    fs::write(host.path("config"), config.to_string()).unwrap();
    let monitor = host.monitor_command().args(flags.split(' ')).args(["--config-file", "config"]);
    let mut vm = Vm::spawn(monitor, &host.path("api.sock"));
    vm.process.wait_for_line("guest is ready");
    vm
}

pub fn flintlock_gets_a_macvtap_and_metadata(fixture: &Fixture) {
    fixture::isolate_network();
    for command in [
        "link add lower up type dummy",
        "link add host link lower up type macvlan mode bridge",
        "address add 192.0.2.1/24 dev host",
        // Its device is named by its index, and `/dev` is shared with other networks.
        "link add guest link lower index 7018 address 06:00:00:00:00:18 up type macvtap mode bridge",
    ] {
        Cmd::new("ip").args(command.split(' ')).ok();
    }
    let host = fixture.host();
    fs::write(host.path("metadata"), r#"{"latest": {"meta-data": "instance-id: 7"}}"#).unwrap();
    let arguments =
        format!("{ARGUMENTS} pci=off i8042.nopnp ds=nocloud-net;s=http://169.254.169.254/latest/");
    let config = json!({
        "boot-source": {"kernel_image_path": fixture.path("kernel"), "boot_args": arguments},
        "drives": [{"drive_id": "root", "path_on_host": fixture.path("root"), "is_root_device": true, "is_read_only": true, "cache_type": "Unsafe"}],
        "logger": {"log_path": "log", "level": "Debug", "show_level": true, "show_log_origin": true},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 128, "smt": true, "track_dirty_pages": false},
        "metrics": {"metrics_path": "metrics"},
        "mmds-config": {"version": "V1", "network_interfaces": ["eth0"]},
        "network-interfaces": [
            {"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "AA:FF:00:00:00:01"},
            {"iface_id": "eth1", "host_dev_name": "/dev/tap7018", "guest_mac": "06:00:00:00:00:18"},
        ],
        "vsock": {"vsock_id": "guest-agent", "guest_cid": 3, "uds_path": "v"},
    });
    let mut vm = start(&host, "--id 01HZX --boot-timer --no-api --metadata metadata", &config);
    vm.run("ip address add 169.254.0.1/16 dev eth0 && ip link set eth0 up");
    assert_eq!(vm.run("wget -qO- http://169.254.169.254/latest/meta-data"), "instance-id: 7");
    vm.run("ip address add 192.0.2.2/24 dev eth1 && ip link set eth1 up");
    vm.run("ping -qc1 -W99 -s 5000 192.0.2.1");
    vm.process.signal(Signal::HUP);
    vm.process.wait().exits(156);
}

pub fn kata_swaps_its_pool_of_empty_drives(fixture: &Fixture) {
    let host = fixture.host();
    host.command("mkfifo").args(["logs.fifo", "metrics.fifo"]).ok();
    fs::write(host.path("empty"), "").unwrap();
    let drive = |id: &str, path: Value, is_read_only: bool| json!({"drive_id": id, "is_read_only": is_read_only, "is_root_device": false, "path_on_host": path});
    let root = drive("rootfs", json!(fixture.path("root")), true);
    let pool = (0..8).map(|index| drive(&format!("drive_{index}"), json!("empty"), false));
    // Kata adds `acpi=off`, for which the test kernels lack `CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES`.
    let arguments = format!("{ARGUMENTS} root=/dev/vda ro pci=off iommu=off");
    let config = json!({
        "boot-source": {"kernel_image_path": fixture.path("kernel"), "boot_args": arguments},
        "machine-config": {"mem_size_mib": 128, "smt": true, "vcpu_count": 1},
        "vsock": {"guest_cid": 3, "uds_path": "kata.hvsock", "vsock_id": "root"},
        "logger": {"level": "Error", "log_path": "logs.fifo"},
        "metrics": {"metrics_path": "metrics.fifo"},
        "drives": Vec::from_iter([root].into_iter().chain(pool)),
    });
    let mut vm = start(&host, "--api-sock api.sock", &config);
    assert_eq!(vm.get("/")["state"], "Running");
    fs::copy(fixture.path("data"), host.path("data")).unwrap();
    vm.patch("/drives/drive_7", json!({"drive_id": "drive_7", "path_on_host": "data"}));
    vm.run("until [ $(cat /sys/block/vdi/size) = 2048 ]; do sleep 0.1; done");
    assert_eq!(vm.run("sha256sum </dev/vdi"), sha256sum(&fixture.path("data")));
    vm.patch("/drives/drive_7", json!({"drive_id": "drive_7", "path_on_host": "empty"}));
}

/// firecracker-containerd's default. Whether this host can honour it depends on its processor.
pub fn the_template_t2_starts_or_is_refused_by_name(fixture: &Fixture) {
    let host = fixture.host();
    fixture::write_kernel(&host.path("kernel"), fixture::HALT);
    let vm = Vm::blank(&host, &[]);
    vm.put(
        "/machine-config",
        json!({"cpu_template": "T2", "mem_size_mib": 128, "smt": false, "vcpu_count": 1}),
    );
    vm.set_kernel(&host.path("kernel"));
    let started = vm.call("PUT", "/actions", &json!({"action_type": "InstanceStart"}));
    let is_intel = fs::read_to_string("/proc/cpuinfo").unwrap().contains("GenuineIntel");
    if started.status != 204 || !is_intel {
        started.refuses("the CPU template T2 needs Intel Skylake");
        vm.patch("/machine-config", json!({"cpu_template": "None"}));
        vm.act("InstanceStart");
    }
    assert_eq!(vm.get("/")["state"], "Running");
}
