//! `/boot-source`: kernel, initrd and command line.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;

use super::OtherFields;
use crate::boot::command_line;
use crate::error::{Context, Error, ensure};

/// Firecracker's: no console, and a panic ends the VM.
const DEFAULT_ARGUMENTS: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux \
                                 i8042.nomux i8042.dumbkbd swiotlb=noforce";

#[derive(Clone)]
pub struct BootSource {
    pub kernel: BootFile,
    pub initrd: Option<BootFile>,
    pub arguments: String,
}

/// Open from the moment that it is named, so a client may then remove it.
#[derive(Clone)]
pub struct BootFile {
    pub path: PathBuf,
    pub file: Arc<File>,
}

impl BootFile {
    pub fn open(what: &str, path: PathBuf) -> Result<Self, Error> {
        let failure = format!("cannot open the {what} {}", path.display());
        // Without O_NONBLOCK, opening a FIFO would wait for its other end.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let file = file.context(&failure)?;
        ensure!(file.metadata().context(&failure)?.is_file(), "{failure}: not a regular file");
        Ok(Self { path, file: Arc::new(file) })
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct BootSourceBody {
    kernel_image_path: PathBuf,
    initrd_path: Option<PathBuf>,
    boot_args: Option<String>,
    #[serde(flatten)]
    others: OtherFields,
}

impl BootSourceBody {
    pub fn check(self) -> Result<BootSource, Error> {
        self.others.refuse(&[])?;
        let arguments = self.boot_args.unwrap_or_else(|| DEFAULT_ARGUMENTS.to_owned());
        command_line::check(&arguments).context("`boot_args`")?;
        Ok(BootSource {
            kernel: BootFile::open("kernel", self.kernel_image_path)?,
            initrd: self.initrd_path.map(|path| BootFile::open("initrd", path)).transpose()?,
            arguments,
        })
    }
}
