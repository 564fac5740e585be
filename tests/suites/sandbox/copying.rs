//! `cp`. The agent's own tests have the finer points of archives.

use std::fs::File;

use crate::fixture::Fixture;

const LIST: &str =
    "find . ! -type l | sort | while read -r it; do stat -c '%n %F %a %Y' \"$it\"; done
    find . -type f -exec md5sum {} + | sort; readlink link; stat -c %h twin";

pub fn trees_go_in_and_come_out(fixture: &Fixture) {
    let host = fixture.host();
    host.start("vm", "");
    host.shell(
        "mkdir -p tree/sub/empty; cd tree; head -c 5000000 /dev/urandom >big; ln big twin
         for i in $(seq 30); do echo $i >\"sub/file $i\"; done; ln -s /etc/passwd link; chmod 751 big
         find . -exec touch -h -d 2020-02-02 {} +",
    );
    let list = |folder| host.shell(&format!("cd {folder}; {LIST}"));
    host.rekindle("cp tree vm:/tmp").ok();
    assert_eq!(host.inside("vm", &format!("cd /tmp/tree; {LIST}")), list("tree"));
    host.rekindle("cp vm:tmp/tree back").ok();
    assert_eq!(list("back"), list("tree"));

    host.rekindle("cp vm:/tmp/tree -").stdout(File::create(host.path("tar")).unwrap()).ok();
    host.shell("mkdir unpacked; tar -C unpacked -xpf tar; tar -C tree -cf tar .");
    assert_eq!(list("unpacked/tree"), list("tree"));
    host.rekindle("cp - vm:/home").stdin(File::open(host.path("tar")).unwrap()).ok();
    assert_eq!(host.inside("vm", "cat '/home/sub/file 7'"), "7\n");

    // A link is the guest's, and a file of the host is replaced only on request.
    host.rekindle("cp -L vm:/tmp/tree/link users").ok();
    assert!(host.shell("cat users").contains("app:x:1000"));
    host.rekindle("cp vm:/etc/inittab users").run().refuses(1, &["users", "--overwrite"]);
    host.rekindle("cp users vm:/etc/inittab").ok();
    host.rekindle("cp vm:/seeded/sub/file users --overwrite").ok();
    assert_eq!(host.shell("cat users"), "seed\n");

    let before = host.shell("ls -A");
    host.rekindle("cp vm:/absent out").run().refuses(1, &["vm", "/absent", "No such file"]);
    host.rekindle("cp vm:/etc absent/out").run().refuses(1, &["absent/out", "No such file"]);
    host.rekindle("cp absent vm:/tmp").run().refuses(1, &["absent", "No such file"]);
    host.rekindle("cp tree/big vm:/absent/big").run().refuses(1, &["/absent/big", "No such file"]);
    host.inside("vm", "mount -t tmpfs -o size=1m small /home");
    host.rekindle("cp tree/big vm:/home").run().refuses(1, &["big", "No space left"]);
    assert_eq!((host.shell("ls -A"), host.inside("vm", "ls -A /home")), (before, String::new()));
}
