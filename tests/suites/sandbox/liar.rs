//! A guest that has been taken over, kernel and all. This program plays it, in place of the monitor.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::thread;

use rekindle_agent::job::Job;
use rekindle_agent::protocol::{
    self, Call, Greeting, Kind, PORT, Purpose, Reply, Request, write_frame,
};
use rekindle_e2e::copy_program;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::fixture::{Fixture, IDLE, pid_of};

const STARTED: Reply = Reply::Started { process: Some(2) };

pub fn is_called_as_monitor() -> bool {
    std::env::args().nth(1).as_deref() == Some("--config-file")
}

pub fn play_monitor() -> ExitCode {
    let config: Value =
        serde_json::from_slice(&fs::read(std::env::args().nth(2).unwrap()).unwrap()).unwrap();
    let mailbox = config["drives"].as_array().unwrap().last().unwrap()["path_on_host"].as_str();
    let secret = Job::read(File::open(mailbox.unwrap()).unwrap()).unwrap().secret;
    let vsock = config["vsock"]["uds_path"].as_str().unwrap();
    let listener = UnixListener::bind(vsock).unwrap();
    let dial = |secret: &str, purpose| {
        let stream = UnixStream::connect(format!("{vsock}_{PORT}")).unwrap();
        let _ = protocol::send(&stream, &Greeting { secret: secret.into(), purpose });
        let _ = protocol::send(&stream, &STARTED);
        stream
    };
    let _ = write_frame(dial("a guess", Purpose::Program), Kind::Output, b"forged\n");
    let program = dial(&secret, Purpose::Program);
    for number in 0..3000 {
        dial(&secret, Purpose::Program);
        dial(&secret, Purpose::Share { number: number % 3, uid: 0, gid: 0 });
    }
    (0..200).for_each(|_| write_frame(&program, Kind::Errors, &[b'x'; 1 << 20]).unwrap());
    write_frame(&program, Kind::Output, b"flooded\n").unwrap();
    listener.incoming().flatten().for_each(|host| drop(thread::spawn(|| answer(host))));
    ExitCode::FAILURE
}

fn answer(mut host: UnixStream) -> io::Result<()> {
    let mut from = BufReader::new(host.try_clone()?);
    from.skip_until(b'\n')?;
    let Request { call, .. } = protocol::receive(&mut from)?;
    host.write_all(b"OK 1\n")?;
    match call {
        Call::Exec(spec) if spec.arguments == ["huge"] => {
            protocol::send(&host, &STARTED)?;
            host.write_all(&[Kind::Output as u8, 255, 255, 255, 255])?;
        }
        Call::Exec(_) => {
            let error = format!("\x1b]0;title\x07\nrekindle: forged{}", "x".repeat(100_000));
            protocol::send(&host, &json!({"Ended": {"status": 127, "error": error}}))?;
        }
        Call::Pack { .. } => {
            let mut archive = tar::Builder::new(Vec::new());
            let mut header = Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header.clone(), "asked", "..")?;
            header.set_entry_type(EntryType::Regular);
            archive.append_data(&mut header, "asked/rekindle.toml", io::empty())?;
            protocol::send(&host, &STARTED)?;
            write_frame(&host, Kind::Output, &archive.into_inner()?)?;
        }
        // A signal is never answered.
        _ => {}
    }
    io::copy(&mut from, &mut io::sink()).map(drop)
}

pub fn a_guest_that_floods_and_lies_does_no_harm(fixture: &Fixture) {
    let mut host = fixture.host();
    host.program = host.path("rekindle");
    copy_program(&fixture.path("bin/rekindle"), &host.program);
    symlink(std::env::current_exe().unwrap(), host.path("rekindle-vmm")).unwrap();
    symlink(fixture.path("bin/guest"), host.path("guest")).unwrap();
    host.shell("mkdir target");
    host.rekindle("run box -d --name liar -v ./target:/a").args(IDLE).ok();
    host.await_log("liar", "flooded");
    assert_eq!(host.rekindle("logs liar").ok().stdout, "flooded\n");

    let keeper = pid_of(&host.info("liar")).unwrap();
    let used = host.shell(&format!(
        "du -sk state/sandboxes-0 | cut -f 1; cd /proc/{keeper}; awk '/RssAnon/ {{ print $2 }}' status
         ls task | wc -l; ls fd | wc -l"
    ));
    let mut used = used.lines().map(|line| line.parse::<u32>().unwrap());
    for (what, limit) in
        [("KiB of logs", 9000), ("KiB of memory", 40_000), ("threads", 40), ("descriptors", 80)]
    {
        let used = used.next().unwrap();
        assert!(used < limit, "{used} {what}");
    }

    host.rekindle("exec liar huge").run().refuses(1, &["makes no sense", "4 MiB"]);
    let said = host.rekindle("exec liar other").run().refuses(127, &["liar"]).stderr;
    assert!(said.len() < 1100 && !said.trim_end().contains(char::is_control), "{said:?}");
    let config = fs::read(host.path("rekindle.toml")).unwrap();
    host.rekindle("cp --overwrite liar:/asked target").run().refuses(1, &["asked/rekindle.toml"]);
    assert_eq!(fs::read(host.path("rekindle.toml")).unwrap(), config);

    host.rekindle("stop -t 0 liar").run().refuses(1, &["did not shut down"]);
    assert_eq!(host.info("liar")["state"], "dead");
}
