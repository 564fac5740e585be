//! Metrics, in Firecracker's format: one JSON object a line, with what has happened since the last.
//!
//! Clients decode every field, so each line has all of `names.txt`. Those that count nothing in
//! this monitor stay zero.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rekindle_devices::counters::Report;
use rustix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, ensure};
use crate::log;
use crate::nonblocking::NonBlockingWriter;
use crate::sync::lock;

/// The body of `PUT /metrics`.
#[derive(Deserialize)]
pub struct Settings {
    pub metrics_path: std::path::PathBuf,
}

/// Counters that add to a group of `names.txt`, if it has theirs. With an ID, they have a group
/// `GROUP_ID` to themselves.
pub(crate) struct CounterGroup {
    pub group: &'static str,
    pub id: Option<String>,
    pub counters: Arc<dyn Report>,
}

impl CounterGroup {
    pub fn new(
        group: &'static str,
        id: Option<&str>,
        counters: Arc<impl Report + 'static>,
    ) -> Self {
        Self { group, id: id.map(str::to_owned), counters }
    }
}

#[derive(Default)]
pub struct Metrics(Mutex<State>);

#[derive(Default)]
struct State {
    writer: Option<NonBlockingWriter>,
    groups: Vec<CounterGroup>,
    /// By group and name. Each line starts them from zero.
    counts: BTreeMap<(String, String), u64>,
    gauges: BTreeMap<(String, String), u64>,
}

impl Metrics {
    pub fn open(&self, path: &Path) -> Result<(), Error> {
        ensure!(lock(&self.0).writer.is_none(), "the metrics have a file already");
        let writer = NonBlockingWriter::open("metrics file", path)?;
        lock(&self.0).writer = Some(writer);
        Ok(())
    }

    pub(crate) fn add_groups(&self, groups: Vec<CounterGroup>) {
        lock(&self.0).groups.extend(groups);
    }

    pub(crate) fn remove_group(&self, group: &str, id: &str) {
        lock(&self.0).groups.retain(|it| (it.group, it.id.as_deref()) != (group, Some(id)));
    }

    /// A name that Firecracker does not have is left out of the lines.
    pub(crate) fn count(&self, group: &str, name: &str) {
        *lock(&self.0).counts.entry((group.into(), name.into())).or_default() += 1;
    }

    pub(crate) fn set(&self, group: &str, name: &str, value: u64) {
        lock(&self.0).gauges.insert((group.into(), name.into()), value);
    }

    pub(crate) fn note_latency(&self, operation: &str, took: Duration) {
        for name in [operation, &format!("vmm_{operation}")] {
            self.set("latencies_us", name, took.as_micros() as u64);
        }
    }

    /// The arguments are the jailer's: its clocks when it started, and the CPU time that it used.
    pub fn note_startup(&self, wall: Option<u64>, cpu: Option<u64>, parent_cpu: Option<u64>) {
        if let Some(start) = wall {
            let took = micros(ClockId::Monotonic).saturating_sub(start);
            self.set("api_server", "process_startup_time_us", took);
        }
        if let Some(start) = cpu {
            let own = micros(ClockId::ProcessCPUTime).saturating_sub(start);
            let took = own.saturating_add(parent_cpu.unwrap_or(0));
            self.set("api_server", "process_startup_time_cpu_us", took);
        }
    }

    /// Writes a line, if there is a file and it has room.
    pub fn write(&self) {
        let state = &mut *lock(&self.0);
        if state.writer.is_none() {
            return;
        }
        let line = state.take_line();
        if !state
            .writer
            .as_mut()
            .is_some_and(|writer| writer.try_write(format!("{line}\n").as_bytes()))
        {
            let missed = line["logger"]["missed_metrics_count"].as_u64().unwrap_or(0) + 1;
            state.counts.insert(("logger".into(), "missed_metrics_count".into()), missed);
        }
    }
}

pub(crate) fn micros(clock: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_micros() as u64
}

