//! Both kinds of patch on the default kernel, with one vCPU and no load.

use rekindle_e2e::lab::Guest;
use serde_json::json;

use crate::Fixture;

pub fn the_kernel_and_nginx_are_patched_and_reverted(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut guest = Guest::launch(&host, "vm");
    guest.put("/rekindle/patching", json!({}));
    guest.boot(Guest::source(lab, "small", ""), 1, false);
    guest.run("insmod /rekindle.ko");
    guest.start_agent();
    guest.start_nginx();

    for (name, probe, patched) in
        [("small-fix", "probe kernel", "100"), ("nginx-fix", "probe nginx", "001")]
    {
        assert_eq!(guest.run(probe), "000");
        guest.patch("apply", name);
        assert_eq!(guest.patches(), [format!("{name}:1 applied")]);
        assert_eq!(guest.run(probe), patched);
        guest.patch("revert", name);
        assert_eq!(guest.run(probe), "000");
    }
}
