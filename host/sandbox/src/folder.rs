//! A folder that is named by its descriptor. A socket's path has at most 107 bytes, and the state
//! folder's may take all of them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::monitor::inherited_path;

#[derive(Clone, Debug)]
pub struct Folder(pub Arc<File>);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    /// It holds for as long as this is kept, and in a monitor that inherits this.
    pub fn path(&self, name: &str) -> PathBuf {
        inherited_path(&self.0).join(name)
    }
}
