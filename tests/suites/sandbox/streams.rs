//! A command's input, output, terminal and signals.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rekindle_e2e::{Cmd, guest, wait_until};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::fixture::Fixture;

pub fn bytes_pass_unchanged_and_apart(fixture: &Fixture) {
    let host = fixture.host();
    let mut random = fastrand::Rng::with_seed(1);
    let data = Vec::from_iter((0..3_000_000).map(|_| random.u8(..)));
    fs::write(host.path("in"), &data).unwrap();
    let redirected = Cmd::new("sh").args(["-c", r#"exec "$0" "$@" <in >out 2>errors"#]);
    let script = r#"tee /dev/stderr; printf '%s ' "$(id)" "$PWD" "$HOME" "$A"; exit 42"#;
    let run = host.rekindle("run -i -u app -w /tmp -e A=b box sh -c").arg(script);
    run.under(redirected).run().exits(42);
    let who = b"uid=1000(app) gid=100 groups=100 /tmp /home/app b ";
    assert!(fs::read(host.path("out")).unwrap() == [&data[..], who].concat());
    assert!(fs::read(host.path("errors")).unwrap() == data);
    assert!(host.vms().is_empty());

    // Without -i it gets no input, and a reader that leaves ends it.
    let piped = Cmd::new("bash").args(["-o", "pipefail", "-c", r#""$0" "$@" <in | head -n 2"#]);
    let run = host.rekindle("run box -- sh -c").arg("wc -c; exec yes");
    assert_eq!(run.under(piped).run().exits(141).stdout, "0\ny\n");
}

pub fn an_image_needs_nothing_but_its_program(fixture: &Fixture) {
    let host = fixture.host();
    let script = "for name in localhost $(hostname); do ping -c 1 $name | head -n 1; done
        ls -d /dev/null /proc/self /sys/kernel /work; touch /new";
    let run = host.rekindle("run bare --read-only --name solo -w /work -- /busybox sh -c");
    let output = run.arg(script).run().exits(1);
    let names = "PING localhost (127.0.0.1): 56 data bytes\nPING solo (127.0.1.1): 56 data bytes\n";
    assert_eq!(output.stdout, format!("{names}/dev/null\n/proc/self\n/sys/kernel\n/work\n"));
    assert_eq!(output.stderr, "touch: /new: Read-only file system\n");

    // A kernel without vsock still runs a program, unless more is asked of it.
    let plain = "console=ttyS0 loglevel=0 reboot=k panic=-1 initcall_blacklist=virtio_vsock_init";
    let run = |flags| {
        host.rekindle(flags).flag("--cmdline", plain).args(["sh", "-c", "echo a >&2; exit 3"])
    };
    assert_eq!(run("run box").run().exits(3).stdout, "a\n");
    run("run box -d").run().refuses(125, &["CONFIG_VIRTIO_VSOCKETS"]);
}

/// The user's end of a terminal.
struct Window {
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    slave: OwnedFd,
}

impl Window {
    fn new() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let window = Self { keyboard, screen: Arc::default(), slave };
        let (mut master, screen) = (window.keyboard.try_clone().unwrap(), window.screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 256];
            while let Ok(count @ 1..) = master.read(&mut buffer) {
                screen.lock().unwrap().extend(&buffer[..count]);
            }
        });
        window
    }

    fn show(&self, command: Cmd) -> Cmd {
        let command = command.under(Cmd::new("setsid").arg("--ctty"));
        command.stdin(self.slave.try_clone().unwrap()).stdout(self.slave.try_clone().unwrap())
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.keyboard, size).unwrap();
    }

    #[track_caller]
    fn expect(&self, text: &str) {
        let screen = || String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        wait_until(text, guest::LIMIT / 8, || screen().contains(text));
        self.screen.lock().unwrap().clear();
    }
}

pub fn a_terminal_follows_its_window_and_signals_arrive(fixture: &Fixture) {
    const SCRIPT: &str = r#"trap 'stty size' WINCH; trap 'echo interrupted' INT; trap 'exit 9' USR1
        echo "$(stty size) $TERM"; read -r word; echo "got $word"; while :; do sleep 0.2 || :; done"#;
    let host = fixture.host();
    let mut window = Window::new();
    let modes = |window: &Window| format!("{:?}", termios::tcgetattr(&window.slave).unwrap());
    let before = modes(&window);
    let play = |window: &mut Window, words| {
        window.resize(30, 100);
        let process = window.show(host.rekindle(words).args(["sh", "-c", SCRIPT])).spawn();
        window.expect("30 100 xterm\r\n");
        wait_until("a raw terminal", guest::LIMIT / 8, || modes(window) != before);
        window.keyboard.write_all(b"wordx\x7f\r").unwrap();
        window.expect("got word\r\n");
        window.resize(41, 132);
        window.expect("41 132\r\n");
        window.keyboard.write_all(b"\x03").unwrap();
        window.expect("interrupted\r\n");
        process
    };
    let mut run = play(&mut window, "run -it --name shell box");
    let mut second = Window::new();
    let mut exec = play(&mut second, "exec -it shell");
    for (process, window) in [(&mut exec, &second), (&mut run, &window)] {
        process.signal(Signal::USR1);
        process.wait().exits(9);
        assert_eq!(modes(window), before);
    }

    // Ctrl-C goes to the whole group of a command in the foreground, and must not end the monitor.
    let script = "trap 'echo goodbye; exit 5' INT; echo ready; while :; do sleep 0.2; done";
    let run = host.rekindle("run box -i -- sh -c").arg(script);
    let mut window = Window::new();
    let mut run = window.show(run).spawn();
    window.expect("ready");
    window.keyboard.write_all(b"\x03").unwrap();
    window.expect("goodbye");
    run.wait().exits(5);
}
