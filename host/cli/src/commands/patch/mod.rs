//! `patch`: builds live patches, and has monitors list, apply and revert them.

mod vms;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use rekindle_build::patch::{BuiltPatch, KernelPatch, ServicePatch};
use rekindle_build::{OutputFile, PATCH_MAGIC};
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rekindle_sandbox::{ApplyBody, PatchChange, PatchList, PatchStatus, RevertBody};
use serde_json::json;

use self::vms::{Answer, Vms};
use crate::error::CommandResult;
use crate::output::{ReportFormat, warn};
use rekindle_sandbox::absolute_origins;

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
    /// Show the patches of VMs, and whether each is still in place
    List(Vms),
    /// Fetch a published patch, and apply it to running VMs, in place of any other version
    Apply {
        /// NAME, NAME:CHANNEL or NAME:VERSION
        patch: ImageRef,
        /// [default: those of the VM's drive]
        #[arg(long = "origin", value_name = "URL|DIR")]
        origins: Vec<String>,
        /// The trust domain [default: that of the VM's drive]
        #[arg(long, value_name = "NAME")]
        domain: Option<String>,
        /// Keep a service patch for programs that start later, even if none that it is for runs now
        #[arg(long)]
        allow_idle: bool,
        #[command(flatten)]
        vms: Vms,
    },
    /// Take a patch out of running VMs
    Revert {
        /// NAME or NAME:VERSION
        patch: ImageRef,
        #[command(flatten)]
        vms: Vms,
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
    report: ReportFormat,
    /// For the compiler
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
}

pub fn patch(args: Patch) -> CommandResult {
    match args.action {
        Action::Kernel { files, kernel, headers, original, fixed, build } => {
            let flags = build.flags.clone();
            build.run(|| KernelPatch { kernel, headers, original, fixed, files, flags }.make())
        }
        Action::Service { source, program, symbols, build } => build
            .run(|| ServicePatch { program, symbols, source, flags: build.flags.clone() }.make()),
        Action::List(vms) => vms.ask("listed", |api| match api.patches() {
            Err(why) if vms.are_many() && why.to_string().starts_with("patching is off") => {
                Ok(Answer::Skipped(why.to_string()))
            }
            list => Ok(listed(&list?)),
        }),
        Action::Apply { patch: name, origins, domain, allow_idle, vms } => {
            let origins = (!origins.is_empty()).then(|| absolute_origins(&origins));
            let body = ApplyBody { name, domain, origins, allow_idle, skip_unfit: vms.are_many() };
            vms.ask("applied", |api| Ok(changed("applied", api.apply_patch(&body)?)))
        }
        Action::Revert { patch: name, vms } => {
            let body = RevertBody { name, skip_unfit: vms.are_many() };
            vms.ask("reverted", |api| Ok(changed("reverted", api.revert_patch(&body)?)))
        }
    }
}

fn listed(list: &PatchList) -> Answer {
    let lines = Vec::from_iter(list.patches.iter().map(line));
    let text = if lines.is_empty() { "no patches".to_owned() } else { lines.join("\n") };
    Answer::Done { facts: json!(list), text }
}

fn changed(verb: &str, change: PatchChange) -> Answer {
    let detail = match (change.pause_us, change.processes) {
        (Some(pause), _) => format!(", in a pause of {pause} µs"),
        (_, Some(count @ 1..)) => format!(" to {count} processes"),
        _ => String::new(),
    };
    let done =
        Answer::Done { facts: json!(change), text: format!("{verb} {}{detail}", change.name) };
    change.skipped.map_or(done, Answer::Skipped)
}

fn line(patch: &PatchStatus) -> String {
    let PatchStatus { name, kind, state, functions, error, .. } = patch;
    let processes =
        patch.processes().map(|count| format!(" in {count} processes")).unwrap_or_default();
    let error = error.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
    format!("{name}  {kind}  {state}{processes}{error}  {}", functions.join(", "))
}

impl Build {
    fn run(
        &self,
        make: impl FnOnce() -> Result<BuiltPatch, rekindle_build::patch::Error>,
    ) -> CommandResult {
        let output = OutputFile::new(&self.output, Some(PATCH_MAGIC), self.overwrite);
        let output = output.map_err(Refusal::failed)?;
        let BuiltPatch { patch, warnings } = make().map_err(Refusal::failed)?;
        let path = self.output.display();
        warn(&warnings);
        output.write(&patch.to_bytes()).map_err(Refusal::failed)?;
        let functions = Vec::from_iter(patch.sites.iter().map(|site| site.function.as_str()));
        let code = patch.code.len();
        let data = patch.data.len();
        let id = hex::encode(&patch.build_id);
        self.report.finish(
            &json!({ "build_id": id, "functions": functions, "code_bytes": code, "data_bytes": data }),
            &format!(
                "{path} replaces {} in the build {id}, with {code} bytes of code and {data} of data",
                functions.join(", ")
            ),
        )
    }
}
