//! The KVM virtual machine: its memory, and the lines between it and the devices.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, Kvm, VmFd};
use rekindle_devices::memory::{AddressSpace, Mapping};
use rekindle_devices::transport::mmio::{MmioTransport, NOTIFY_OFFSET};
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
use rekindle_devices::written::DirtyBitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, MmapRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::arch::{self, Slot, layout};
use crate::config::MachineConfig;
use crate::error::{Context, Error};
use crate::memory::hotplug_settings;
use crate::sync::lock;

/// A word of a dirty log stands for this many bytes.
const LOG_WORD_BYTES: u64 = 64 * 4096;

/// One of KVM's memory slots.
struct MemorySlot {
    region: kvm_userspace_memory_region,
    /// Stays mapped for as long as KVM has it.
    _mapping: Mapping,
}

pub struct Vm {
    pub(super) kvm: Kvm,
    // Fields drop in this order, so KVM lets go of the memory before it is unmapped.
    pub(super) fd: VmFd,
    pub(super) memory: Arc<GuestRam>,
    /// By their numbers.
    slots: Mutex<Vec<Option<MemorySlot>>>,
    tracks_dirty_pages: AtomicBool,
}

impl Vm {
    /// It has no interrupt controllers yet. Whoever runs one of its vCPUs must keep it meanwhile.
    pub fn new(memory: GuestRam, machine: &MachineConfig) -> Result<Self, Error> {
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let fd = loop {
            match kvm.create_vm() {
                // It gives up whenever a signal is pending.
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created.context("KVM cannot create a VM")?,
            }
        };
        let tracks_dirty_pages = machine.track_dirty_pages;
        let slots = Mutex::default();
        let vm = Self {
            kvm,
            fd,
            memory: memory.into(),
            slots,
            tracks_dirty_pages: tracks_dirty_pages.into(),
        };
        let pluggable = hotplug_settings(machine).map(|settings| settings.region.start);
        for region in vm.memory.iter() {
            let address = region.start_addr().0;
            if tracks_dirty_pages {
                MmapRegion::bitmap(region).start(region.size());
            }
            if Some(address) != pluggable {
                let attached = vm.attach(address, region.get_mmap(), 0, region.len());
                attached.context("KVM cannot take the guest's memory")?;
            }
        }
        arch::prepare_vm(&vm.fd)?;
        Ok(vm)
    }

    pub fn free_slots(&self) -> usize {
        self.kvm.get_nr_memslots().saturating_sub(lock(&self.slots).iter().flatten().count())
    }

    /// For each region, a bit for each page that has changed since [`Vm::forget_changes`].
    /// KVM forgets what it has told, so the monitor's own record keeps that until it has been saved.
    pub fn changed_pages(&self) -> Result<Vec<Vec<u64>>, Error> {
        self.read_logs(DirtyBitmap::merge)
    }

    /// The same, and forgets them. The VM may be running.
    pub fn take_changed_pages(&self) -> Result<Vec<Vec<u64>>, Error> {
        self.read_logs(DirtyBitmap::take)
    }

    /// Starts the logs of changed pages, if the VM was made without.
    #[expect(unsafe_code)]
    pub fn track_changes(&self) -> Result<(), Error> {
        let mut slots = lock(&self.slots);
        self.memory.iter().for_each(|region| MmapRegion::bitmap(region).start(region.size()));
        self.tracks_dirty_pages.store(true, Ordering::Relaxed);
        for MemorySlot { region, .. } in slots.iter_mut().flatten() {
            if region.flags == 0
                && self.memory.address_in_range(GuestAddress(region.guest_phys_addr))
            {
                let logged =
                    kvm_userspace_memory_region { flags: KVM_MEM_LOG_DIRTY_PAGES, ..*region };
                // SAFETY: It is the slot that `attach` has made, but for a flag.
                let changed = unsafe { self.fd.set_user_memory_region(logged) };
                changed.context("KVM cannot log dirty pages")?;
                *region = logged;
            }
        }
        Ok(())
    }

