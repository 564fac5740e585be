//! Network namespaces of a test's own.

use crate::Cmd;

/// Moves this thread, and all that it starts, to a network of its own.
#[expect(unsafe_code)]
pub fn isolate_network() {
    // SAFETY: What is unsafe is to unshare descriptors, and this does not.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }
        .expect("this needs root");
}

/// The host is 192.0.2.1 on `tap0`, in a network that reaches nothing else.
pub fn make_tap() {
    isolate_network();
    for command in [
        "tuntap add tap0 mode tap",
        "address add 192.0.2.1/24 dev tap0",
        "link set tap0 up",
        "link set lo up",
    ] {
        Cmd::new("ip").args(command.split(' ')).ok();
    }
}
