//! Puts service patches into the guest's processes, as the monitor orders through the guest's module.
//!
//! It keeps nothing that it could not find out again: a process's own memory says what it has.

mod fleet;
mod injection;
mod process;
mod stopped;
mod system;

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek, Write};
use std::process::ExitCode;
use std::time::Duration;

use rekindle_patch::Patch;
use rekindle_patch::orders::{self, Order, Report};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use crate::fleet::Fleet;

const DEVICE: &str = "/dev/rekindle";
const USAGE: &str = "usage: rekindle-patcher               follow the monitor's orders
       rekindle-patcher apply FILE    try an unsigned patch here, once
       rekindle-patcher revert FILE";
/// A process that starts by `exec` runs unpatched until the next look.
const SHORTEST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(5);
/// Between those, a rest is so many times the processor time of the look before it.
const REST_PER_LOOK: u32 = 200;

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

fn once(path: &std::path::Path, is_wanted: bool) -> io::Result<()> {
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
    let report = Fleet::default().carry_out(&Order { id, generation: 0, is_wanted, patch });
    println!("{} processes have it", report.processes);
    report.error.map_or(Ok(()), |why| Err(io::Error::other(why)))
}

fn serve() -> io::Result<()> {
    let mut device = File::options().read(true).write(true).open(DEVICE)?;
    let mut fleets = HashMap::<_, (Fleet, Option<Report>)>::new();
    loop {
        let mut orders = read_orders(&mut device)?;
        // What goes may make room for what comes.
        orders.sort_by_key(|order| order.is_wanted);
        fleets.retain(|key, _| orders.iter().any(|order| order.generation == *key));
        loop {
            let began = processor_time();
            let mut is_routine = true;
            for order in &orders {
                let (fleet, last) = fleets.entry(order.generation).or_default();
                let report = fleet.carry_out(order);
                if last.as_ref() != Some(&report) {
                    device.write_all(&report.to_bytes())?;
                    (*last, is_routine) = (Some(report), false);
                }
            }
            let look = if is_routine { processor_time() - began } else { Duration::ZERO };
            let rest = (look * REST_PER_LOOK).clamp(SHORTEST_REST, LONGEST_REST);
            let timeout = Timespec::try_from(rest).ok().filter(|_| !orders.is_empty());
            match poll(&mut [PollFd::new(&device, PollFlags::IN)], timeout.as_ref()) {
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                changed => break changed.map(drop)?,
            }
        }
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn read_orders(device: &mut File) -> io::Result<Vec<Order>> {
    loop {
        let mut bytes = Vec::new();
        device.rewind()?;
        match Read::by_ref(device).take(u64::MAX).read_to_end(&mut bytes) {
            Err(why) if why.kind() == io::ErrorKind::StaleNetworkFileHandle => {}
            read => return read.and_then(|_| orders::decode(&bytes).map_err(io::Error::other)),
        }
    }
}
