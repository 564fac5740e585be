//! `cp`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{Agent, CopyOptions, Name};

use crate::args::Host;
use crate::attach;
use crate::error::{CommandResult, Error};

const STANDARD_STREAM: &str = "-";

#[derive(Args)]
pub struct Cp {
    /// PATH, VM:PATH, or - for a tar archive; FOLDER/. is the folder's content
    from: PathBuf,
    /// VM:PATH, PATH, or - for a tar archive
    to: PathBuf,
    /// If FROM is a link, copy what it points to
    #[arg(long, short = 'L')]
    follow_link: bool,
    /// Replace files of the host
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    host: Host,
}

/// A name has no slash, so `./a:b` is the host's.
fn in_guest(path: &Path) -> Result<Option<(Name, &str)>, Error> {
    let mut parts = path.as_os_str().as_bytes().splitn(2, |byte| *byte == b':');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()?.parse().ok());
    let Some((name, rest)) = name.zip(parts.next()) else { return Ok(None) };
    match str::from_utf8(rest) {
        Ok(rest) if !rest.is_empty() => Ok(Some((name, rest))),
        _ => Err(Error::Usage(format!("{path:?} needs a path in UTF-8 after the colon"))),
    }
}

pub fn cp(Cp { from, to, follow_link, overwrite, host }: Cp) -> CommandResult {
    let options = CopyOptions { follows_link: follow_link, overwrites: overwrite };
    let with_agent = |name: Name, copy: &dyn Fn(Agent) -> Result<(), Refusal>| {
        copy(host.registry()?.find(&name)?.agent()?).map_err(|why| why.about(&name))
    };
    match (in_guest(&from)?, in_guest(&to)?) {
        (None, Some((name, path))) => {
            with_agent(name, &|agent| match from.as_os_str() == STANDARD_STREAM {
                true => agent.write_archive(path, io::stdin()),
                false => agent.copy_in(&from, path, options),
            })
        }
        (Some((name, path)), None) if to.as_os_str() == STANDARD_STREAM => {
            with_agent(name, &|agent| {
                let mut archive = agent.read_archive(path, follow_link)?;
                let mut output = io::BufWriter::with_capacity(1 << 17, io::stdout());
                let copied = io::copy(&mut archive, &mut output);
                attach::unless_unread(copied.and_then(|_| io::Write::flush(&mut output)))
            })
        }
        (Some((name, path)), None) => with_agent(name, &|agent| agent.copy_out(path, &to, options)),
        _ => {
            let why = "exactly one of FROM and TO must be VM:PATH; write a host's a:b as ./a:b";
            return Err(Error::Usage(why.into()));
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