    fn read_logs(
        &self,
        join: fn(&DirtyBitmap, &[u64]) -> Vec<u64>,
    ) -> Result<Vec<Vec<u64>>, Error> {
        let slots = lock(&self.slots);
        let regions = self.memory.iter().map(|region| {
            let mut by_guest = vec![0; region.len().div_ceil(LOG_WORD_BYTES) as usize];
            for (number, slot) in (0..).zip(slots.iter()) {
                if let Some(MemorySlot { region: slot, .. }) = *slot
                    && let Some(offset) = region.to_region_addr(GuestAddress(slot.guest_phys_addr))
                {
                    let log = self.fd.get_dirty_log(number, slot.memory_size as usize);
                    let log = log.context("KVM cannot list dirty pages")?;
                    let words = by_guest.iter_mut().skip((offset.0 / LOG_WORD_BYTES) as usize);
                    words.zip(log).for_each(|(word, logged)| *word = logged);
                }
            }
            Ok(join(MmapRegion::bitmap(region), &by_guest))
        });
        regions.collect()
    }

    pub fn forget_changes(&self) {
        self.memory.iter().for_each(|region| MmapRegion::bitmap(region).clear());
    }

    /// Each write to the result is an edge on line `irq`.
    pub fn interrupt_line(&self, irq: u32) -> Result<EventFd, Error> {
        let failure = format!("cannot connect interrupt {irq}");
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).context(&failure)?;
        self.fd.register_irqfd(&line, irq).context(&failure)?;
        Ok(line)
    }

    /// Wires `device` up so that neither its notifications nor its interrupts stop a vCPU.
    pub fn plug(&self, device: Box<dyn VirtioDevice>, slot: Slot) -> Result<MmioTransport, Error> {
        let failure = "cannot connect a virtio device";
        let line = self.interrupt_line(slot.irq)?;
        let transport = MmioTransport::new(device, self.memory.clone(), line).context(failure)?;
        let notify = IoEventAddress::Mmio(slot.address + NOTIFY_OFFSET);
        for (queue, kick) in (0u32..).zip(transport.kicks()) {
            self.fd.register_ioevent(kick, &notify, queue).context(failure)?;
        }
        Ok(transport)
    }
}

#[expect(unsafe_code)]
impl AddressSpace for Vm {
    fn find_room(&self, len: u64) -> u64 {
        let slots = lock(&self.slots);
        let regions = slots.iter().flatten().map(|slot| slot.region);
        let mut taken = Vec::from_iter(regions.map(|it| (it.guest_phys_addr, it.memory_size)));
        taken.sort_unstable();
        let above_ram = layout::device_memory_above(self.memory.last_addr().0 + 1);
        taken.into_iter().fold(above_ram, |start, (address, taken)| {
            let overlaps = address < start.saturating_add(len) && start < address + taken;
            if overlaps { layout::device_memory_above(address + taken) } else { start }
        })
    }

    fn attach(&self, address: u64, mapping: Mapping, offset: u64, len: u64) -> io::Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > mapping.size() as u64) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let is_ram = self.memory.address_in_range(GuestAddress(address));
        let mut slots = lock(&self.slots);
        let flags = match mapping.prot() & libc::PROT_WRITE {
            0 => KVM_MEM_READONLY,
            _ if is_ram && self.tracks_dirty_pages.load(Ordering::Relaxed) => {
                KVM_MEM_LOG_DIRTY_PAGES
            }
            _ => 0,
        };
        let number = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        let region = kvm_userspace_memory_region {
            slot: number as u32,
            flags,
            guest_phys_addr: address,
            memory_size: len,
            userspace_addr: mapping.as_ptr() as u64 + offset,
        };
        // SAFETY: The range lies in `mapping`, which Rust reaches by volatile accesses only. The
        // slot keeps it mapped, and each vCPU's thread holds this VM. KVM refuses an overlap.
        unsafe { self.fd.set_user_memory_region(region) }?;
        slots[number] = Some(MemorySlot { region, _mapping: mapping });
        Ok(())
    }

    fn detach(&self, address: u64) {
        let mut slots = lock(&self.slots);
        let is_it = |slot: &Option<MemorySlot>| {
            slot.as_ref().is_some_and(|it| it.region.guest_phys_addr == address)
        };
        let Some(number) = slots.iter().position(is_it) else { return };
        let empty = kvm_userspace_memory_region { slot: number as u32, ..Default::default() };
        // SAFETY: A size of zero deletes the slot. If that fails, its mapping is kept.
        if unsafe { self.fd.set_user_memory_region(empty) }.is_ok() {
            slots[number] = None;
        }
    }
}
