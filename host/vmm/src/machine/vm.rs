//! The KVM virtual machine: its RAM, and the lines between it and the devices.

use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, Kvm, VmFd};
use rekindle_devices::mmio::{NOTIFY_OFFSET, Transport};
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, MmapRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::arch::{self, Slot};
use crate::error::{Context, Error};

pub struct Vm {
    pub(super) kvm: Kvm,
    // Fields drop in this order, so KVM lets go of the memory before it is unmapped.
    pub(super) fd: VmFd,
    pub(super) memory: Arc<GuestRam>,
}

impl Vm {
    /// It has no interrupt controllers yet. Whoever runs one of its vCPUs must keep it meanwhile.
    pub fn new(memory: GuestRam) -> Result<Self, Error> {
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let fd = loop {
            match kvm.create_vm() {
                // It gives up whenever a signal is pending.
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created.context("KVM cannot create a VM")?,
            }
        };
        let vm = Self { kvm, fd, memory: Arc::new(memory) };
        vm.map_memory(0).context("KVM cannot take the guest's memory")?;
        arch::prepare_vm(&vm.fd)?;
        Ok(vm)
    }

    pub fn track_dirty_pages(&self) -> Result<(), Error> {
        self.map_memory(KVM_MEM_LOG_DIRTY_PAGES).context("KVM cannot track dirty pages")?;
        self.memory.iter().for_each(|region| MmapRegion::bitmap(region).start(region.size()));
        Ok(())
    }

    /// For each region, a bit for each page that has changed since [`Vm::forget_changes`].
    /// KVM forgets what it has told, so the monitor's own record keeps that until it has been saved.
    pub fn changed_pages(&self) -> Result<Vec<Vec<u64>>, Error> {
        let regions = (0..).zip(self.memory.iter()).map(|(slot, region)| {
            let by_guest = self.fd.get_dirty_log(slot, region.size());
            Ok(MmapRegion::bitmap(region).merge(&by_guest.context("KVM cannot list dirty pages")?))
        });
        regions.collect()
    }

    pub fn forget_changes(&self) {
        self.memory.iter().for_each(|region| MmapRegion::bitmap(region).clear());
    }

    #[allow(unsafe_code)]
    fn map_memory(&self, flags: u32) -> Result<(), kvm_ioctls::Error> {
        for (slot, region) in (0..).zip(self.memory.iter()) {
            let mapping = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: The region is a whole mapping that overlaps no other, and Rust reaches it by
            // volatile accesses only. It outlives the guest, since each vCPU's thread holds this.
            unsafe { self.fd.set_user_memory_region(mapping) }?;
        }
        Ok(())
    }

    /// Each write to the result is an edge on line `irq`.
    pub fn interrupt_line(&self, irq: u32) -> Result<EventFd, Error> {
        let failure = format!("cannot connect interrupt {irq}");
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).context(&failure)?;
        self.fd.register_irqfd(&line, irq).context(&failure)?;
        Ok(line)
    }

    /// Wires `device` up so that neither its notifications nor its interrupts stop a vCPU.
    pub fn plug(&self, device: Box<dyn VirtioDevice>, slot: Slot) -> Result<Transport, Error> {
        let failure = "cannot connect a virtio device";
        let line = self.interrupt_line(slot.irq)?;
        let transport = Transport::new(device, self.memory.clone(), line).context(failure)?;
        let notify = IoEventAddress::Mmio(slot.address + NOTIFY_OFFSET);
        for (queue, kick) in (0u32..).zip(transport.kicks()) {
            self.fd.register_ioevent(kick, &notify, queue).context(failure)?;
        }
        Ok(transport)
    }
}
