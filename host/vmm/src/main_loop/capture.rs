//! Copies a running VM for a checkpoint or a fork, and hands the files to the client.
//!
//! Memory and the drive are copied while the guest runs, and then again what it has changed meanwhile.
//! It is paused only for the last of that. The files have no names, so they go when the client does.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rekindle_disk::drive::DriveHandle;
use rekindle_disk::overlay::Overlay;
use rekindle_format::snapshot::{self, DriveRelease};
use rekindle_format::{
    BLOCK_BYTES, BLOCK_SIZE, Block, BlockSet, Digest, SPAN_BYTES, Slots, is_zero,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde_json::{Value, json};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::{MainLoop, Running, Step};
use crate::config::{Backing, CaptureBody, CapturePurpose, Captured, Config};
use crate::error::{Context, Error, ensure};
use crate::monitor::Phase;
use crate::sandbox::Role;
use crate::snapshot::memory_file::{self, Region};
use crate::sync::lock;
use crate::threads;

/// The guest is paused once a round has had no more blocks than this, or after so many rounds.
const FEW_BLOCKS: usize = 64;
const MAX_ROUNDS: usize = 5;
/// The drive's requests wait while so many spans are copied.
const SPANS_AT_ONCE: usize = 8;

enum MemoryCopy {
    /// For clones to map.
    Whole(File),
    Changes(Box<Overlay>, File),
}

struct Capture<'a> {
    vm: &'a Running,
    drive_id: &'a str,
    drive: Arc<Mutex<Overlay>>,
    memory: MemoryCopy,
}

impl MainLoop {
    pub(crate) fn capture(&mut self, body: &CaptureBody) -> Result<Step, Error> {
        let main_loop = self.handle();
        let vm = self.running()?;
        let client = rekindle_disk::os::socket::connect(&body.socket)
            .context(format_args!("cannot reach {}", body.socket.display()))?;
        let was_running = vm.monitor.phase() == Phase::Running;
        let captured = vm.capture(body, &client, was_running).and_then(|captured| {
            // An earlier hold may be about to end, and a VM that its user has paused stays so.
            if body.hold && (was_running || vm.holds.get() > 0) {
                threads::spawn(Role::Opener, move || {
                    let mut closed = [PollFd::new(&client, PollFlags::RDHUP)];
                    while poll(&mut closed, None).is_err() {}
                    let resume = |main: &mut Self| {
                        main.running.iter().try_for_each(Running::release_hold)?;
                        Ok(Step::Done(None))
                    };
                    main_loop.submit_waiting(Box::new(resume));
                })?;
                vm.holds.update(|count| count + 1);
            }
            Ok(captured)
        });
        if captured.is_err() && was_running && vm.monitor.phase() == Phase::Paused {
            vm.set_paused(false)?;
        }
        Ok(Step::Done(Some(json!(captured?))))
    }
}

impl Running {
    fn release_hold(&self) -> Result<(), Error> {
        self.holds.update(|count| count - 1);
        if self.holds.get() == 0 { self.set_paused(false) } else { Ok(()) }
    }

