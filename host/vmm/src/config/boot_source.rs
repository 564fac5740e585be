//! `/boot-source`: kernel, initrd and command line. Each comes from a release, unless it is given.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use rekindle_disk::config::ImageSpec;
use serde::{Deserialize, Serialize};

use super::drive::descriptor;
use crate::boot::command_line;
use crate::error::{Context, Error, ensure};

/// It has an image, a kernel, or both.
#[derive(Clone)]
pub struct BootSource {
    pub image: Option<Box<ImageSpec>>,
    /// With it, the release's initrd is not used either, since that belongs to another kernel.
    pub kernel: Option<BootFile>,
    /// `KERNEL.relocs`, if there is such a file.
    pub relocations: Option<BootFile>,
    pub initrd: Option<BootFile>,
    pub arguments: Option<String>,
    pub(super) body: BootSourceBody,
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

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BootSourceBody {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Box<ImageSpec>>,
    pub kernel_image_path: Option<PathBuf>,
    pub initrd_path: Option<PathBuf>,
    pub boot_args: Option<String>,
}

impl BootSourceBody {
    pub fn check(self) -> Result<BootSource, Error> {
        let body = self.clone();
        self.boot_args.as_deref().map_or(Ok(()), command_line::check).context("`boot_args`")?;
        let described = self.kernel_image_path.as_deref().map(descriptor).transpose()?.flatten();
        ensure!(
            described.is_none() || self.image.is_none(),
            "`image` and a .rekindle path exclude each other"
        );
        let kernel = self.kernel_image_path.filter(|_| described.is_none());
        let image = described.or(self.image);
        ensure!(kernel.is_some() || image.is_some(), "give `kernel_image_path` or `image`");
        let beside = kernel.as_ref().map(|path| path.with_added_extension("relocs"));
        let open = |what, path: Option<_>| path.map(|path| BootFile::open(what, path)).transpose();
        Ok(BootSource {
            image,
            kernel: open("kernel", kernel)?,
            relocations: open("relocations", beside.filter(|path| path.exists()))?,
            initrd: open("initrd", self.initrd_path)?,
            arguments: self.boot_args,
            body,
        })
    }
}
