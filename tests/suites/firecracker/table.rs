//! Plays `requests.txt`, which explains its own format, to our monitor or to stock Firecracker.

use std::fs;
use std::path::Path;

use rekindle_e2e::{Api, Cmd, Response, World, binary};
use rustix::process::Signal;
use serde_json::Value;

use crate::fixture::{self, Fixture, stock_firecracker};
use rekindle_e2e::openapi;

#[derive(Default)]
pub struct Sequence {
    line: usize,
    flags: Vec<String>,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub method: String,
    pub path: String,
    pub body: String,
    pub ours: Expected,
    /// Where it differs.
    stock: Option<Expected>,
}

pub struct Expected {
    pub status: u16,
    /// The body of a 200, or words from our message.
    detail: String,
}

impl Expected {
    fn parse(text: &str) -> Self {
        let (status, detail) = text.split_once(' ').unwrap_or((text, ""));
        Self { status: status.parse().expect(text), detail: detail.to_owned() }
    }

    fn is_met_by(&self, Response { status, body }: &Response, is_stock: bool) -> bool {
        let message =
            body["fault_message"].as_str().filter(|_| body.as_object().unwrap().len() == 1);
        *status == self.status
            && match (status, self.detail.as_str()) {
                (204, _) => body.is_null(),
                (200, pattern) => matches(&serde_json::from_str(pattern).expect(pattern), body),
                (_, "no JSON") => body.is_string(),
                (_, words) => message.is_some_and(|message| is_stock || message.contains(words)),
            }
    }
}

fn matches(pattern: &Value, value: &Value) -> bool {
    match (pattern, value) {
        (Value::String(any), Value::String(_)) if any == "*" => true,
        (Value::Array(patterns), Value::Array(values)) => {
            patterns.len() == values.len()
                && patterns.iter().zip(values).all(|(one, other)| matches(one, other))
        }
        (Value::Object(patterns), Value::Object(values)) => {
            let mut named = patterns.iter().filter(|(name, _)| *name != "...");
            named.all(|(name, pattern)| {
                values.get(name).is_some_and(|value| matches(pattern, value))
            }) && (patterns.contains_key("...") || patterns.len() == values.len())
        }
        _ => pattern == value,
    }
}

pub fn sequences() -> Vec<Sequence> {
    let (mut names, mut all) =
        (vec![("$LONG".to_owned(), "x".repeat(30_000))], vec![Sequence::default()]);
    for (number, line) in
        (1..).zip(include_str!("requests.txt").lines()).filter(|(_, line)| !line.starts_with('#'))
    {
        if !line.starts_with([' ', '$']) || line.starts_with('$') && !line.contains(" = ") {
            all.push(Sequence { line: number, ..Sequence::default() });
        }
        let expand = |text: &str| {
            names
                .iter()
                .rev()
                .fold(text.to_owned(), |text, (name, meaning)| text.replace(name, meaning))
        };
        if let Some((name, meaning)) = line.split_once(" = ") {
            let meaning = expand(meaning);
            names.push((name.to_owned(), meaning));
            names.sort_by_key(|(name, _)| name.len());
            continue;
        }
        let sequence = all.last_mut().unwrap();
        for text in expand(line).split(" ; ").map(str::trim).filter(|text| !text.is_empty()) {
            match text.split_once(" -> ") {
                Some((request, expected)) => sequence.steps.push(Step::parse(request, expected)),
                None => sequence.flags.extend(text.split(' ').map(str::to_owned)),
            }
        }
    }
    all.retain(|sequence| !sequence.steps.is_empty());
    assert!(all.len() >= 150);
    all
}

impl Step {
    fn parse(request: &str, expected: &str) -> Self {
        let mut words = request.splitn(3, ' ');
        let [method, path, body] = [(); 3].map(|()| words.next().unwrap_or_default().to_owned());
        let (ours, stock) = expected
            .split_once(" | stock ")
            .map_or((expected, None), |(ours, stock)| (ours, Some(stock)));
        Self { method, path, body, ours: Expected::parse(ours), stock: stock.map(Expected::parse) }
    }
}

impl Sequence {
    fn needs_a_machine(&self) -> bool {
        let is_networked = |path: &str| path.starts_with("/network") || path.starts_with("/mmds");
        self.steps
            .iter()
            .any(|step| step.body.contains("InstanceStart") || is_networked(&step.path))
    }

    fn play(&self, host: &World, program: &Path, is_stock: bool) -> Result<(), String> {
        let folder = host.path(&self.line.to_string());
        fs::create_dir(&folder).unwrap();
        fixture::write_kernel(&folder.join("kernel"), fixture::HALT);
        ["disk", "other"].iter().for_each(|name| fs::write(folder.join(name), [0; 4096]).unwrap());
        fs::write(folder.join("metadata"), r#"{"a": "b"}"#).unwrap();
        let command = host.command(program).current_dir(&folder).args(&self.flags);
        let command = command.env("REKINDLE_DAEMON_SOCKET", host.state.join("daemon.sock"));
        let (mut process, api) = Api::start(command, &folder.join("api.sock"));
        for step in &self.steps {
            let Step { method, path, body, .. } = step;
            let response = api.send(method, path, body).response();
            let expected = step.stock.as_ref().filter(|_| is_stock).unwrap_or(&step.ours);
            let outcome = match expected.is_met_by(&response, is_stock) {
                true if is_stock => Ok(()),
                true => openapi::check(method, path, body, &response),
                false => Err(format!("got {} {:.900}", response.status, response.body.to_string())),
            };
            outcome.map_err(|why| {
                format!("requests.txt:{}: {method} {path} {body:.200}: {why}", self.line)
            })?;
        }
        process.signal(Signal::KILL);
        process.wait();
        Ok(())
    }
}

fn play(fixture: &Fixture, with_a_machine: bool, is_stock: bool) {
    if with_a_machine {
        fixture::isolate_network();
    }
    let host = fixture.host();
    let _daemon = host.daemon(&host.repo);
    let _blk = fixture.blk(&host, "data", "served");
    let original = if is_stock { stock_firecracker().unwrap() } else { binary("rekindle-vmm") };
    // An emulated machine is slow to read its host's files, and would do so for each sequence.
    let program = host.path("monitor");
    Cmd::new("cp").args([&original, &program]).ok();
    let chosen =
        Vec::from_iter(sequences().into_iter().filter(|it| it.needs_a_machine() == with_a_machine));
    let failures =
        Vec::from_iter(chosen.iter().filter_map(|it| it.play(&host, &program, is_stock).err()));
    assert!(
        failures.is_empty(),
        "{} of {} sequences failed:\n{}",
        failures.len(),
        chosen.len(),
        failures.join("\n")
    );
}

pub fn sequences_with_a_machine(fixture: &Fixture) {
    play(fixture, true, false);
}

pub fn sequences_without_a_machine(fixture: &Fixture) {
    play(fixture, false, false);
}

pub fn stock_sequences_with_a_machine(fixture: &Fixture) {
    play(fixture, true, true);
}

pub fn stock_sequences_without_a_machine(fixture: &Fixture) {
    play(fixture, false, true);
}
