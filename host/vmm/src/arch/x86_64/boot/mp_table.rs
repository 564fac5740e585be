//! The MultiProcessor table, from which a kernel without ACPI learns of its vCPUs and interrupts.

use crate::arch::layout::{IO_APIC, IO_APIC_LINES, LOCAL_APIC, MP_TABLE};

const VERSION: u8 = 4;
const POINTER_BYTES: usize = 16;
const HEADER_BYTES: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;
const ENABLED: u8 = 1;
const BOOTS: u8 = 2;
const NMI: u8 = 1;
const FROM_PIC: u8 = 3;

/// The bytes that belong at [`MP_TABLE`]: at most one KiB.
pub fn table(vcpus: u8) -> Vec<u8> {
    let processor = |id| {
        let flags = if id == 0 { ENABLED | BOOTS } else { ENABLED };
        [&[PROCESSOR, id, 0x14, flags][..], &[0; 16]].concat()
    };
    let mut entries: Vec<_> = (0..vcpus).map(processor).collect();
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push([[IO_APIC_ENTRY, 0, 0x11, ENABLED], IO_APIC.to_le_bytes()].concat());
    entries.extend((0..IO_APIC_LINES as u8).map(|line| vec![INTERRUPT, 0, 0, 0, 0, line, 0, line]));
    entries.push(vec![LOCAL_INTERRUPT, FROM_PIC, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, 0xff, 1]);

    let count = entries.len() as u16;
    let entries = entries.concat();
    let length = (HEADER_BYTES + entries.len()) as u16;
    let table = [
        &b"PCMP"[..],
        &length.to_le_bytes(),
        &[VERSION, 0],
        b"REKINDLEMICROVM     ",
        &[0; 6],
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ];
    let address = MP_TABLE as u32 + POINTER_BYTES as u32;
    let pointer = [&b"_MP_"[..], &address.to_le_bytes(), &[1, VERSION], &[0; 6]];
    [with_checksum(pointer.concat(), 10), with_checksum(table.concat(), 7)].concat()
}

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes.iter().fold(0, |rest: u8, byte| rest.wrapping_sub(*byte));
    bytes
}
