//! Releases that boot.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use rekindle_e2e::{Api, Cmd, Output, World, guest, image};
use serde_json::{Value, json};

use crate::fixture::{COMPRESSIONS, FILE_SYSTEMS, Fixture, PARTITION_UUID, arguments, run};

fn kept_files(host: &World) -> Vec<PathBuf> {
    let domains = fs::read_dir(host.state.join("domains")).unwrap();
    let files =
        domains.flat_map(|domain| fs::read_dir(domain.unwrap().path().join("trees")).unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == "boot")).collect()
}

/// Boots until the console shows `marker`, and returns the start record and what the host said.
fn boot_until(host: &World, run: Cmd, marker: &str) -> (Value, Output) {
    let (mut vm, api) = Api::start(run, &host.path("api.sock"));
    guest::wait_for_text(&mut vm, marker);
    (api.get("/rekindle/start"), vm.kill())
}

fn said(output: &Output, marker: &str) -> String {
    let line = output.stdout.lines().find_map(|line| line.split_once(marker));
    line.unwrap_or_else(|| panic!("no {marker:?} from {output}")).1.trim().to_owned()
}

pub fn debian_needs_only_its_name_and_then_no_recovery_vm(fixture: &Fixture) {
    let host = fixture.host();
    let server = host.serve();
    let debian = || run(&host, "debian", &server.url);
    let start =
        || boot_until(&host, debian().flag("--cmdline", "earlyprintk=ttyS0"), "Linux version");

    let (record, output) = boot_until(&host, debian(), "guest login:");
    assert!(output.stdout.contains("Debian GNU/Linux"), "{output}");
    assert_eq!(
        (&record["boot"]["release"], &record["boot"]["kernel"]),
        (&json!("debian:1"), &json!("recovered"))
    );
    assert!(record["phases_us"]["recovery"].as_u64() > Some(0), "{record}");

    let (record, _) = start();
    assert_eq!(record["boot"]["kernel"], "kept");
    assert_eq!(record["phases_us"].get("recovery"), None);

    let [kept] = &kept_files(&host)[..] else { panic!("not one kept file") };
    let sound = image::sha256(kept);
    image::damage_blocks(kept, &[3000], 1);
    let (record, output) = start();
    assert_eq!(record["boot"]["kernel"], "recovered");
    assert!(output.stderr.contains("the kept /boot/vmlinuz-"), "{output}");
    assert_eq!(image::sha256(kept), sound);
}

pub fn each_compression_is_unpacked_from_a_partition(fixture: &Fixture) {
    for name in COMPRESSIONS {
        let host = fixture.host();
        let output = run(&host, name, &host.repo).ok();
        assert_eq!(output.start_record()["boot"]["kernel"], "recovered");
        let expected = format!("from=disk pci=off root=PARTUUID={PARTITION_UUID} rw");
        assert!(said(&output, "arguments: ").contains(&expected), "{output}");
    }
}

pub fn each_file_system_is_read_in_a_logical_partition(fixture: &Fixture) {
    for (name, _) in FILE_SYSTEMS {
        let host = fixture.host();
        let output = run(&host, name, &host.repo).ok();
        assert_eq!(output.start_record()["boot"]["kernel"], "recovered");
        assert!(said(&output, "arguments: ").contains(name), "{output}");
    }
}

pub fn a_healed_image_boots_with_its_origin_down(fixture: &Fixture) {
    let host = fixture.host();
    let mut server = host.serve();
    // One has its boot files on its disk, and one in a stream of their own.
    let images = [("small", "from=disk"), ("named", "from=flag")];
    for (name, _) in images {
        host.host("heal", name, &server.url).ok();
    }
    server.process.kill();
    for ((name, mark), kernel) in images.into_iter().zip(["recovered", "kept"]) {
        let output = run(&host, name, &server.url).ok();
        assert!(said(&output, "arguments: ").contains(mark), "{output}");
        // Both have the same files, so the second finds those that the first has kept.
        assert_eq!(output.start_record()["boot"]["kernel"], kernel);
    }

    let remove = |name| {
        host.rekindle("remove")
            .arg(name)
            .flag("--trust", &host.public_key)
            .flag("--state-dir", &host.state)
            .ok()
    };
    remove("small");
    assert_eq!(kept_files(&host).len(), 1);
    fs::remove_file(&kept_files(&host)[0]).unwrap();
    assert_eq!(run(&host, "named", &server.url).ok().start_record()["boot"]["kernel"], "recovered");
    remove("named");
    assert_eq!(kept_files(&host), [] as [PathBuf; 0]);
}

