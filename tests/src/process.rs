//! Runs programs with a time limit, and ends them and their children when they are dropped.
//!
//! Output goes to files, so a program never blocks on it, and a test can read it at any time.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use rustix::process::{Pid, Signal, kill_process};

/// Generous: it is there to turn a hang into a failure, even on a busy machine.
const DEFAULT_LIMIT: Duration = Duration::from_secs(120);

/// How the variables start that a test must not inherit.
const SETTINGS: [&str; 6] =
    ["curl_ca_", "notify_socket", "registry_auth_", "rekindle_", "aws_", "docker_"];

/// What a line of progress says before its figures.
const PROGRESS: [&str; 8] = [
    "checking",
    "exporting",
    "healing",
    "making the file system",
    "packing",
    "storing",
    "unpacking",
    "waiting for an origin",
];

pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// One of our programs, built with the same profile as the caller.
pub fn binary(name: &str) -> PathBuf {
    let caller = env::current_exe().unwrap();
    let found = caller.ancestors().skip(1).take(2).map(|at| at.join(name)).find(|at| at.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run this through ./dev"))
}

/// Copies a program that a test is about to run. Were this process to write it, another test's child
/// could inherit the descriptor for a moment, and the program would then refuse to start.
pub fn copy_program(from: &Path, to: &Path) {
    Cmd::new("install").args([from, to]).ok();
}

/// Polls until `done`, and panics with `what` after `limit`.
#[track_caller]
pub fn wait_until(what: &str, limit: Duration, mut done: impl FnMut() -> bool) {
    assert!(poll(limit, || done().then_some(())).is_some(), "waited {limit:?} for {what}");
}

fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let late = start.elapsed() > limit;
        match attempt() {
            None if !late => thread::sleep(Duration::from_millis(5)),
            result => return result,
        }
    }
}

#[must_use]
pub struct Cmd {
    command: Command,
    limit: Duration,
    stdout: Option<Stdio>,
}

impl Cmd {
    /// Any program. It gets no input, no proxy, and none of the user's settings or credentials.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            let lower = name.to_string_lossy().to_lowercase();
            if lower.ends_with("_proxy") || SETTINGS.iter().any(|it| lower.starts_with(it)) {
                command.env_remove(name);
            }
        }
        command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("LC_ALL", "C.UTF-8").stdin(Stdio::null());
        Self { command, limit: DEFAULT_LIMIT, stdout: None }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// A flag and its value.
    pub fn flag(self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(flag).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn current_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.command.current_dir(folder);
        self
    }

    pub fn stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.command.stdin(input);
        self
    }

    /// In place of the file that [`Process::stdout`] reads.
    pub fn stdout(self, output: impl Into<Stdio>) -> Self {
        Self { stdout: Some(output.into()), ..self }
    }

    /// How long each wait on the process may take.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// The same command, as the last arguments of `wrapper`, such as `time` or `setpriv`.
    pub fn under(self, wrapper: Self) -> Self {
        let mut outer = wrapper.arg(self.command.get_program()).args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => outer.command.env(name, value),
                None => outer.command.env_remove(name),
            };
        }
        if let Some(folder) = self.command.get_current_dir() {
            outer.command.current_dir(folder);
        }
        outer.limit(self.limit)
    }

    #[track_caller]
    pub fn spawn(mut self) -> Process {
        let words = [self.command.get_program()].into_iter().chain(self.command.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.command
            .stdout(self.stdout.unwrap_or(stdout.try_clone().unwrap().into()))
            .stderr(stderr.try_clone().unwrap());
        match self.command.spawn() {
            Ok(child) => Process { child, line, stdout, stderr, limit: self.limit },
            Err(why) => panic!("cannot run `{line}`: {why}"),
        }
    }

    /// Runs it to its end, whatever its exit status.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().wait()
    }

    /// Runs it to its end, which must be a success.
    #[track_caller]
    pub fn ok(self) -> Output {
        self.run().exits(0)
    }
}

pub struct Process {
    child: Child,
    line: String,
    stdout: File,
    stderr: File,
    limit: Duration,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for a whole line of standard output that holds `marker`, and returns what follows it.
    #[track_caller]
    pub fn wait_for_line(&mut self, marker: &str) -> String {
        let found = poll(self.limit, || {
            let ended = !self.is_running();
            let stdout = self.stdout();
            let rest = stdout.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'));
            let rest = rest.map(|(rest, _)| rest.trim_end().to_owned());
            (ended || rest.is_some()).then_some(rest)
        });
        match found.flatten() {
            Some(rest) => rest,
            None => panic!("no line with {marker:?} from {}", self.kill()),
        }
    }

    /// Waits for its end. A panic in it is a panic here.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let Some(status) = poll(self.limit, || self.child.try_wait().unwrap()) else {
            panic!("still running after {:?}: {}", { self.limit }, self.kill());
        };
        let output = self.output(status);
        assert!(!output.stderr.contains("panicked at"), "{output}");
        output
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been reaped, its id may be another's.
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// `kill -9`, for it and all that it started.
    pub fn kill(&mut self) -> Output {
        if self.is_running() {
            for pid in family(Pid::from_child(&self.child)) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        let status = self.child.wait().unwrap();
        self.output(status)
    }

    fn output(&self, status: ExitStatus) -> Output {
        Output { line: self.line.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let was_running = self.is_running();
        let output = self.kill();
        if thread::panicking() && (was_running || !output.status.success()) {
            eprintln!("ended {output}");
        }
    }
}

/// For a build in which a panic aborts, so that no [`Process`] is dropped.
pub fn kill_descendants_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        for pid in family(rustix::process::getpid()).into_iter().skip(1) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }));
}

/// `root` and its descendants, parents first.
fn family(root: Pid) -> Vec<Pid> {
    let parent_and_child = |entry: fs::DirEntry| {
        let child = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some((Pid::from_raw(parent)?, child))
    };
    let all: Vec<_> =
        fs::read_dir("/proc").unwrap().flatten().filter_map(parent_and_child).collect();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&member) = family.get(next) {
        family.extend(all.iter().filter(|(parent, _)| *parent == member).map(|(_, child)| child));
        next += 1;
    }
    family
}

fn text(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub struct Output {
    line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self}");
        self
    }

    /// It exited with `code`, and said why in one line, which holds all of `words`. Only lines of
    /// progress may come before that.
    #[track_caller]
    pub fn refuses(self, code: i32, words: &[&str]) -> Self {
        let is_progress = |line: &&str| PROGRESS.contains(&line.split(':').next().unwrap());
        let lines: Vec<_> = self.stderr.lines().skip_while(is_progress).collect();
        assert_eq!(lines.len(), 1, "not one line from {self}");
        for word in words {
            assert!(lines[0].contains(word), "no {word:?} from {self}");
        }
        self.exits(code)
    }

    /// The one record that a monitor logs of its VM's start.
    #[track_caller]
    pub fn start_record(&self) -> serde_json::Value {
        let records = self.stderr.lines().filter_map(|line| line.split_once("start record: "));
        let [(_, record)] = records.collect::<Vec<_>>()[..] else { panic!("not one from {self}") };
        serde_json::from_str(record).unwrap()
    }

    /// Standard output, which must be one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(why) => panic!("{why} in the output of {self}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "`{}` ({})", self.line, self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let lines: Vec<_> = text.lines().collect();
            for line in &lines[lines.len().saturating_sub(60)..] {
                writeln!(f, "  {name}| {line}")?;
            }
        }
        Ok(())
    }
}