    fn capture(
        &self,
        body: &CaptureBody,
        client: &UnixStream,
        was_running: bool,
    ) -> Result<Captured, Error> {
        let config = self.monitor.config();
        config.ensure_savable()?;
        let (drive_id, handle) = self.only_verified_drive(&config)?;
        let folder = body.socket.parent().unwrap_or(Path::new("."));
        let (mut capture, drive_file) =
            Capture::new(self, drive_id, &handle, folder, body.purpose).context("cannot begin")?;
        let is_checkpoint = body.purpose == CapturePurpose::Checkpoint;

        self.machine.vm.track_changes()?;
        // The log of changes is this one's from here on.
        self.has_base.set(false);
        capture.take_changes()?;
        let since = is_checkpoint.then(|| self.marks.borrow_mut().build_on(body.since)).flatten();
        let is_full = since.is_none();
        let (pages, blocks) = since.map(|it| (it.pages, it.blocks)).unzip();
        if is_full {
            self.pager.iter().try_for_each(|pager| pager.fill())?;
        }
        let blocks = blocks.flatten().map_or_else(|| capture.on_overlay(Overlay::blocks), Ok)?;
        capture.copy(&pages.unwrap_or_else(|| self.all_pages()), &blocks, is_full)?;
        for _ in 1..MAX_ROUNDS {
            if capture.copy_changes()? <= FEW_BLOCKS {
                break;
            }
        }

        let paused_at = Instant::now();
        if was_running {
            self.set_paused(true)?;
        }
        // Before the memory, which KVM may still write to as it gives up its state.
        let mut machine = self.save_machine(&config)?;
        capture.copy_changes()?;
        if was_running && !body.hold {
            self.set_paused(false)?;
        }
        let pause_us = paused_at.elapsed().as_micros() as u64;
        let id = Digest(rekindle_disk::os::random::array().context("cannot name it")?);
        if is_checkpoint {
            self.marks.borrow_mut().add(id);
            forget_origins(&mut machine.config);
        }

        let status = handle.status();
        let release = DriveRelease {
            name: status.name,
            version: status.version,
            root_hash: status.root_hash,
            layer: Some(lock(&capture.drive).identity()),
        };
        let drives = config.drives().map(|drive| snapshot::Drive {
            id: drive.id.clone(),
            release: (drive.id == drive_id).then(|| release.clone()),
        });
        let state = self.describe(&config, drives.collect(), machine, false);
        let state = state.encode().context("cannot write the state")?;
        capture.send(&state, &drive_file, client).context("cannot hand its files over")?;
        Ok(Captured { id, is_full, pause_us, ancestors: handle.opened().ancestors.clone() })
    }

    fn only_verified_drive<'a>(&self, config: &'a Config) -> Result<(&'a str, DriveHandle), Error> {
        let (verified, plain): (Vec<_>, Vec<_>) =
            config.drives().partition(|drive| matches!(drive.backing, Backing::Verified(_)));
        ensure!(config.pmem.is_empty(), "it has pmem, whose content is no part of the VM");
        let [drive] = verified[..] else {
            let count = verified.len();
            return Err(Error::new(format!("it has {count} verified drives, and must have one")));
        };
        // The client vouches for those that the guest can write, such as a mailbox.
        for id in plain.iter().map(|drive| &drive.id) {
            let flushed = self.devices.drives[id].with_disk(|disk| disk.freeze(None)).flatten();
            flushed.context(format_args!("cannot flush drive {id}"))?;
        }
        let handle = self.monitor.state().drives.get(&drive.id).cloned();
        Ok((&drive.id, handle.context("its drive is not open")?))
    }

    fn all_pages(&self) -> BlockSet {
        let spans = memory_file::size(self.machine.memory()) / SPAN_BYTES;
        (0..spans).map(|span| (span, !Slots::NONE)).collect()
    }
}

impl<'a> Capture<'a> {
    /// Also returns the file of the drive's copy.
    fn new(
        vm: &'a Running,
        drive_id: &'a str,
        handle: &DriveHandle,
        folder: &Path,
        purpose: CapturePurpose,
    ) -> io::Result<(Self, File)> {
        let (drive, drive_file) = handle.scratch_overlay(folder, handle.status().size)?;
        let size = memory_file::size(vm.machine.memory());
        let memory = match purpose {
            CapturePurpose::Checkpoint => {
                let (overlay, file) = handle.scratch_overlay(folder, size)?;
                MemoryCopy::Changes(overlay.into(), file)
            }
            CapturePurpose::Fork => {
                let file = sealable("forked_memory")?;
                file.set_len(size).map(|()| MemoryCopy::Whole(file))?
            }
        };
        Ok((Self { vm, drive_id, drive: Arc::new(drive.into()), memory }, drive_file))
    }