pub fn an_update_staged_under_a_running_vm_is_what_the_next_boot_shows(fixture: &Fixture) {
    let host = fixture.host();
    let origin = host.path("origin/updated");
    fs::create_dir_all(origin.join("channels")).unwrap();
    for folder in ["packs", "releases"] {
        std::os::unix::fs::symlink(host.repo.join("updated").join(folder), origin.join(folder))
            .unwrap();
    }
    let point = |file| fs::copy(fixture.path(file), origin.join("channels/latest")).unwrap();
    point("v1.channel");
    let _daemon = host.daemon(host.path("origin"));
    let command = |name| {
        host.rekindle(name).arg("updated").flag("--state-dir", &host.state).limit(guest::LIMIT)
    };
    let run = || command("run").args(["--memory", "256"]);
    let (console, mut keyboard) = std::io::pipe().unwrap();
    let mut old = run().stdin(console).spawn();
    assert!(guest::wait_for_line(&mut old, "arguments: ").contains("v=1"));
    guest::wait_for_line(&mut old, "kernel: ");

    point("v2.channel");
    command("stage").arg("--wait").ok();
    fs::remove_dir_all(&origin).unwrap();
    keyboard.write_all(b"\n").unwrap();
    let disk = image::sha256(&fixture.path("v1")).to_string();
    assert!(said(&old.wait().exits(0), "disk: ").starts_with(&disk));

    let next = run().ok();
    assert!(said(&next, "arguments: ").contains("v=2"), "{next}");
    assert_eq!(next.start_record()["drives"]["root"]["version"], 2);
}

fn monitor(host: &World, socket: &PathBuf, source: &Value, drives: &Value) -> Output {
    let config = json!({"boot-source": source, "drives": drives});
    fs::write(host.path("config.json"), config.to_string()).unwrap();
    let monitor = host.monitor_command().args(["--no-api", "--config-file", "config.json"]);
    monitor.flag("--daemon-socket", socket).limit(guest::LIMIT).ok()
}

pub fn an_overlay_keeps_its_kernel_and_cannot_change_it(fixture: &Fixture) {
    let host = fixture.host();
    let wreck = run(&host, "small:1", &host.repo).flag("--overlay", host.path("overlay"));
    wreck.flag("--cmdline", arguments("wreck")).ok();
    fs::remove_file(&kept_files(&host)[0]).unwrap();

    // The channel points to version 2, and the overlay has zeros over the file system of version 1.
    let (_daemon, socket) = host.daemon(&host.repo);
    fs::write(host.path("vm.rekindle"), "name = 'small:next'\noverlay = 'overlay'").unwrap();
    let drives =
        json!([{"drive_id": "root", "is_root_device": true, "path_on_host": "vm.rekindle"}]);
    let output = monitor(&host, &socket, &json!({"kernel_image_path": "vm.rekindle"}), &drives);
    assert!(
        said(&output, "arguments: ").contains("from=disk pci=off root=/dev/vda rw"),
        "{output}"
    );
    let boot = &output.start_record()["boot"];
    assert_eq!((&boot["release"], &boot["kernel"]), (&json!("small:1"), &json!("recovered")));
}

pub fn the_operator_overrides_kernel_and_command_line(fixture: &Fixture) {
    let host = fixture.host();
    let (_daemon, socket) = host.daemon(&host.repo);
    let (image, no_drives) = (json!({"name": "small:next"}), json!([]));

    let source = json!({"image": image, "boot_args": arguments("from=operator")});
    let output = monitor(&host, &socket, &source, &no_drives);
    let line = said(&output, "arguments: ");
    assert!(line.contains("from=operator") && !line.contains("v=2"), "{line}");
    assert!(said(&output, "kernel: ").starts_with("6.12."));

    let (kernel, initrd) = (fixture.path("vmlinux"), fixture.path("initrd"));
    let source = json!({"image": image, "kernel_image_path": kernel, "initrd_path": initrd});
    let output = monitor(&host, &socket, &source, &no_drives);
    assert!(said(&output, "arguments: ").contains("v=2"));
    assert!(said(&output, "kernel: ").ends_with("cloud-amd64"));
    assert_eq!(output.start_record()["boot"]["kernel"], "operator");
}
