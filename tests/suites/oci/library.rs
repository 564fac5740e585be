//! Drives guests through the sandbox library alone.

use std::fs::{self, File};
use std::io::Write;

use rekindle_e2e::{World, binary, guest, wait_until};
use rekindle_sandbox::{
    DaemonConfig, DaemonHandle, Exit, Installation, ProgramExit, Sandbox, SandboxConfig, Streams,
};

use crate::fixture::{AS_ROOT, Fixture};

pub fn one_process_holds_two_sandboxes(fixture: &Fixture) {
    let host = World::new();
    let daemon = DaemonHandle::start_private(&DaemonConfig {
        state_dir: Some(host.state.clone()),
        origins: vec![fixture.path("repo").display().to_string()],
        trust: Some(vec![fixture.path("key.pub").into()]),
        ..DaemonConfig::default()
    });
    let daemon = daemon.unwrap();
    let start = |name: &str, script: &str| {
        let mut config = SandboxConfig::new(AS_ROOT.parse().unwrap());
        let guest_dirs = vec![fixture.path("guest")];
        config.installation = Installation { monitor: binary("rekindle-vmm"), guest_dirs };
        config.program.arguments = ["sh", "-c", script].map(String::from).into();
        config.patches = Some(Vec::new());
        config.api_socket = Some(host.path(&format!("{name}.sock")));
        let output = File::create(host.path(name)).unwrap();
        let streams = Streams::without_input(move |_, data| (&output).write_all(data));
        Sandbox::start(&daemon, config, streams)
    };
    let output = |name| fs::read_to_string(host.path(name)).unwrap();
    assert!(start("bad", "true\0user=x").err().unwrap().message.contains("NUL"));

    // A VM outlives the thread that has started it, and the caller's handle of its daemon.
    let start_idle = || start("idle", "echo up; sleep 1d").unwrap();
    let idle = std::thread::scope(|scope| scope.spawn(start_idle).join().unwrap());
    let brief = start("brief", "echo done; exit 7").unwrap();
    drop(daemon);

    let ended = ProgramExit { status: 7, error: None, is_flushed: true, was_killed: false };
    assert_eq!(brief.wait().unwrap(), Exit::Program(ended));
    assert_eq!(output("brief"), "done\n");
    assert_eq!(brief.release().to_string(), format!("{AS_ROOT}:1"));
    assert!(brief.api().patches().unwrap_err().message.contains("no monitor answers"));
    drop(brief);

    wait_until("the idle guest's output", guest::LIMIT, || {
        assert_eq!(idle.try_wait().unwrap(), None);
        output("idle") == "up\n"
    });
    let api = idle.api();
    assert!(api.patches().unwrap().patches.is_empty());
    let absent =
        rekindle_sandbox::RevertBody { name: "absent".parse().unwrap(), skip_unfit: false };
    let refusal = api.revert_patch(&absent).unwrap_err();
    assert!(refusal.message.contains("absent"), "{refusal}");
    idle.terminate();
    assert_eq!(idle.wait().unwrap(), Exit::Monitor(143));
}
