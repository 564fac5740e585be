//! What the monitor and the recovery VM tell each other. Both are built together, so none of it is
//! versioned.
//!
//! The VM starts in long mode with its first four GiB mapped one to one. It has one virtio-mmio block
//! device and no interrupts: `hlt` returns when the device has finished a request. It reads a [`Job`],
//! writes the unpacked kernel and then the initrd to [`OUTPUT`], and writes to [`EXIT_PORT`].

#![no_std]

/// Text written here, a byte at a time, says why the VM fails.
pub const MESSAGE_PORT: u16 = 0x700;
/// Takes one byte: [`DONE`], or any other for a failure.
pub const EXIT_PORT: u16 = 0x701;
pub const DONE: u8 = 0;

/// Guest addresses. The program is linked into the MiB below the stack.
pub const JOB: u64 = 0x2_0000;
pub const PROGRAM: u64 = 1 << 20;
pub const STACK_TOP: u64 = 4 << 20;
pub const HEAP: u64 = STACK_TOP;
pub const OUTPUT: u64 = 1 << 30;
pub const DEVICE: u64 = 3 << 30;
pub const DEVICE_SIZE: usize = 0x1000;

pub const JOB_SIZE: usize = 16 << 10;
/// How much larger a kernel's file may be than what it unpacks to.
pub const PACKING_OVERHEAD: u64 = 1 << 20;
/// zstd keeps up to 128 MiB of its output, in a buffer that grows by doubling.
const WORKING_MEMORY: u64 = 544 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job<'a> {
    pub partition: Option<u32>,
    pub kernel: File<'a>,
    pub initrd: Option<File<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File<'a> {
    pub path: &'a str,
    /// Of what it unpacks to.
    pub size: u64,
}

impl<'a> Job<'a> {
    pub fn heap_size(&self) -> u64 {
        self.kernel.size.next_multiple_of(1 << 20) + PACKING_OVERHEAD + WORKING_MEMORY
    }

    pub fn output_size(&self) -> u64 {
        self.kernel.size + self.initrd.map_or(0, |initrd| initrd.size)
    }

    /// The partition or zero, then each file's size and its path with a NUL. `None` if it is too long.
    pub fn encode(&self) -> Option<[u8; JOB_SIZE]> {
        let mut encoded = [0; JOB_SIZE];
        let mut room = &mut encoded[..];
        let mut put = |bytes: &[u8]| {
            room.split_off_mut(..bytes.len()).map(|field| field.copy_from_slice(bytes))
        };
        put(&self.partition.unwrap_or(0).to_le_bytes())?;
        for file in [self.kernel, self.initrd.unwrap_or(File { path: "", size: 0 })] {
            put(&file.size.to_le_bytes())?;
            put(file.path.as_bytes())?;
            put(&[0])?;
        }
        Some(encoded)
    }

    pub fn decode(encoded: &'a [u8]) -> Option<Self> {
        let (partition, mut rest) = encoded.split_first_chunk()?;
        let mut file = || {
            let (size, text) = rest.split_first_chunk()?;
            let path = core::ffi::CStr::from_bytes_until_nul(text).ok()?.to_str().ok()?;
            rest = &text[path.len() + 1..];
            Some(File { path, size: u64::from_le_bytes(*size) })
        };
        Some(Self {
            partition: Some(u32::from_le_bytes(*partition)).filter(|&number| number != 0),
            kernel: file()?,
            initrd: Some(file()?).filter(|initrd| !initrd.path.is_empty()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_comes_back() {
        let kernel = File { path: "/é", size: 1 << 33 };
        let initrd = File { path: "/i", size: 2 };
        for (partition, initrd) in [(None, None), (Some(3), Some(initrd))] {
            let job = Job { partition, kernel, initrd };
            assert_eq!(Job::decode(&job.encode().unwrap()), Some(job));
        }
    }
}
