//! Stopping in good order. None of it is needed for safety: `kill -9` is as safe, and only loses a
//! healer's place and writes that the guest did not flush.

use rekindle_disk::protocol::Refusal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Has another thread call `stop` on the first signal to end. A second one ends the process.
pub fn on_stop(stop: impl FnOnce(i32) + Send + 'static) -> Result<(), Refusal> {
    let mut signals = watch()?;
    spawn(move || {
        let mut arrivals = signals.forever();
        arrivals.next().map(stop);
        arrivals.next().map(signal_hook::low_level::emulate_default_handler);
    })
}

/// Has another thread call `handle` for each of `signals`.
pub fn on_each(signals: &[i32], handle: impl FnMut(i32) + Send + 'static) -> Result<(), Refusal> {
    let mut signals = Signals::new(signals).map_err(failed)?;
    spawn(move || signals.forever().for_each(handle))
}

/// For a service, to which SIGHUP means something else.
pub struct ServiceSignals(Signals);

impl ServiceSignals {
    pub fn new() -> Result<Self, Refusal> {
        watch().map(Self)
    }

    /// Returns on the first signal to end. A second one ends the process.
    pub fn run(mut self, reload: impl Fn()) -> Result<(), Refusal> {
        self.0.forever().take_while(|&signal| signal == SIGHUP).for_each(|_| reload());
        spawn(move || {
            let second = self.0.forever().find(|&signal| signal != SIGHUP);
            second.map(signal_hook::low_level::emulate_default_handler);
        })
    }
}

fn watch() -> Result<Signals, Refusal> {
    Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(failed)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Refusal> {
    std::thread::Builder::new().name("signals".to_owned()).spawn(work).map(drop).map_err(failed)
}

fn failed(why: std::io::Error) -> Refusal {
    Refusal::failed(format!("cannot watch for signals: {why}"))
}
