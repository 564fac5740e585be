//! Runs the recovery VM, which takes a release's boot files out of its file system.
//!
//! What it parses is a tenant's, so it may be taken over, and is treated as any guest is. It gets one
//! read-only disk, bounded memory and bounded time, and its output is believed only by its digest.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kvm_ioctls::{VcpuExit, VcpuFd};
use rekindle_devices::block::{Block, Cache, Settings};
use rekindle_devices::transport::mmio::MmioTransport;
use rekindle_devices::virtio::GuestRam;
use rekindle_disk::drive::BootImage;
use rekindle_format::{Boot, BootFile};
use rekindle_handover::{self as handover, Job};
use rekindle_kernel::Elf;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::time::{ClockId, clock_gettime};
use vm_memory::{Bytes, FileOffset, GuestAddress};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vmm_sys_util::signal::Killable;

use super::vm::Vm;
use crate::arch::{self, RecoveryExit};
use crate::config::MachineConfig;
use crate::error::{Context, Error};
use crate::sandbox::Role;
use crate::threads;

static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/recovery-vm"));

/// Of processor time. The slowest format, xz, takes a fiftieth of that for each MiB.
const BASE_TIME: Duration = Duration::from_secs(10);
const TIME_PER_MIB: Duration = Duration::from_secs(1);
/// With its waits for the disk, each of which has a deadline of its own.
const RUN_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_MESSAGE: usize = 512;

/// Returns a sealed memory file that should hold the unpacked files, end to end.
pub fn run(image: &BootImage, boot: &Boot) -> Result<File, Error> {
    let (disk, status) = image.open_stream(boot)?;
    let failure = format!("cannot get the boot files of {}", image.release());
    let settings = Settings { serial: "boot".to_owned(), cache: Cache::Unsafe };
    let device = Block::new(Box::new(disk), &settings).context(&failure)?;
    let job = Job {
        partition: boot.partition,
        kernel: describe(&boot.kernel),
        initrd: boot.initrd.as_ref().map(describe),
    };
    let outcome = recover(&job, device).map_err(|why| match status.status().reads.failed_because {
        Some(cause) => format!("{why}: {cause}"),
        None => why.to_string(),
    });
    outcome.context(failure)
}

fn describe(file: &BootFile) -> handover::File<'_> {
    handover::File { path: &file.path, size: file.size }
}

fn recover(job: &Job, device: Block) -> Result<File, Error> {
    let failure = "cannot make room for them";
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let output = File::from(rustix::fs::memfd_create("boot-files", flags).context(failure)?);
    let mapped = job.output_size().next_multiple_of(4096);
    output.set_len(mapped).context(failure)?;
    let shared = FileOffset::new(output.try_clone().context(failure)?, 0);
    let memory = GuestRam::from_ranges_with_files([
        (GuestAddress(0), (handover::HEAP + job.heap_size()) as usize, None),
        (GuestAddress(handover::OUTPUT), mapped as usize, Some(shared)),
    ]);
    let memory = memory.context(failure)?;
    let entry = load(&memory, job).context("cannot load the recovery VM")?;

    let mib = job.output_size().div_ceil(1 << 20) as u32;
    Guest::new(memory, entry, device)?.run_on_thread(BASE_TIME + TIME_PER_MIB * mib)?;
    // This fails unless the VM's mapping is gone.
    let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW;
    rustix::fs::fcntl_add_seals(&output, seals).context("cannot seal them")?;
    Ok(output)
}

fn load(memory: &GuestRam, job: &Job) -> Option<u64> {
    let write = |address, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(address)).ok();
    let elf = Elf::parse(PROGRAM).ok()?;
    for segment in &elf.segments {
        write(
            segment.address,
            PROGRAM.get(segment.file.start as usize..segment.file.end as usize)?,
        )?;
    }
    write(handover::JOB, &job.encode()?)?;
    Some(elf.entry)
}

struct Guest {
    vcpu: VcpuFd,
    device: MmioTransport,
    device_finished: EventFd,
    /// Waits for that, or for a signal.
    epoll: Epoll,
    message: Vec<u8>,
    /// Drops last, since it keeps the memory mapped.
    _vm: Vm,
}

impl Guest {
    fn new(memory: GuestRam, entry: u64, device: Block) -> Result<Self, Error> {
        let failure = "cannot set up the recovery VM";
        let device_finished = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context(failure)?;
        let epoll = Epoll::new().context(failure)?;
        let readable = EpollEvent::new(EventSet::IN, 0);
        epoll.ctl(ControlOperation::Add, device_finished.as_raw_fd(), readable).context(failure)?;
        let line = device_finished.try_clone().context(failure)?;
        let device = MmioTransport::new(Box::new(device), Arc::new(memory.clone()), line);
        let vm = Vm::new(memory, &MachineConfig::default())?;
        let vcpu = arch::recovery::create_vcpu(&vm.kvm, &vm.fd, &vm.memory, entry)?;
        let device = device.context(failure)?;
        Ok(Self { vcpu, device, device_finished, epoll, message: Vec::new(), _vm: vm })
    }

    /// Signals the thread now and then, so that it looks at the time whatever the guest does.
    fn run_on_thread(self, allowance: Duration) -> Result<(), Error> {
        let signal = threads::kick_signal()?;
        let (report, outcome) = mpsc::sync_channel(1);
        let thread =
            threads::spawn(Role::Recovery, move || drop(report.send(self.run(allowance))))?;
        loop {
            match outcome.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => drop(thread.kill(signal)),
                outcome => return outcome.context("the recovery VM was lost")?,
            }
        }
    }

    fn run(mut self, allowance: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + RUN_TIMEOUT;
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        while used() < allowance && Instant::now() < deadline {
            if let ControlFlow::Break(outcome) = self.step() {
                return outcome;
            }
        }
        Err(Error::new("the recovery VM ran out of time; the file system may loop"))
    }

    fn step(&mut self) -> ControlFlow<Result<(), Error>> {
        let register = |address: u64| address.wrapping_sub(handover::DEVICE);
        let is_device = |address| register(address) < handover::DEVICE_SIZE as u64;
        let fail = |why: String| ControlFlow::Break(Err(Error::new(why)));
        match self.vcpu.run() {
            Ok(VcpuExit::MmioRead(at, data)) if is_device(at) => {
                self.device.read(register(at), data)
            }
            Ok(VcpuExit::MmioWrite(at, data)) if is_device(at) => {
                self.device.write(register(at), data)
            }
            Ok(exit) => match arch::recovery::decode_exit(exit) {
                RecoveryExit::WaitsForDisk => {
                    let _ = self.epoll.wait(-1, &mut [EpollEvent::default()]);
                    let _ = self.device_finished.read();
                }
                RecoveryExit::Message(text) => {
                    self.message.extend(text.iter().take(MAX_MESSAGE - self.message.len()));
                }
                RecoveryExit::Done => return ControlFlow::Break(Ok(())),
                RecoveryExit::Failed => return fail(String::from_utf8_lossy(&self.message).into()),
                RecoveryExit::Crashed(how) => return fail(format!("the recovery VM {how}")),
            },
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(error) => return fail(format!("the recovery VM failed: {error}")),
        }
        ControlFlow::Continue(())
    }
}
