//! Where all that a VM says goes.

use std::io::{self, PipeWriter, Read};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    /// The serial console too.
    Stdout,
    Stderr,
    /// The monitor's log.
    Monitor,
}

/// It is called on the sandbox's threads. Nothing is dropped: the guest waits for one that is slow.
/// If it fails, the program gets SIGPIPE.
pub type Output = Box<dyn Fn(Stream, &[u8]) -> io::Result<()> + Send + Sync>;

pub struct Streams {
    /// For the serial console, if the guest reads that.
    pub console_input: Stdio,
    pub output: Output,
}

impl Streams {
    pub fn without_input(
        output: impl Fn(Stream, &[u8]) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { console_input: Stdio::null(), output: Box::new(output) }
    }
}

pub struct Sink {
    output: Output,
    writers: AtomicUsize,
}

impl Sink {
    pub fn new(output: Output) -> Arc<Self> {
        Arc::new(Self { output, writers: AtomicUsize::new(0) })
    }

    pub fn write(&self, stream: Stream, data: &[u8]) -> io::Result<()> {
        self.writers.fetch_add(1, Relaxed);
        let written = (self.output)(stream, data);
        self.writers.fetch_sub(1, Relaxed);
        written
    }

    pub fn is_behind(&self) -> bool {
        self.writers.load(Relaxed) > 0
    }

    /// A pipe that leads to `stream`, and the thread that ends when it has been read to its end.
    pub fn pipe(self: &Arc<Self>, stream: Stream) -> io::Result<(PipeWriter, JoinHandle<()>)> {
        let (mut reader, writer) = io::pipe()?;
        let sink = self.clone();
        let copy = move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                let _ = sink.write(stream, &buffer[..count]);
            }
        };
        Ok((writer, thread::Builder::new().name("output".into()).spawn(copy)?))
    }
}
