//! `keygen`, `publish` and `promote`.

use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use rekindle_build::{Progress as Step, PromoteOptions, PublishOptions, read_secret_key};
use rekindle_proto::{ByteSize, Refusal};

use super::Outcome;
use crate::args::{Keygen, Promote, Publish};
use crate::output::{Progress, note};

pub fn keygen(args: Keygen) -> Outcome {
    let made = rekindle_build::keygen(&args.path).map_err(Refusal::failed)?;
    let (secret, public) = (made.secret_path.display(), made.public_path.display());
    args.report.print(&made, &format!("wrote {secret} (keep it secret) and {public}"));
    Ok(ExitCode::SUCCESS)
}

pub fn publish(args: Publish) -> Outcome {
    let key = read_secret_key(&args.signing.key).map_err(Refusal::failed)?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let options = PublishOptions {
        version: args.version,
        min_version: args.min_version,
        expires: args.expires_in.map(|period| (now + period.0).as_secs_f64().ceil() as u64),
        channel: args.signing.channel,
        zero_free: args.zero_free,
        size: args.size.map(|size| size.0),
        ..PublishOptions::new(args.source, args.signing.repo, args.name)
    };
    let mut progress = Progress::new();
    let show = move |step| match step {
        Step::Waiting => note("waiting for another publisher of this image"),
        Step::MakingFileSystem => progress.show("making the file system", 0, 0),
        Step::Packing { done, total } => progress.show("packing", done, total),
        Step::Storing => progress.show("storing", 0, 0),
    };
    let done = rekindle_build::publish(&options, &key, show).map_err(Refusal::failed)?;
    warn(&done.warnings);
    let release = format!("{}:{}", done.name, done.version);
    let (size, packed) = (ByteSize(done.size), ByteSize(done.packed_bytes));
    let text = match done.changed {
        true => format!("published {release} as {}: {size}, packed to {packed}", done.channel),
        false => format!("{release} is published already"),
    };
    args.report.print(&done, &format!("{text}\nroot hash {}", done.root_hash));
    Ok(ExitCode::SUCCESS)
}

pub fn promote(args: Promote) -> Outcome {
    let key = read_secret_key(&args.signing.key).map_err(Refusal::failed)?;
    let (name, version) = args.release;
    let options =
        PromoteOptions { repo: args.signing.repo, name, version, channel: args.signing.channel };
    let done = rekindle_build::promote(&options, &key).map_err(Refusal::failed)?;
    warn(&done.warnings);
    let verb = if done.changed { "now points" } else { "already points" };
    args.report
        .print(&done, &format!("{}:{} {verb} to version {version}", done.name, done.channel));
    Ok(ExitCode::SUCCESS)
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
}