    /// A read-only drive may have none.
    fn on_overlay<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Overlay) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let drive = &self.vm.devices.drives[self.drive_id];
        let outcome = drive.with_disk(|disk| disk.overlay().map(work).transpose()).flatten();
        Ok(outcome
            .context(format_args!("cannot copy drive {}", self.drive_id))?
            .unwrap_or_default())
    }

    /// The pages and the blocks that have changed since the last call.
    fn take_changes(&self) -> Result<(BlockSet, BlockSet), Error> {
        let taken = self.vm.machine.vm.take_changed_pages().and_then(|log| {
            let words = log.concat();
            let slots = |[low, high]: [u64; 2]| Slots(u128::from(high) << 64 | u128::from(low));
            // Regions come in whole MiB, and so in whole spans.
            let pages = (0..).zip(words.as_chunks().0.iter().copied().map(slots)).collect();
            Ok((pages, self.on_overlay(|overlay| Ok(overlay.take_changed()))?))
        });
        let mut marks = self.vm.marks.borrow_mut();
        match &taken {
            Ok((pages, blocks)) => marks.note(pages, blocks),
            Err(_) => *marks = Default::default(),
        }
        taken
    }

    /// Returns how many pages and blocks that were.
    fn copy_changes(&mut self) -> Result<usize, Error> {
        let (pages, blocks) = self.take_changes()?;
        self.copy(&pages, &blocks, false).map(|()| pages.len() + blocks.len())
    }

    /// In a copy of the memory that `is_empty`, zeros are left out.
    fn copy(&mut self, pages: &BlockSet, blocks: &BlockSet, is_empty: bool) -> Result<(), Error> {
        self.copy_pages(pages, is_empty).context("cannot copy the memory")?;
        Vec::from_iter(blocks.spans()).chunks(SPANS_AT_ONCE).try_for_each(|spans| {
            let blocks = BlockSet::from_iter(spans.iter().copied());
            let copy = self.drive.clone();
            self.on_overlay(move |overlay| overlay.copy_blocks(&blocks, &mut lock(&copy)))
        })
    }

    fn copy_pages(&mut self, pages: &BlockSet, is_empty: bool) -> io::Result<()> {
        let memory = self.vm.machine.memory();
        let regions = Region::of(memory);
        let unplugged = self.vm.unplugged();
        let mut buffer = Vec::new();
        for run in pages.runs() {
            let offset = run.start * BLOCK_BYTES;
            let region = regions.iter().find(|region| region.in_file().contains(&offset));
            let region = region.ok_or(io::ErrorKind::InvalidInput)?;
            let address = region.guest_address + offset - region.offset;
            if memory_file::is_within(&unplugged, address) {
                continue;
            }
            buffer.resize((run.end - run.start) as usize, [0; BLOCK_SIZE]);
            let read = memory.read_slice(buffer.as_flattened_mut(), GuestAddress(address));
            read.map_err(io::Error::other)?;
            let mut first = run.start;
            for alike in buffer.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
                if !(is_empty && is_zero(&alike[0])) {
                    self.memory.put(first, alike)?;
                }
                first += alike.len() as u64;
            }
        }
        Ok(())
    }

    fn send(self, state: &[u8], drive: &File, client: &UnixStream) -> io::Result<()> {
        lock(&self.drive).store_map()?;
        let memory = match self.memory {
            MemoryCopy::Whole(file) => fcntl_add_seals(&file, UNCHANGEABLE).map(|()| file)?,
            MemoryCopy::Changes(mut overlay, file) => overlay.store_map().map(|()| file)?,
        };
        let mut state_file = sealable("state")?;
        state_file.write_all(state)?;
        let files = [&state_file, &memory, drive].map(AsRawFd::as_raw_fd);
        Ok(client.send_with_fds(&[&b"\n"[..]], &files).map(drop)?)
    }
}

impl MemoryCopy {
    fn put(&mut self, first: u64, pages: &[Block]) -> io::Result<()> {
        match self {
            Self::Whole(file) => file.write_all_at(pages.as_flattened(), first * BLOCK_BYTES),
            Self::Changes(overlay, _) => overlay.put(first, pages),
        }
    }
}

const UNCHANGEABLE: SealFlags =
    SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW).union(SealFlags::SEAL);

fn sealable(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// Their addresses may hold this host's credentials, and no other host uses them.
fn forget_origins(config: &mut Value) {
    match config {
        Value::Object(fields) => {
            fields.remove("origins");
            fields.values_mut().for_each(forget_origins);
        }
        Value::Array(items) => items.iter_mut().for_each(forget_origins),
        _ => {}
    }
}
