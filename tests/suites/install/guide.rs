//! Follows a page of `docs/guides` as a reader does: pastes a block of commands into a shell, looks for
//! the output that the page shows, and goes on to the next.
//!
//! A `sh` block holds commands. A `text` block holds lines that the commands before it must print, in any
//! order. There `…` stands for any text, and the width of a space does not count.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TextMergeStream};
use rekindle_e2e::{Cmd, guest, project_root};
use wildmatch::WildMatchPattern;

/// How long a server that a block has left in the background may take to say that it listens.
const LATE_OUTPUT: Duration = Duration::from_secs(60);

struct Step {
    commands: String,
    shown: String,
}

pub fn folder() -> PathBuf {
    project_root().join("docs/guides")
}

fn steps(name: &str) -> Vec<Step> {
    let page = fs::read_to_string(folder().join(name).with_extension("md")).unwrap();
    let mut events = TextMergeStream::new(Parser::new(&page));
    let mut steps = Vec::new();
    while let Some(event) = events.next() {
        let Event::Start(Tag::CodeBlock(kind)) = event else { continue };
        let Some(Event::Text(text)) = events.next() else { panic!("{name} has an empty block") };
        match (kind, steps.last_mut()) {
            (CodeBlockKind::Fenced(language), _) if &*language == "sh" => {
                steps.push(Step { commands: text.to_string(), shown: String::new() });
            }
            (CodeBlockKind::Fenced(language), Some(step)) if &*language == "text" => {
                step.shown += &text;
            }
            _ => panic!("{name} has a block that is neither commands nor their output:\n{text}"),
        }
    }
    assert!(steps.iter().any(|step| !step.shown.is_empty()), "{name} shows no output");
    steps
}

/// The first line of `shown` that `printed` lacks.
fn missing_line<'a>(shown: &'a str, printed: &str) -> Option<&'a str> {
    let squeeze = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    shown.lines().find(|line| {
        let pattern = WildMatchPattern::<'…', '\0'>::new(&squeeze(line));
        !printed.lines().any(|line| pattern.matches(&squeeze(line)))
    })
}

/// `machine` runs its further arguments where the reader is. Any command that fails ends the guide.
pub fn follow(name: &str, machine: Cmd) {
    let (input, mut keyboard) = io::pipe().unwrap();
    let bash = machine.args(["bash", "-euo", "pipefail"]).stdin(input);
    let mut shell = bash.limit(guest::LIMIT).spawn();
    for (number, Step { commands, shown }) in steps(name).iter().enumerate() {
        let stdout_start = shell.stdout().len();
        let stderr_start = shell.stderr().len();
        let prompt = format!("[{name}: block {number} is done]");
        eprint!("{commands}");
        writeln!(keyboard, "{{\n{commands}}} </dev/null; echo '{prompt}'").unwrap();
        guest::wait_for_text(&mut shell, &prompt);

        let done = Instant::now();
        while let Some(line) = missing_line(
            shown,
            &[&shell.stdout()[stdout_start..], &shell.stderr()[stderr_start..]].join("\n"),
        ) {
            assert!(done.elapsed() < LATE_OUTPUT, "{name} shows {line:?}, unlike {}", shell.kill());
            thread::sleep(Duration::from_millis(200));
        }
    }
    // A guide must end all that it has started.
    writeln!(keyboard, "wait; exit").unwrap();
    shell.wait().exits(0);
}
