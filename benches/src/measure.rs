//! Runs contestants in turns, so that a change in the machine's mood hits them all alike.

use std::fs;
use std::time::{Duration, Instant};

use rekindle_e2e::blk::Client;
use rekindle_e2e::{Cmd, KIB, World};

pub const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// For a figure that is the same each time.
    pub fn exact(figure: u64) -> Self {
        Self(vec![figure as f64])
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The median, with half the range between the quartiles as a share of it.
    pub fn show(&self, unit: impl Fn(f64) -> String) -> String {
        let spread = (self.quantile(0.75) - self.quantile(0.25)) / 2.0 / self.median().abs();
        match self.0.len() {
            1 => unit(self.median()),
            _ => format!("{} ±{:.0}%", unit(self.median()), spread * 100.0),
        }
    }

    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let at = share * (sorted.len() - 1) as f64;
        sorted[at as usize] + at.fract() * (sorted[at.ceil() as usize] - sorted[at as usize])
    }
}

/// `run` gets the number of a contestant. Each round starts with another.
pub fn in_turns<const N: usize>(rounds: usize, mut run: impl FnMut(usize) -> f64) -> [Samples; N] {
    let mut samples = [(); N].map(|()| Samples::default());
    for contestant in (0..rounds).flat_map(|round| (0..N).map(move |turn| (round + turn) % N)) {
        samples[contestant].0.push(run(contestant));
    }
    samples
}

/// For what takes minutes each time.
pub fn long_rounds() -> usize {
    let given = std::env::var("REKINDLE_LONG_ROUNDS").ok();
    given.map_or(3, |text| text.parse().expect("REKINDLE_LONG_ROUNDS is a number")).max(1)
}

/// The seconds that a command takes to succeed.
pub fn seconds(command: Cmd) -> f64 {
    let began = Instant::now();
    command.limit(TIME_LIMIT).ok();
    began.elapsed().as_secs_f64()
}

/// The seconds of processor time that it takes, and its peak of resident memory in bytes.
pub fn work_and_peak(world: &World, command: Cmd) -> (f64, u64) {
    let report = world.path("peak");
    let wrapper = Cmd::new("time").flag("--format", "%U %S %M").flag("--output", &report);
    let took = seconds(command.under(wrapper));
    let report = fs::read_to_string(report).unwrap();
    let figures = Vec::from_iter(report.split_whitespace().map(|it| it.parse::<f64>().unwrap()));
    eprintln!("  {}, of work {}", time(took), time(figures[0] + figures[1]));
    (figures[0] + figures[1], figures[2] as u64 * KIB)
}

/// Reads a file, so that no contestant is the one to bring it into the page cache.
pub fn warm(path: &std::path::Path) {
    let mut file = std::io::BufReader::with_capacity(1 << 20, fs::File::open(path).unwrap());
    std::io::copy(&mut file, &mut std::io::sink()).unwrap();
}

/// Takes a file, or all in a folder, out of the page cache.
pub fn cool(path: &std::path::Path) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| cool(&entry.unwrap().path()));
    }
    let file = fs::File::open(path).unwrap();
    file.sync_data().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

pub fn time(seconds: f64) -> String {
    match seconds.abs() {
        ..0.01 => format!("{:.2} ms", seconds * 1e3),
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..10.0 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.1} s"),
    }
}

pub fn mib(bytes: f64) -> String {
    format!("{:.1} MiB", bytes / f64::from(1 << 20))
}

/// Removes a file or a folder that may be absent.
pub fn remove(path: &std::path::Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    assert!(!path.exists(), "{path:?} cannot be removed");
}

pub fn megabytes(bytes: f64) -> String {
    format!("{:.2} MB", bytes / 1e6)
}

/// The seconds that a guest takes to read `expected` from the start of a drive, 1 MiB at a time.
pub fn read_through(guest: &mut Client, expected: &[u8]) -> f64 {
    let began = Instant::now();
    for (offset, part) in (0..).step_by(1 << 20).zip(expected.chunks(1 << 20)) {
        assert!(guest.read(offset, part.len()).unwrap() == part);
    }
    began.elapsed().as_secs_f64()
}