impl State {
    fn take_line(&mut self) -> Value {
        let zeros = zeros();
        let mut line = zeros.clone();
        for CounterGroup { group, id, counters } in &self.groups {
            let mut report = counters.report();
            let name = id.as_ref().map(|id| format!("{group}_{id}"));
            let Some(mut own) = zeros.get(group).cloned() else {
                line[name.as_deref().unwrap_or(group)] = report;
                continue;
            };
            if let Some(name) = name {
                add(&mut own, &report);
                line[name] = own;
                keep_only_sums(&mut report);
            }
            add(&mut line[group], &report);
        }
        for ((group, name), value) in std::mem::take(&mut self.counts).iter().chain(&self.gauges) {
            add(&mut line, &json!({ group: { name: value } }));
        }
        line["logger"]["missed_log_count"] = log::MISSED_LINES.report();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        line["utc_timestamp_ms"] = json!(now.as_millis() as u64);
        line
    }
}

fn zeros() -> Value {
    let mut line = Value::Null;
    for (group, names) in include_str!("names.txt").lines().filter_map(|row| row.split_once(": ")) {
        for name in names.split(' ') {
            let latency = || json!({ "min_us": 0, "max_us": 0, "sum_us": 0 });
            line[group][name] = if name.ends_with("_agg") { latency() } else { json!(0) };
        }
    }
    line
}

/// As in Firecracker, the total of several devices has no shortest and no longest time.
fn keep_only_sums(report: &mut Value) {
    let fields = report.as_object_mut().into_iter().flat_map(|report| report.values_mut());
    for latency in fields.filter_map(Value::as_object_mut) {
        latency.retain(|name, _| name == "sum_us");
    }
}

/// Adds to the fields that `total` has. A shortest time of zero means that there was none.
fn add(total: &mut Value, more: &Value) {
    for (name, more) in more.as_object().into_iter().flatten() {
        let Some(total) = total.get_mut(name) else { continue };
        match (total.as_u64(), more.as_u64(), name.as_str()) {
            (Some(old @ 1..), Some(new @ 1..), "min_us") => *total = old.min(new).into(),
            (Some(old), Some(new), "max_us") => *total = old.max(new).into(),
            (Some(old), Some(new), _) => *total = old.saturating_add(new).into(),
            _ => add(total, more),
        }
    }
}

#[cfg(test)]
mod tests {
    use rekindle_devices::{balloon, block, entropy, memory_hotplug, mmds, net, pmem, vsock};

    use super::*;

    #[test]
    fn every_counter_of_a_device_has_its_place() {
        for (group, report) in [
            ("balloon", balloon::Counters::default().report()),
            ("block", block::Counters::default().report()),
            ("entropy", entropy::Counters::default().report()),
            ("memory_hotplug", memory_hotplug::Counters::default().report()),
            ("pmem", pmem::Counters::default().report()),
            ("mmds", mmds::Counters::default().report()),
            ("net", net::Counters::default().report()),
            ("vsock", vsock::Counters::default().report()),
        ] {
            for (name, zero) in report.as_object().unwrap() {
                assert_eq!(&zeros()[group][name], zero, "{group}.{name}");
            }
        }
    }

    #[test]
    fn a_line_has_the_sum_and_the_parts_of_what_is_new() {
        let drives = [7, 5].map(|micros| {
            let counters = Arc::new(block::Counters::default());
            counters.read_count.add(1);
            counters.read_agg.record(Duration::from_micros(micros));
            CounterGroup::new("block", Some(&micros.to_string()), counters)
        });
        let mut state = State { groups: drives.into(), ..State::default() };
        let line = state.take_line();
        assert_eq!(
            (&line["block"]["read_count"], &line["block_7"]["read_count"]),
            (&json!(2), &json!(1))
        );
        assert_eq!(line["block"]["read_agg"], json!({ "min_us": 0, "max_us": 0, "sum_us": 12 }));
        assert_eq!(line["block_5"]["read_agg"], json!({ "min_us": 5, "max_us": 5, "sum_us": 5 }));
        assert_eq!(state.take_line()["block"]["read_count"], 0);
    }
}
