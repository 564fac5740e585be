//! Puts service patches into the guest's processes, as the monitor orders through the guest's module.
//!
//! It keeps nothing that it could not find out again: a process's own memory says what it has.

mod bindings;
mod fleet;
mod injection;
mod process;
mod stopped;
mod system;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use rekindle_patch::orders::{self, Order, Report};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

pub use crate::fleet::Fleet;

/// Where the module cannot patch a process as it starts, that runs unpatched until the next look.
const SHORTEST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(5);
/// Between those, a rest is so many times the processor time of the look before it.
const REST_PER_LOOK: u32 = 200;

struct Agent {
    device: File,
    orders: Vec<Order>,
    /// By the generation of their order, with what was last reported.
    fleets: HashMap<u64, (Fleet, Option<Report>)>,
}

/// Follows the orders from the module's `device`, until that fails.
pub fn serve(device: File) -> io::Result<()> {
    let mut agent = Agent { device, orders: Vec::new(), fleets: HashMap::new() };
    agent.device.write_all(&Report::greeting().to_bytes())?;
    loop {
        let mut has_news = agent.read_orders()? && agent.look()?;
        let mut rest = SHORTEST_REST;
        loop {
            let must_watch = has_news || agent.orders.iter().any(|order| !order.is_preloaded);
            let is_called = agent.wait(must_watch.then_some(rest))?;
            // Reading the orders answers the monitor's roll call, so the reports must be right by then.
            let began = processor_time();
            has_news = agent.look()?;
            if is_called {
                break;
            }
            let cost = if has_news { Duration::ZERO } else { processor_time() - began };
            rest = (cost * REST_PER_LOOK).clamp(SHORTEST_REST, LONGEST_REST);
        }
    }
}

impl Agent {
    /// Whether any is new.
    fn read_orders(&mut self) -> io::Result<bool> {
        self.orders = loop {
            let mut bytes = Vec::new();
            self.device.rewind()?;
            match Read::by_ref(&mut self.device).take(u64::MAX).read_to_end(&mut bytes) {
                Err(why) if why.kind() == io::ErrorKind::StaleNetworkFileHandle => {}
                read => {
                    break read.and_then(|_| orders::decode(&bytes).map_err(io::Error::other))?;
                }
            }
        };
        // What goes may make room for what comes.
        self.orders.sort_by_key(|order| order.is_wanted);
        self.fleets.retain(|key, _| self.orders.iter().any(|order| order.generation == *key));
        Ok(self.fleets.len() < self.orders.len())
    }

    /// Carries out all orders. Returns whether it had anything to report.
    fn look(&mut self) -> io::Result<bool> {
        let mut has_news = false;
        for order in &self.orders {
            let (fleet, last) = self.fleets.entry(order.generation).or_default();
            let report = fleet.carry_out(order);
            if last.as_ref() != Some(&report) {
                self.device.write_all(&report.to_bytes())?;
                *last = Some(report);
                has_news = true;
            }
        }
        Ok(has_news)
    }

    /// Whether the orders have changed.
    fn wait(&self, timeout: Option<Duration>) -> io::Result<bool> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(&self.device, PollFlags::IN)], timeout.as_ref()) {
            Ok(0) | Err(rustix::io::Errno::INTR) => Ok(false),
            ready => Ok(ready.map(|_| true)?),
        }
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
