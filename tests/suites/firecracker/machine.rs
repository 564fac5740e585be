//! Processors, memory and the serial port, set up from flags and a configuration file.

use std::fs;
use std::io::{self, Read, Write};

use rekindle_e2e::{binary, guest, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::fixture::{self, Fixture};
use crate::vm::{ARGUMENTS, Vm};

const HUGE_PAGES: &str = "/proc/sys/vm/nr_hugepages";

/// More huge pages for the machine, until it is dropped.
struct HugePages {
    before: u32,
}

impl HugePages {
    fn add(count: u32) -> Self {
        let before: u32 = fs::read_to_string(HUGE_PAGES).unwrap().trim().parse().unwrap();
        fs::write(HUGE_PAGES, (before + count).to_string()).unwrap();
        Self { before }
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        fs::write(HUGE_PAGES, self.before.to_string()).unwrap();
    }
}

/// With MMDS version 1, confined to its folder, and without ACPI as Kata Containers boots.
pub fn threads_huge_pages_a_template_and_a_serial_file(fixture: &Fixture) {
    fixture::make_tap();
    let (host, _pages) = (fixture.host(), HugePages::add(48));
    let job = r#"
        cd /sys/devices/system/cpu
        echo "cpus: $(cat online) $(cat cpu1/topology/thread_siblings_list)"
        echo "serial interrupt: $(grep -c 'IO-APIC.*ttyS0' /proc/interrupts)"
        echo "flags: $(grep -m1 ^flags /proc/cpuinfo | grep -ow 'popcnt\|movbe' | xargs)"
        devmem 0xc0000000 8 123
        ip address add 169.254.9.9/16 dev eth0 && ip link set eth0 up
        echo "metadata: $(wget -qO- --header 'Accept: application/json' http://169.254.169.254/a)"
        echo done; sleep 1000
    "#;
    guest::add_job(&fixture.path("initrd"), job, &host.path("initrd"));
    fs::copy(fixture.path("kernel"), host.path("kernel")).unwrap();
    let no_popcnt = json!([{"register": "ecx", "bitmap": format!("0b0{}", "x".repeat(23))}]);
    let template = json!({"cpuid_modifiers": [{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": no_popcnt}]});
    fs::write(host.path("template"), template.to_string()).unwrap();
    fs::write(host.path("metadata"), r#"{"a": {"b": "c"}}"#).unwrap();
    let boot = |more: &str| {
        let config = json!({
            "boot-source": {"kernel_image_path": "kernel", "initrd_path": "initrd", "boot_args": format!("{ARGUMENTS} {more}")},
            "machine-config": {"vcpu_count": 2, "mem_size_mib": 96, "smt": true, "huge_pages": "2M", "track_dirty_pages": true},
            "cpu-config": "template",
            "network-interfaces": [{"iface_id": "a", "host_dev_name": "tap0"}],
            "mmds-config": {"network_interfaces": ["a"]},
            "serial": {"serial_out_path": "serial"},
            "logger": {"log_path": "log"},
        });
        fs::write(host.path("config"), config.to_string()).unwrap();
        fs::write(host.path("serial"), "").unwrap();
        let flags = "--no-api --boot-timer --config-file config --metadata metadata --allow-path .";
        let mut vm = host.monitor_command().args(flags.split(' ')).spawn();
        let read = |name| fs::read_to_string(host.path(name)).unwrap().replace('\r', "");
        wait_until("the guest's job", guest::LIMIT / 8, || {
            assert!(vm.is_running(), "{}{}{}", vm.wait(), read("log"), read("serial"));
            std::thread::sleep(std::time::Duration::from_millis(200));
            read("serial").contains("\ndone\n")
        });
        let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
        assert!(!status.contains("HugetlbPages:\t       0 kB") && status.contains("HugetlbPages"));
        assert!(read("log").contains("fc_vcpu") && read("log").contains("] Guest-boot-time = "));
        vm.signal(Signal::HUP);
        assert_eq!(vm.wait().exits(156).stdout, "");
        let serial = read("serial");
        for line in ["cpus: 0-1 0-1\n", "serial interrupt: 1\n", "flags: movbe\n"] {
            assert!(serial.contains(line), "no {line} in {serial}");
        }
        serial
    };
    let serial = boot("");
    assert!(serial.contains("metadata: {\"b\":\"c\"}\n"), "{serial}");
    boot("acpi=off");
}

pub fn an_msr_template_and_a_console_that_nobody_reads(fixture: &Fixture) {
    let host = fixture.host();
    // mov ecx, TSC_AUX; rdmsr; mov dx, 0x3f8; and for ever: out dx, al
    fixture::write_kernel(
        &host.path("kernel"),
        &[0xb9, 3, 1, 0, 0xc0, 0x0f, 0x32, 0x66, 0xba, 0xf8, 3, 0xee, 0xeb, 0xfd],
    );
    let start = |flags: &[&str], serial| {
        let (reader, writer) = io::pipe().unwrap();
        rustix::fs::fcntl_setfl(&writer, rustix::fs::OFlags::NONBLOCK).unwrap();
        // The pipe starts full.
        let filled =
            std::iter::from_fn(|| rustix::io::write(&writer, b".".repeat(4096).as_slice()).ok())
                .sum();
        rustix::fs::fcntl_setfl(&writer, rustix::fs::OFlags::empty()).unwrap();
        let monitor =
            host.monitor_command().args(["--api-sock", "api.sock", "--metrics-path", "metrics"]);
        let _ = fs::remove_file(host.path("metrics"));
        let vm = Vm::launch(monitor.args(flags).stdout(writer), &host.path("api.sock"));
        vm.set_kernel(&host.path("kernel"));
        vm.put("/serial", serial);
        vm.put("/cpu-config", json!({"kvm_capabilities": ["0"], "msr_modifiers": [{"addr": "0xc0000103", "bitmap": "0b0100_00x1"}]}));
        vm.act("InstanceStart");
        (vm, reader, filled)
    };

    let (vm, _reader, _) = start(&[], json!({}));
    vm.await_that("output to be dropped", |vm| vm.total("uart/missed_write_count") > 0);
    drop(vm);

    let (vm, mut reader, filled): (_, _, usize) = start(&["--lossless-console"], json!({}));
    vm.await_that("the guest to wait", |vm| vm.total("uart/write_count") == 1);
    vm.patch("/vm", json!({"state": "Paused"}));
    vm.patch("/vm", json!({"state": "Resumed"}));
    let mut output = vec![0; filled + 100];
    reader.read_exact(&mut output).unwrap();
    assert!(output[filled..] == [b'A'; 100] && vm.total("uart/missed_write_count") == 0);
    // This guest never leaves its loop by itself.
    vm.patch("/vm", json!({"state": "Paused"}));
    let exits = vm.total("vcpu/exit_io_out");
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(vm.total("vcpu/exit_io_out"), exits);
    drop(vm);

    let (vm, _reader, _) =
        start(&[], json!({"serial_out_path": "serial", "rate_limiter": crate::vm::daily(5)}));
    vm.await_that("the limit", |vm| vm.total("uart/rate_limiter_dropped_bytes") > 0);
    assert_eq!(fs::read_to_string(host.path("serial")).unwrap(), "AAAAA");
}

pub fn a_files_vm_runs_before_the_first_answer_and_a_fault_is_counted(fixture: &Fixture) {
    let host = fixture.host();
    fixture::write_kernel(&host.path("kernel"), fixture::HALT);
    fs::write(host.path("config"), r#"{"boot-source": {"kernel_image_path": "kernel"}}"#).unwrap();
    let mut vm = Vm::blank(&host, &["--config-file", "config"]);
    assert_eq!(vm.get("/")["state"], "Running");
    vm.process.signal(Signal::PIPE);
    vm.await_that("its count", |vm| vm.total("signals/sigpipe") == 1);
    vm.process.signal(Signal::BUS);
    vm.process.wait().exits(149);
    assert!(fs::read_to_string(host.path("metrics")).unwrap().contains(r#""sigbus":1"#));
}

pub fn a_terminal_is_raw_while_the_guest_runs(fixture: &Fixture) {
    let host = fixture.host();
    // Polls the serial port, and sends back each byte.
    let echo = b"\x66\xba\xfd\x03\xec\xa8\x01\x74\xf7\xb2\xf8\xec\xee\xeb\xf1";
    fixture::write_kernel(&host.path("kernel"), echo);
    fs::write(host.path("config"), r#"{"boot-source": {"kernel_image_path": "kernel"}}"#).unwrap();
    // `min 0` is how `screen` sets a terminal up.
    let session = r#"
        stty min 0
        echo "before: $(stty -g)"
        "$MONITOR" --no-api --config-file config </dev/tty &
        until stty | grep -q -- -icanon; do kill -0 $! || exit; sleep 0.1; done
        echo raw
        until [ -e typed ]; do sleep 0.1; done
        kill -HUP $!; wait $!
        echo "after: $? $(stty -g)"
    "#;
    // At the end of its input, `script` would stop listening.
    let (console, mut keyboard) = io::pipe().unwrap();
    let terminal =
        host.command("script").args(["--quiet", "--flush", "--command", session, "/dev/null"]);
    let mut run = terminal
        .env("SHELL", "/bin/sh")
        .env("MONITOR", binary("rekindle-vmm"))
        .stdin(console)
        .spawn();
    run.wait_for_line("raw");
    for word in ["one", "two", "three"] {
        writeln!(keyboard, "{word}").unwrap();
        run.wait_for_line(word);
    }
    fs::write(host.path("typed"), "").unwrap();
    assert_eq!(run.wait_for_line("after: "), format!("156 {}", run.wait_for_line("before: ")));
}
