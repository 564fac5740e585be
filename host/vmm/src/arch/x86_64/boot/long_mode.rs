//! The processor state that a 64-bit kernel expects at its entry point: flat segments, and paging
//! with the first four GiB mapped one to one.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::VcpuFd;

use crate::arch::layout;

const PAGE: u64 = 4096;
const ENTRIES: u64 = 512;
const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;

const CR0_PROTECTED: u64 = 1;
const CR0_EXTENSION_TYPE: u64 = 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE_ENABLED_AND_ACTIVE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_RESERVED: u64 = 1 << 1;

/// The boot protocol fixes the selectors: 0x10 for code and 0x18 for data.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

pub fn gdt() -> Vec<u8> {
    GDT.into_iter().flat_map(u64::to_le_bytes).collect()
}

pub fn page_tables() -> Vec<u8> {
    let table = |page: u64| (layout::PAGE_TABLES + page * PAGE) | PRESENT_WRITABLE;
    let top = (0..ENTRIES).map(|index| if index == 0 { table(1) } else { 0 });
    let gibibytes = (0..ENTRIES).map(|index| if index < 4 { table(2 + index) } else { 0 });
    let pages = (0..4 * ENTRIES).map(|index| index << 21 | LARGE_PAGE | PRESENT_WRITABLE);
    top.chain(gibibytes).chain(pages).flat_map(u64::to_le_bytes).collect()
}

/// The vCPU is fresh from its reset, and memory has [`gdt`] and [`page_tables`].
pub fn enter_at(vcpu: &VcpuFd, entry: u64) -> Result<(), kvm_ioctls::Error> {
    vcpu.set_sregs(&special_registers(vcpu.get_sregs()?))?;
    vcpu.set_regs(&registers(entry))
}

fn registers(entry: u64) -> kvm_regs {
    kvm_regs {
        rip: entry,
        rsi: layout::ZERO_PAGE,
        rsp: layout::STACK_TOP,
        rflags: RFLAGS_RESERVED,
        ..Default::default()
    }
}

fn special_registers(at_reset: kvm_sregs) -> kvm_sregs {
    let code = segment(2);
    let data = segment(3);
    kvm_sregs {
        cs: code,
        ds: data,
        es: data,
        fs: data,
        gs: data,
        ss: data,
        gdt: kvm_dtable { base: layout::GDT, limit: size_of_val(&GDT) as u16 - 1, padding: [0; 3] },
        // With no handlers, a fault ends the VM.
        idt: kvm_dtable::default(),
        cr0: CR0_PROTECTED | CR0_EXTENSION_TYPE | CR0_PAGING,
        cr3: layout::PAGE_TABLES,
        cr4: CR4_PAE,
        efer: EFER_LONG_MODE_ENABLED_AND_ACTIVE,
        ..at_reset
    }
}

/// A segment register as it is once entry `index` of the GDT has been loaded into it.
fn segment(index: usize) -> kvm_segment {
    let bits = |at: u32, count: u32| (GDT[index] >> at & ((1 << count) - 1)) as u8;
    kvm_segment {
        selector: index as u16 * 8,
        limit: u32::MAX,
        type_: bits(40, 4),
        s: bits(44, 1),
        present: bits(47, 1),
        l: bits(53, 1),
        db: bits(54, 1),
        g: bits(55, 1),
        ..Default::default()
    }
}
