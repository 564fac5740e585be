//! `patch`: builds live patches, and has a VM's monitor list, apply and revert them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use rekindle_build::patch::{KernelPatch, Made, ServicePatch};
use rekindle_build::{OutputFile, PATCH_MAGIC};
use rekindle_disk::config::absolute_origin;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use serde_json::{Value, json};

use super::Outcome;
use crate::args::Report;
use crate::output::note;

/// Longer than the monitor waits for an origin and then for the guest's agent.
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_ANSWER: u64 = 16 << 20;

#[derive(Args)]
pub struct Patch {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Build a patch for one kernel, from its source before and after a fix
    Kernel {
        /// The C files to compare, such as kernel/sys.c
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// The kernel that guests run: a bzImage or an ELF file
        #[arg(long, value_name = "FILE")]
        kernel: PathBuf,
        /// Where Kbuild builds modules for it, such as /usr/src/linux-headers-RELEASE
        #[arg(long, value_name = "DIR")]
        headers: PathBuf,
        /// The source tree that it was built from
        #[arg(long, value_name = "DIR")]
        original: PathBuf,
        /// A tree with the files that the fix changes
        #[arg(long, value_name = "DIR")]
        fixed: PathBuf,
        #[command(flatten)]
        build: Build,
    },
    /// Build a patch for one program or library, from a C file of replacements
    Service {
        /// Each function in it that is not static replaces the one of its name
        source: PathBuf,
        /// The program or library, as guests have it
        #[arg(long, value_name = "FILE")]
        program: PathBuf,
        /// Its debugging file, for symbols that it does not export
        #[arg(long, value_name = "FILE")]
        symbols: Option<PathBuf>,
        #[command(flatten)]
        build: Build,
    },
    /// Show a VM's patches, and whether each is still in place
    List(Vm),
    /// Fetch a published patch, and apply it to a running VM
    Apply {
        /// NAME, NAME:CHANNEL or NAME:VERSION
        patch: ImageRef,
        /// [default: those of the VM's drive]
        #[arg(long = "origin", value_name = "URL|DIR")]
        origins: Vec<String>,
        /// The trust domain [default: that of the VM's drive]
        #[arg(long, value_name = "NAME")]
        domain: Option<String>,
        #[command(flatten)]
        vm: Vm,
    },
    /// Take a patch out of a running VM
    Revert {
        /// NAME or NAME:VERSION
        patch: ImageRef,
        #[command(flatten)]
        vm: Vm,
    },
}

#[derive(Args)]
struct Build {
    /// The patch's file, which `rekindle publish` takes
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Replace that file even if it is not a patch
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    report: Report,
    /// For the compiler
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
}

#[derive(Args)]
struct Vm {
    /// The socket of the VM's monitor
    #[arg(long, value_name = "PATH")]
    api_sock: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn patch(args: Patch) -> Outcome {
    match args.action {
        Action::Kernel { files, kernel, headers, original, fixed, build } => {
            let flags = build.flags.clone();
            build.run(|| KernelPatch { kernel, headers, original, fixed, files, flags }.make())?;
        }
        Action::Service { source, program, symbols, build } => {
            build.run(|| {
                ServicePatch { program, symbols, source, flags: build.flags.clone() }.make()
            })?;
        }
        Action::List(vm) => {
            let list = vm.call("GET", "", None)?;
            let lines = Vec::from_iter(list["patches"].as_array().into_iter().flatten().map(line));
            let text = if lines.is_empty() { "no patches".to_owned() } else { lines.join("\n") };
            vm.report.print(&list, &text);
        }
        Action::Apply { patch, origins, domain, vm } => {
            let origins =
                Vec::from_iter(origins.iter().map(|it| absolute_origin(Path::new(""), it)));
            let origins = Some(origins).filter(|origins| !origins.is_empty());
            let body = json!({ "name": patch, "origins": origins, "domain": domain });
            vm.tell("applied", &vm.call("PUT", "/apply", Some(body))?);
        }
        Action::Revert { patch, vm } => {
            vm.tell("reverted", &vm.call("PUT", "/revert", Some(json!({ "name": patch })))?);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn line(patch: &Value) -> String {
    let functions = Vec::from_iter(patch["functions"].as_array().into_iter().flatten().map(text));
    let [name, kind, state] = ["name", "kind", "state"].map(|field| text(&patch[field]));
    let processes = patch["processes"].as_u64().map(|count| format!(" in {count} processes"));
    let error = patch["error"].as_str().map(|why| format!(" ({why})"));
    let (processes, error) = (processes.unwrap_or_default(), error.unwrap_or_default());
    format!("{name}  {kind}  {state}{processes}{error}  {}", functions.join(", "))
}

impl Build {
    fn run(
        &self,
        make: impl FnOnce() -> Result<Made, rekindle_build::patch::Error>,
    ) -> Result<(), Refusal> {
        let output = OutputFile::new(&self.output, Some(PATCH_MAGIC), self.overwrite);
        let output = output.map_err(Refusal::failed)?;
        let Made { patch, warnings } = make().map_err(Refusal::failed)?;
        let path = self.output.display();
        warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
        output.write(&patch.to_bytes()).map_err(Refusal::failed)?;
        let functions = Vec::from_iter(patch.sites.iter().map(|site| site.function.as_str()));
        let (code, data, id) = (patch.code.len(), patch.data.len(), hex::encode(&patch.build_id));
        self.report.print(
            &json!({ "build_id": id, "functions": functions, "code_bytes": code, "data_bytes": data }),
            &format!(
                "{path} replaces {} in the build {id}, with {code} bytes of code and {data} of data",
                functions.join(", ")
            ),
        );
        Ok(())
    }
}

impl Vm {
    fn tell(&self, verb: &str, answer: &Value) {
        let detail = match (answer["pause_us"].as_u64(), answer["processes"].as_u64()) {
            (Some(pause), _) => format!(", in a pause of {pause} µs"),
            (_, Some(count @ 1..)) => format!(" to {count} processes"),
            _ => String::new(),
        };
        self.report.print(answer, &format!("{verb} {}{detail}", text(&answer["name"])));
    }

    fn call(&self, method: &str, path: &str, body: Option<Value>) -> Result<Value, Refusal> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let exchange = || -> io::Result<Value> {
            let mut stream = UnixStream::connect(&self.api_sock)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            let head = format!("{method} /rekindle/patches{path} HTTP/1.1\r\nContent-Length");
            stream.write_all(format!("{head}: {}\r\n\r\n{body}", body.len()).as_bytes())?;
            let mut reader = BufReader::new(stream.take(MAX_ANSWER));
            let mut head = reader.by_ref().lines();
            while head.next().transpose()?.is_some_and(|line| !line.is_empty()) {}
            // Each answer is one object, so its end needs no length.
            let answer = serde_json::Deserializer::from_reader(reader).into_iter().next();
            Ok(answer.ok_or(io::ErrorKind::UnexpectedEof)??)
        };
        let socket = self.api_sock.display();
        let answer = exchange()
            .map_err(|why| Refusal::failed(format!("no monitor answers at {socket}: {why}")))?;
        answer["fault_message"].as_str().map(Refusal::failed).map_or(Ok(answer), Err)
    }
}
