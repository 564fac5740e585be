//! The KVM virtual machine: guest RAM and the in-kernel interrupt controllers.

use std::sync::Arc;

use kvm_bindings::{
    KVM_MEM_LOG_DIRTY_PAGES, KVM_PIT_SPEAKER_DUMMY, kvm_pit_config, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, VcpuFd, VmFd};
use rekindle_devices::mmio::{NOTIFY_OFFSET, Transport};
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, MmapRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{Context, Error};
use crate::layout::{self, Slot};

pub struct Vm {
    // Fields drop in this order, so KVM lets go of the memory before it is unmapped.
    pub(super) fd: VmFd,
    pub(super) memory: Arc<GuestRam>,
}

impl Vm {
    pub fn new(kvm: &Kvm, memory: GuestRam) -> Result<Self, Error> {
        let vm = Self::without_interrupts(kvm, memory)?;
        let timer = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
        vm.fd.create_irq_chip().context("KVM cannot create the interrupt controllers")?;
        vm.fd.create_pit2(timer).context("KVM cannot create the timer")?;
        Ok(vm)
    }

    /// A vCPU of such a VM leaves KVM when it halts.
    pub fn without_interrupts(kvm: &Kvm, memory: GuestRam) -> Result<Self, Error> {
        let fd = loop {
            match kvm.create_vm() {
                // It gives up whenever a signal is pending.
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created.context("KVM cannot create a VM")?,
            }
        };
        let vm = Self { fd, memory: Arc::new(memory) };
        vm.map_memory(0).context("KVM cannot take the guest's memory")?;
        vm.fd.set_tss_address(layout::KVM_TSS).context("KVM cannot place its task segment")?;
        Ok(vm)
    }

    pub fn track_dirty_pages(&self) -> Result<(), Error> {
        self.map_memory(KVM_MEM_LOG_DIRTY_PAGES).context("KVM cannot track dirty pages")?;
        self.memory.iter().for_each(|region| MmapRegion::bitmap(region).start(region.size()));
        Ok(())
    }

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
            // volatile accesses only. It outlives the guest, since each vCPU holds this `Vm`.
            unsafe { self.fd.set_user_memory_region(mapping) }?;
        }
        Ok(())
    }

    /// The caller must keep `self` for as long as the vCPU.
    pub(super) fn create_vcpu(&self, index: u8) -> Result<VcpuFd, kvm_ioctls::Error> {
        self.fd.create_vcpu(index.into())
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
