//! `rekindle-vmm` runs one microVM, and takes Firecracker's flags, configuration file and API.
// A build for tests must get the harness's `main`, or it would start a monitor.
#![cfg_attr(not(test), no_main)]

mod args;

use std::ffi::c_int;
use std::io::{self, Write};

use rekindle_vmm::api::Api;
use rekindle_vmm::config::{self, ConfigFile};
use rekindle_vmm::error::{Context, Error};
use rekindle_vmm::main_loop::{MainLoop, Options};
use rekindle_vmm::{
    FIRECRACKER_VERSION, api, log, process, sandbox, signals, snapshot, terminal, threads,
};

use crate::args::Args;

/// Firecracker's exit statuses.
const BAD_CONFIGURATION: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

/// The C library calls it. See [`process::prepare`].
#[cfg_attr(not(test), expect(unsafe_code), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    let status = if process::prepare().is_ok() { run_and_report() } else { 1 };
    // Unlike a return, this flushes standard output.
    std::process::exit(status.into())
}

fn run_and_report() -> u8 {
    let args = match Args::parse() {
        Ok(Some(args)) => args,
        Ok(None) => {
            let _ = write!(io::stdout(), "{}", args::help());
            return 0;
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}; see --help", error.one_line());
            return BAD_ARGUMENTS;
        }
    };
    if args.version {
        let ours = env!("CARGO_PKG_VERSION");
        let _ = writeln!(io::stdout(), "Firecracker v{FIRECRACKER_VERSION}\nrekindle-vmm {ours}");
        return 0;
    }
    log::start(&args.id);
    threads::exit_on_panic();
    let (why, status) = match args.log_settings() {
        Err(why) => (format!("--level: {why}"), BAD_CONFIGURATION),
        Ok(log_settings) => {
            let outcome = log::configure(log_settings).and_then(|()| run(args));
            terminal::restore();
            let Err(error) = outcome else {
                log::to_file(format_args!("Firecracker exiting successfully. exit_code=0"));
                return 0;
            };
            (error.one_line(), error.exit_status())
        }
    };
    log::fatal(&why);
    log::to_file(format_args!("Firecracker exiting with error. exit_code={status}"));
    status
}

fn run(args: Args) -> Result<(), Error> {
    let described = args.describe_snapshot.as_deref().map(snapshot::describe).transpose()?;
    if let Some(version) =
        described.or(args.snapshot_version.then_some(rekindle_format::snapshot::VERSION))
    {
        return writeln!(io::stdout(), "v{version}.0.0").context("cannot print");
    }
    let options = Options {
        daemon_socket: args.daemon_socket(),
        enable_pci: args.enable_pci,
        boot_timer: args.boot_timer,
        lossless_console: args.lossless_console,
    };
    let body_limit = args.http_api_max_payload_size;
    let metadata_limit = args.mmds_size_limit.unwrap_or(body_limit);
    let main_loop = MainLoop::new(args.id, metadata_limit, options)?;
    let monitor = main_loop.monitor().clone();
    args.metrics_path.map_or(Ok(()), |path| monitor.metrics.open(&path))?;
    if let Some(path) = args.metadata {
        let document = config::parse_any(&config::read_file(&path)?).context(path.display())?;
        monitor.metadata.put(document).context(path.display())?;
    }
    let file = args.config_file.map(|path| config::read_file(&path).map(|json| (path, json)));
    let file = file.transpose()?;
    let filters = args.seccomp_filter.as_deref().map(sandbox::CustomFilters::read).transpose()?;

    rekindle_vmm::allow_extended_state();
    signals::catch()?;
    let seccomp = !args.no_seccomp;
    let landlock = !args.no_landlock;
    let listen = || api::listen(&args.api_sock, body_limit, main_loop.handle());
    let mut api = sandbox::enter(
        sandbox::Settings { seccomp, landlock },
        &args.allow_path,
        filters.unwrap_or_default(),
        || (!args.no_api).then(listen).transpose(),
    )?;
    let mut open_api = || api.iter_mut().for_each(Api::open);
    if file.is_none() {
        open_api();
    }
    signals::watch(monitor.clone())?;
    if let Some((path, json)) = file {
        let file = ConfigFile::parse(&json).context(path.display())?;
        // Firecracker's clients expect their first request to find the VM running. But the API
        // must not wait for an origin.
        if main_loop.handle().start_from(file).context(path.display())? {
            open_api();
        }
    }
    monitor.metrics.note_startup(
        args.start_time_us,
        args.start_time_cpu_us,
        args.parent_cpu_time_us,
    );
    let mut is_starting = true;
    main_loop.run(|| {
        open_api();
        if is_starting && monitor.phase().has_started() {
            is_starting = false;
            process::release_start_up_pages();
        }
    })
}
