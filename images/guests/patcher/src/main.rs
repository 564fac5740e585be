//! The guest's agent for service patches, as a program.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;
use std::process::ExitCode;

use rekindle_patch::Patch;
use rekindle_patch::orders::Order;
use rekindle_patcher::Fleet;

/// In an attested guest it is the witness's folder.
const DEVICE: &str = "/dev/rekindle";
const USAGE: &str = "usage: rekindle-patcher               follow the monitor's orders
       rekindle-patcher apply FILE    try an unsigned patch here, once
       rekindle-patcher revert FILE";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [] => serve()
            .map_err(|why| format!("{DEVICE}: {why}; is the module loaded, and patching on?")),
        [verb, file] if verb == "apply" || verb == "revert" => {
            once(file.as_ref(), verb == "apply").map_err(|why| format!("{}: {why}", file.display()))
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |why| {
            eprintln!("rekindle-patcher: {why}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn is_attested() -> bool {
    Path::new(DEVICE).is_dir()
}

fn serve() -> io::Result<()> {
    if is_attested() {
        eprintln!("rekindle-patcher: this guest is attested, so its witness applies the patches");
        // If it ended, a service manager would start it again.
        loop {
            std::thread::park();
        }
    }
    rekindle_patcher::serve(File::options().read(true).write(true).open(DEVICE)?)
}

fn once(path: &Path, is_wanted: bool) -> io::Result<()> {
    if is_attested() {
        return Err(io::Error::other("an attested guest takes only signed patches, from its host"));
    }
    let bytes = fs::read(path)?;
    let patch = Patch::parse(&bytes).map_err(io::Error::other)?;
    if patch.is_for_kernel() {
        return Err(io::Error::other("it is for a kernel"));
    }
    // It only has to tell this file from others.
    let mut hasher = DefaultHasher::new();
    let mut id = [0; 32];
    bytes.hash(&mut hasher);
    id[..8].copy_from_slice(&hasher.finish().to_le_bytes());
    let order = Order { id, generation: 0, is_wanted, patch, replaces: None, is_preloaded: false };
    let report = Fleet::default().carry_out(&order);
    println!("{} processes have it", report.processes);
    report.error.map_or(Ok(()), |why| Err(io::Error::other(why)))
}
