//! Firecracker's flags, and a few of our own.
//!
//! They are a table and not `clap`'s, whose setting up would take a tenth of the monitor's start.

use std::ffi::OsString;
use std::fmt::{Display, Write};
use std::path::PathBuf;
use std::str::FromStr;

use lexopt::{Arg, Parser};
use rekindle_vmm::api::http::DEFAULT_BODY_LIMIT;
use rekindle_vmm::error::{Context, Error};
use rekindle_vmm::log;

/// Where a jailed monitor looks for the daemon, since the jailer clears the environment.
const SOCKET_IN_JAIL: &str = "/rekindle.sock";
const SOCKET_VARIABLE: &str = "REKINDLE_DAEMON_SOCKET";

/// A name, what its value is if it takes one, and its help.
type Flag = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const SECTIONS: [(&str, &[Flag]); 4] = [
    ("Options", &[
        ("api-sock", "PATH", "Where to serve the REST API [default: /run/firecracker.socket]"),
        ("id", "ID", "The VM's name: up to 64 letters, digits and hyphens [default: anonymous-instance]"),
        ("config-file", "PATH", "Start at once, from this JSON file"),
        ("no-api", "", "Serve no API"),
        ("http-api-max-payload-size", "BYTES", "The largest body of a request [default: 51200]"),
        ("metadata", "PATH", "A JSON file for the metadata service"),
        ("mmds-size-limit", "BYTES", "The most metadata [default: the largest body of a request]"),
        ("enable-pci", "", "Put the virtio devices on a PCI bus, where they can be added and removed while the VM runs"),
        ("boot-timer", "", "Log the time at which the guest says that it has booted"),
        ("version", "", "Print the version"),
        ("snapshot-version", "", "Print the format version of the snapshots that this monitor takes"),
        ("describe-snapshot", "PATH", "Check a snapshot's state file, and print its format version"),
        ("daemon-socket", "PATH", "The socket of `rekindle daemon`, for verified drives; @NAME is an abstract socket [env: REKINDLE_DAEMON_SOCKET]"),
        ("lossless-console", "", "Hold the guest up while nobody reads its console, in place of dropping output"),
        ("help", "", "Print help"),
    ]),
    ("Log and metrics", &[
        ("log-path", "PATH", "A file or FIFO for the log [default: standard error]"),
        ("level", "LEVEL", "Off, Error, Warning, Info, Debug or Trace [default: Info]"),
        ("module", "MODULE", "Log only from modules whose path starts with this"),
        ("show-level", "", "Put the level in each line"),
        ("show-log-origin", "", "Put the source file and line in each line"),
        ("metrics-path", "PATH", "A file or FIFO for the metrics"),
    ]),
    ("Sandbox", &[
        ("no-seccomp", "", "Filter no system calls"),
        ("seccomp-filter", "PATH", "Also apply these filters, from Firecracker's seccompiler-bin"),
        ("no-landlock", "", "Do not use Landlock"),
        ("allow-path", "PATH", "Open files only below these paths; may be repeated"),
    ]),
    ("Set by Firecracker's jailer", &[
        ("start-time-us", "MICROSECONDS", "The monotonic clock when it started"),
        ("start-time-cpu-us", "MICROSECONDS", "This process's processor time then"),
        ("parent-cpu-time-us", "MICROSECONDS", "The processor time that it has used"),
    ]),
];
const CONFLICTS: [(&str, &str); 2] =
    [("no-seccomp", "seccomp-filter"), ("no-landlock", "allow-path")];

pub struct Args {
    pub api_sock: PathBuf,
    pub id: String,
    pub config_file: Option<PathBuf>,
    pub no_api: bool,
    pub http_api_max_payload_size: usize,
    pub metadata: Option<PathBuf>,
    pub mmds_size_limit: Option<usize>,
    pub enable_pci: bool,
    pub boot_timer: bool,
    pub version: bool,
    pub snapshot_version: bool,
    pub describe_snapshot: Option<PathBuf>,
    daemon_socket: Option<PathBuf>,
    pub lossless_console: bool,

    log_path: Option<PathBuf>,
    level: Option<String>,
    module: Option<String>,
    show_level: bool,
    show_log_origin: bool,
    pub metrics_path: Option<PathBuf>,

    pub no_seccomp: bool,
    pub seccomp_filter: Option<PathBuf>,
    pub no_landlock: bool,
    pub allow_path: Vec<PathBuf>,

    pub start_time_us: Option<u64>,
    pub start_time_cpu_us: Option<u64>,
    pub parent_cpu_time_us: Option<u64>,
}

pub fn help() -> String {
    let mut text = "Runs one microVM, whose drives can verify and heal themselves\n\n\
        Usage: rekindle-vmm [OPTIONS]\n"
        .to_owned();
    for (heading, flags) in SECTIONS {
        let _ = writeln!(text, "\n{heading}:");
        for (name, value, help) in flags {
            let value = if value.is_empty() { String::new() } else { format!(" <{value}>") };
            let _ = writeln!(text, "      --{name}{value}\n          {help}");
        }
    }
    text
}

fn find_flag(name: &str) -> Option<&'static Flag> {
    SECTIONS.iter().flat_map(|section| section.1).find(|flag| flag.0 == name)
}

