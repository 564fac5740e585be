//! `-v`. The sandbox library's own tests play a guest whose kernel is hostile.

use crate::fixture::{Fixture, Host, IDLE, NOBODY};

fn share_with(host: &Host, owner: u32) {
    host.shell(&format!(
        "mkdir -p rw/many ro; echo secret >secret; echo one >file; echo fixed >ro/file
         (cd rw/many; touch $(seq -f %0200g 100)); head -c 700000 /dev/urandom >rw/big; cp /bin/busybox rw/echo
         ln -s \"$PWD/secret\" rw/absolute; ln -s ../secret rw/relative; chown -Rh {owner}:{owner} rw ro file"
    ));
    host.start("vm", "-v ./ro:/mnt/rw/inner:ro -v ./rw:/mnt/rw -v ./file:/etc/one.conf");
    let inside = |script: &str| host.inside("vm", &format!("cd /mnt/rw; {script}"));
    assert_eq!(
        inside("md5sum big; ls many | wc -l; ./echo runs"),
        host.shell("cd rw; md5sum big") + "100\nruns\n"
    );

    inside(
        "mkdir -p a/b; cp big a/b/copy; echo 1 >log; echo 2 >>log; mv log a/log; ln a/log twin; probe twin
         ln -s a/log link; chmod 4750 a/log; touch -d '2020-02-02 00:00:00' a/log; rm -r many; mkfifo fifo
         truncate -s 5 big; echo two >>/etc/one.conf; sync",
    );
    let seen = host.shell(
        "cat file; cd rw; cat link; stat -c '%a %h %u %Y' twin; stat -c %s big a/b/copy; ls",
    );
    let files = "a absolute big echo fifo inner link relative twin ".replace(' ', "\n");
    assert_eq!(seen, format!("one\ntwo\nM\n2\n750 2 {owner} 1580601600\n5\n700000\n{files}"));

    // The host's changes are seen at once, also by a guest that has read the file before.
    assert_eq!(inside("cat twin; ls new 2>&1 || :"), "M\n2\nls: new: No such file or directory\n");
    host.shell("echo longer text >rw/twin; echo new >rw/new; rm rw/big; echo three >file");
    assert_eq!(inside("cat twin new /etc/one.conf; [ ! -e big ]"), "longer text\nnew\nthree\n");

    for (script, cause) in [
        ("cat absolute", "No such file"),
        ("cat relative", "No such file"),
        ("cat inner/../../secret", "No such file"),
        ("mknod disk b 8 0", "not permitted"),
        ("echo x >inner/file", "Read-only"),
        (
            "mount -o remount,rw none inner; grep -q 'inner 9p rw' /proc/mounts; echo x >inner/file",
            "Read-only",
        ),
        ("rm -f inner/file", "Read-only"),
    ] {
        let output = host.try_in("vm", &format!("cd /mnt/rw; {script}"));
        assert!(!output.status.success() && output.stderr.contains(cause), "{output}");
    }
    assert_eq!(host.shell("cat ro/file"), "fixed\n");
}

pub fn the_hosts_files_are_shared_both_ways(fixture: &Fixture) {
    // Root's guest sees and sets real owners.
    let host = fixture.host();
    share_with(&host, 0);
    host.inside("vm", "chown app /mnt/rw/a");
    host.rekindle("exec vm -u app touch /mnt/rw/a/own").ok();
    host.rekindle("exec vm -u app touch /mnt/rw/barred").run().exits(1);
    assert_eq!(host.shell("stat -c %u:%g rw/a/own"), "1000:100\n");
    drop(host);

    // Another user's files belong to whoever the command runs as.
    let host = fixture.unprivileged_host();
    share_with(&host, NOBODY);
    let run = host.rekindle("run box --memory 128 -u app -v ./rw:/work -w /work -- sh -ec");
    assert_eq!(run.arg("touch own; stat -c %u:%g . own").ok().stdout, "1000:100\n1000:100\n");
    assert_eq!(host.shell("stat -c %u rw/own"), format!("{NOBODY}\n"));
}

pub fn a_named_volume_outlives_its_vm(fixture: &Fixture) {
    let host = fixture.unprivileged_host();
    host.start("first", "--read-only -v data:/seeded -v new:/new/place");
    let script =
        "cd /seeded; stat -c '%n %u %a' . sub; cat sub/file; ls -A /new/place; echo unsynced >note";
    assert_eq!(host.inside("first", script), ". 1000 750\nsub 1000 755\nseed\n");
    let second = host.rekindle("run box -d -v other:/a -v data:/b:ro").args(IDLE);
    second.run().refuses(1, &["volume data", "in use"]);
    host.rekindle("stop first").ok();

    let volumes = format!("cd state/sandboxes-{NOBODY}/volumes");
    assert_eq!(
        host.shell(&format!("{volumes}; ls -A; e2fsck -fn data.ext4 >&2")),
        "data.ext4\nnew.ext4\n"
    );
    let kib: u32 =
        host.shell(&format!("{volumes}; du -k new.ext4 | cut -f 1")).trim().parse().unwrap();
    assert!(kib < 8192, "an empty volume takes {kib} KiB");
    host.start("reader", "-v data:/data:ro");
    let run = host.rekindle("run box --memory 128 -v data:/data:ro -- sh -c");
    let output =
        run.arg("cat /data/note; mount -o remount,rw none /data; rm /data/note").run().exits(1);
    assert!(output.stdout == "unsynced\n" && output.stderr.contains("Read-only"), "{output}");
}
