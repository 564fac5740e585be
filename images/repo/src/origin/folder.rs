//! A folder as an origin. It may be a network mount, so it can be absent, or hang.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use derive_more::Display;
use tokio::sync::Semaphore;

use crate::FetchError;

/// A read that hangs keeps its thread past the deadline, so a folder gets no more than these.
const MAX_THREADS: usize = 8;

/// What to read of a file.
#[derive(Clone, Debug)]
pub(super) enum FilePart {
    Whole {
        limit: u64,
    },
    /// Not empty.
    Range(Range<u64>),
}

#[derive(Display)]
#[display("{}", root.display())]
pub(super) struct Folder {
    root: PathBuf,
    threads: Arc<Semaphore>,
}

impl Folder {
    pub fn new(address: &str) -> io::Result<Self> {
        let root = std::path::absolute(address)?.components().collect();
        Ok(Self { root, threads: Arc::new(Semaphore::new(MAX_THREADS)) })
    }

    pub async fn read(&self, path: &str, part: FilePart) -> Result<Vec<u8>, FetchError> {
        let permit = self.threads.clone().acquire_owned().await.map_err(FetchError::away)?;
        let root = self.root.clone();
        let path = self.root.join(path);
        let work = move || {
            let _permit = permit;
            read(&path, part).unwrap_or_else(|error| Err(classify(&root, &error)))
        };
        tokio::task::spawn_blocking(work).await.map_err(FetchError::away)?
    }
}

fn read(path: &Path, part: FilePart) -> io::Result<Result<Vec<u8>, FetchError>> {
    let mut file = crate::os::open(path)?;
    let metadata = file.metadata()?;
    let size = metadata.len();
    let range = match part {
        _ if !metadata.is_file() => return Ok(Err(FetchError::lacks("it is not a plain file"))),
        FilePart::Whole { limit } if size > limit => return Ok(Err(FetchError::too_large(limit))),
        FilePart::Whole { .. } => 0..size,
        FilePart::Range(range) if range.start >= size => {
            return Ok(Err(FetchError::lacks(format!("it is cut short, at {size} bytes"))));
        }
        FilePart::Range(range) => range.start..range.end.min(size),
    };
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(range.start))?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(Ok(bytes))
}

fn classify(root: &Path, error: &io::Error) -> FetchError {
    match error.kind() {
        ErrorKind::NotFound if !root.is_dir() => FetchError::away("the folder is not there"),
        ErrorKind::NotFound => FetchError::lacks("not found"),
        ErrorKind::NotADirectory | ErrorKind::PermissionDenied | ErrorKind::InvalidFilename => {
            FetchError::lacks(error)
        }
        _ => FetchError::away(error),
    }
}