/// The flags of the command line, each with its value if it takes one.
struct Given(Vec<(&'static str, OsString)>);

impl Given {
    fn read() -> Result<Self, lexopt::Error> {
        let mut given = Self(Vec::new());
        let mut parser = Parser::from_env();
        while let Some(argument) = parser.next()? {
            let flag = match argument {
                Arg::Long(name) => find_flag(name),
                Arg::Short('h') => find_flag("help"),
                _ => None,
            };
            let &(name, kind, _) = flag.ok_or_else(|| argument.unexpected())?;
            if given.has(name) && name != "allow-path" {
                return Err(format!("--{name} is given twice").into());
            }
            let value = match parser.optional_value() {
                Some(_) if kind.is_empty() => Err(format!("--{name} takes no value"))?,
                None if kind.is_empty() => Some(OsString::new()),
                Some(value) => Some(value),
                None => parser.raw_args()?.next_if(|it| !it.as_encoded_bytes().starts_with(b"--")),
            };
            let value = value.filter(|value| kind != "PATH" || !value.is_empty());
            given.0.push((name, value.ok_or_else(|| format!("--{name} needs its {kind}"))?));
        }
        Ok(given)
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = &OsString> {
        debug_assert!(find_flag(name).is_some(), "there is no flag {name}");
        self.0.iter().filter(move |it| it.0 == name).map(|it| &it.1)
    }

    fn has(&self, name: &'static str) -> bool {
        self.values(name).next().is_some()
    }

    fn path(&self, name: &'static str) -> Option<PathBuf> {
        self.values(name).next().map(PathBuf::from)
    }

    fn parsed<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Option<T>, Error> {
        let Some(value) = self.values(name).next() else { return Ok(None) };
        let text = value.to_str().context(format_args!("--{name} is not in UTF-8"))?;
        text.parse().map(Some).context(format_args!("--{name} {text}"))
    }

    fn check(&self) -> Result<(), Error> {
        if let Some((one, other)) = CONFLICTS.iter().find(|it| self.has(it.0) && self.has(it.1)) {
            return Err(Error::new(format!("--{one} cannot be used with --{other}")));
        }
        if self.has("no-api") && !self.has("config-file") {
            return Err(Error::new("--no-api needs --config-file"));
        }
        Ok(())
    }
}

fn instance_id(id: String) -> Result<String, Error> {
    let allowed = |c: char| c.is_alphanumeric() || c == '-';
    if (1..=64).contains(&id.len()) && id.chars().all(allowed) {
        Ok(id)
    } else {
        Err(Error::new(format!("--id {id}: it must be 1 to 64 letters, digits and hyphens")))
    }
}

impl Args {
    /// `None` if the command line asks for help.
    pub fn parse() -> Result<Option<Self>, Error> {
        let given = Given::read().map_err(|error| Error::new(error.to_string()))?;
        if given.has("help") {
            return Ok(None);
        }
        given.check()?;
        let body_limit = given.parsed("http-api-max-payload-size")?;
        Ok(Some(Self {
            api_sock: given.path("api-sock").unwrap_or_else(|| "/run/firecracker.socket".into()),
            id: instance_id(given.parsed("id")?.unwrap_or_else(|| "anonymous-instance".into()))?,
            config_file: given.path("config-file"),
            no_api: given.has("no-api"),
            http_api_max_payload_size: body_limit.unwrap_or(DEFAULT_BODY_LIMIT),
            metadata: given.path("metadata"),
            mmds_size_limit: given.parsed("mmds-size-limit")?,
            enable_pci: given.has("enable-pci"),
            boot_timer: given.has("boot-timer"),
            version: given.has("version"),
            snapshot_version: given.has("snapshot-version"),
            describe_snapshot: given.path("describe-snapshot"),
            daemon_socket: given.path("daemon-socket"),
            lossless_console: given.has("lossless-console"),
            log_path: given.path("log-path"),
            level: given.parsed("level")?,
            module: given.parsed("module")?,
            show_level: given.has("show-level"),
            show_log_origin: given.has("show-log-origin"),
            metrics_path: given.path("metrics-path"),
            no_seccomp: given.has("no-seccomp"),
            seccomp_filter: given.path("seccomp-filter"),
            no_landlock: given.has("no-landlock"),
            allow_path: given.values("allow-path").map(PathBuf::from).collect(),
            start_time_us: given.parsed("start-time-us")?,
            start_time_cpu_us: given.parsed("start-time-cpu-us")?,
            parent_cpu_time_us: given.parsed("parent-cpu-time-us")?,
        }))
    }

    pub fn log_settings(&self) -> Result<log::Settings, String> {
        Ok(log::Settings {
            log_path: self.log_path.clone(),
            level: self.level.clone().map(log::Level::try_from).transpose()?,
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        })
    }

    pub fn daemon_socket(&self) -> PathBuf {
        let inherited = || std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
        let in_jail = || self.parent_cpu_time_us.map(|_| SOCKET_IN_JAIL.into());
        let given = self.daemon_socket.clone().or_else(|| inherited().map(PathBuf::from));
        given.or_else(in_jail).unwrap_or_else(rekindle_disk::config::default_socket)
    }
}
