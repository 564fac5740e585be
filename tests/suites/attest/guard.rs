//! In a VM that conforms, no code has run but what was measured.

use rekindle_e2e::attested::QUICK;
use serde_json::json;

use crate::Fixture;
use crate::site::{Site, await_state, status};

const FIND_WITNESS: &str = "witness=$(grep -l '^@rekindle-witness' /proc/*/cmdline | cut -d/ -f3)";

/// What the copy says before and after the change, with any refusal of the change between.
const IN_ANY_FOLDER: &str = "open-writer: genuine ETXTBSY ETXTBSY
loaded: genuine ETXTBSY ETXTBSY genuine
truncate: genuine EACCES
rewrite: genuine genuine
append-nothing: genuine genuine
touch: genuine genuine
";
const IN_MEMORY: &str = "mapping: genuine EACCES
memfd: EACCES EACCES
sealed-memfd: genuine EPERM genuine
";
const OTHERS: &str = "ptrace: EPERM
another's memory: EPERM
process_vm_writev: EPERM
another's mappings: done
traceme: EPERM
own memory: EPERM
module from memory: EPERM
/dev/mem: EPERM
the disk: EBUSY
moved extents: EPERM
ftrace: EPERM
the guard's maps: ENOENT
the witness: EPERM
its files: EACCES
a JIT: done
";

pub fn no_way_in_is_open_and_harmless_acts_conform(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let web = site.boot(QUICK, 1, &[]);
    let in_memory = format!("{IN_ANY_FOLDER}{IN_MEMORY}");
    let tamper = |folder: &str, expected: &str| {
        let ways = Vec::from_iter(expected.lines().map(|line| line.split(':').next().unwrap()));
        (format!("/opt/tamper files {folder} {}", ways.join(" ")), expected.to_owned())
    };
    let step = |command: &str, expected: &str| (command.to_owned(), expected.to_owned());
    let steps = [
        step("cd /tmp; mkdir /dev/shm ram lower upper work both; mount -t tmpfs shm /dev/shm", ""),
        step(
            "mount -t ramfs ram ram; cp /opt/tamper /bin/true lower; /opt/busybox insmod /opt/overlay.ko",
            "",
        ),
        step("mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work both both", ""),
        tamper("/dev/shm", &in_memory),
        tamper("ram", &in_memory),
        tamper("both", &in_memory),
        tamper("/srv", IN_ANY_FOLDER),
        step("/opt/tamper copy-up both/true", "copied up: EACCES\n"),
        // Beneath an overlay, and copied up.
        step("both/tamper; chmod 777 both/tamper; both/tamper; echo", " genuine genuine\n"),
        step(
            "touch /usr/lib/x86_64-linux-gnu/libc.so.6 /usr/bin/dash; dash -c 'echo sound'",
            "sound\n",
        ),
        step(&format!("{FIND_WITNESS}; /opt/tamper others $witness"), OTHERS),
        step(
            "/opt/rekindle-patcher apply /opt/nginx-fix 2>&1",
            "rekindle-patcher: /opt/nginx-fix: an attested guest takes only signed patches, from its host\n",
        ),
    ];
    let (script, expected): (Vec<_>, String) = steps.into_iter().unzip();
    let said = web.ssh(lab, &script.join("\n"));
    assert_eq!((said.stdout, said.stderr), (expected, String::new()));
    let verdict = site.attest(&web).arg("--json").ok().json();
    assert_eq!((&verdict["conforms"], &verdict["guarded"]), (&json!(true), &json!(true)));

    // On a disk IMA notices the change by itself.
    let said = web.ssh(lab, "/opt/tamper files /srv mapping; sha256sum /srv/mapping").stdout;
    let digest = said.strip_prefix("mapping: genuine changed\n").expect(&said).split(' ').next();
    assert_eq!(status(&web)["violation"]["digest"], digest.unwrap());
    site.attest(&web).run().refuses(4, &[digest.unwrap(), "/srv/mapping"]);
}

/// No signal reaches the witness, but root has other means.
pub fn the_end_of_the_witness_is_a_violation(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let web = site.boot(QUICK, 1, &[]);
    let kill = "mount -t cgroup2 all /mnt; mkdir /mnt/doomed; cd /mnt/doomed
                echo $witness >cgroup.procs; echo 1 >cgroup.kill";
    web.ssh(lab, &format!("{FIND_WITNESS}; {kill}")).exits(0);
    await_state(&web, "violated");
    site.attest(&web).run().refuses(4, &["has ended its witness"]);
}
