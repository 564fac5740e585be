//! Stopping in good order. None of it is needed for safety: `kill -9` is as safe, and only loses a
//! healer's place and writes that the guest did not flush.

use rekindle_proto::Refusal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Has another thread call `stop` on the first signal to end. A second one ends the process.
pub fn on_stop(stop: impl FnOnce(i32) + Send + 'static) -> Result<(), Refusal> {
    let watch = || {
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
        std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
            let mut arrivals = signals.forever();
            arrivals.next().map(stop);
            arrivals.next().map(signal_hook::low_level::emulate_default_handler);
        })
    };
    watch().map(drop).map_err(|why| Refusal::failed(format!("cannot watch for signals: {why}")))
}
