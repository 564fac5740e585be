use std::collections::BTreeSet;
use std::io::Write;

use linux_loader::bootparam::setup_header;
use proptest::prelude::*;
use rekindle_format::Digest;
use vm_memory::ByteValued;

use super::*;
use crate::boot::{LoadedGuest, command_line, load};
use crate::boot_files::BootReader;
use crate::config::BootFile;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;
const POINTER: u64 = 0xffff_ffff_8000_0000 + 2 * MIB;

fn file(bytes: &[u8]) -> BootFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    BootFile::open("file", file.path().to_owned()).unwrap()
}

/// A bzImage that unpacks itself into the memory from 16 to 24 MiB.
fn bzimage() -> Vec<u8> {
    let header = setup_header {
        setup_sects: 1,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20f,
        loadflags: 1,
        xloadflags: 1,
        initrd_addr_max: 0x7fff_ffff,
        payload_length: 3072,
        pref_address: 16 * MIB,
        init_size: 8 << 20,
        ..Default::default()
    };
    let mut image = vec![0; 4096];
    image[0x1f1..][..size_of::<setup_header>()].copy_from_slice(header.as_slice());
    image
}

/// An ELF file with one segment, at 2 MiB.
fn elf() -> Vec<u8> {
    let mut image = vec![0; 4096];
    image[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    let header = [(18, 62), (24, 2 * MIB), (32, 64), (54, 56), (56, 1)];
    let segment = [(64, 1), (88, 2 * MIB), (96, 4096), (104, 4096)];
    for (at, value) in header.into_iter().chain(segment) {
        image[at..][..4].copy_from_slice(&(value as u32).to_le_bytes());
    }
    image
}

/// The same, with a pointer at its start, and relocations after it that name the pointer.
fn relocatable() -> Vec<u8> {
    let mut image = elf();
    image[72..76].copy_from_slice(&4096_u32.to_le_bytes());
    image.extend(POINTER.to_le_bytes());
    image.resize(8192, 7);
    image.extend([0, POINTER as u32, 0].into_iter().flat_map(u32::to_le_bytes));
    image
}

fn plain(bytes: &[u8]) -> BootReader {
    BootReader::plain(&file(bytes), false).unwrap()
}

fn load_files(
    files: &mut BootFiles,
    arguments: &str,
    memory_mib: u32,
) -> Result<LoadedGuest, Error> {
    load(
        &MachineConfig { memory_mib, ..Default::default() },
        files,
        arguments,
        &[],
        VirtioLayout::Pci,
        false,
    )
}

fn boot(kernel: &[u8], initrd: &[u8], memory_mib: u32) -> Result<(u64, GuestRam), Error> {
    let mut files =
        BootFiles { kernel: plain(kernel), relocations: None, initrd: Some(plain(initrd)) };
    load_files(&mut files, "quiet", memory_mib).map(|loaded| (loaded.entry, loaded.memory))
}

/// The physical and the virtual offset that a [`relocatable`] kernel got, and whether it was told.
fn placement(kernel: &[u8], beside: Option<&[u8]>, arguments: &str) -> (u64, u64, bool) {
    let initrd = Some(plain(&[1; 3 * MIB as usize]));
    let mut files = BootFiles { kernel: plain(kernel), relocations: beside.map(plain), initrd };
    let LoadedGuest { memory, entry, .. } = load_files(&mut files, arguments, 12).unwrap();
    let params: boot_params = memory.read_obj(GuestAddress(layout::ZERO_PAGE)).unwrap();
    let pointer: u64 = memory.read_obj(GuestAddress(entry)).unwrap();
    (entry - 2 * MIB, pointer - POINTER, params.hdr.loadflags & 2 != 0)
}

#[test]
fn a_kernel_with_relocations_moves_but_stays_clear_of_the_initrd() {
    let kernel = relocatable();
    let (bare, relocations) = kernel.split_at(8192);
    for (kernel, beside) in [(&kernel[..], None), (bare, Some(relocations))] {
        let placed: Vec<_> = (0..100).map(|_| placement(kernel, beside, "-- nokaslr")).collect();
        let physical: BTreeSet<_> = placed.iter().map(|at| at.0).collect();
        assert_eq!(physical, [0, 2 * MIB, 4 * MIB].into());
        assert!(placed.iter().map(|at| at.1).collect::<BTreeSet<_>>().len() > 50);
        assert!(placed.iter().all(|at| at.1 % (2 * MIB) == 0 && at.2));
        assert_eq!(placement(kernel, beside, "quiet nokaslr"), (0, 0, false));
    }
    assert_eq!(placement(&[bare, b"a signature"].concat(), None, ""), (0, 0, false));
}

#[test]
fn a_change_anywhere_in_a_signed_kernel_is_noticed() {
    let kernel = relocatable();
    let ends_intact = |stored: &[u8], arguments| {
        let size = kernel.len() as u64;
        let digest = Digest::of(&kernel);
        let stored = file(&[b"before", stored].concat()).file;
        let kernel = BootReader::hashed("kernel".into(), stored, 6..6 + size);
        let mut files = BootFiles { kernel, relocations: None, initrd: None };
        let _ = load_files(&mut files, arguments, 12);
        files.kernel.digest() == Some(digest)
    };
    for arguments in ["", "nokaslr"] {
        assert!(ends_intact(&kernel, arguments));
        assert!(!ends_intact(&kernel[..kernel.len() - 1], arguments));
        for at in (0..128).chain([4095, 4096, 8191]).chain(8192..kernel.len()) {
            let mut changed = kernel.clone();
            changed[at] ^= 1;
            assert!(!ends_intact(&changed, arguments), "byte {at}");
        }
    }
}

#[test]
fn a_large_guest_has_ram_on_both_sides_of_the_devices() {
    for (kernel, expected_entry) in [(bzimage(), MIB + 0x200), (elf(), 2 * MIB)] {
        let (entry, memory) = boot(&kernel, b"initrd", 4096).unwrap();
        assert_eq!(entry, expected_entry);
        let params: boot_params = memory.read_obj(GuestAddress(layout::ZERO_PAGE)).unwrap();
        let map = params.e820_table[..params.e820_entries.into()].iter();
        let ram = map.filter(|entry| entry.r#type == E820_RAM).map(|ram| (ram.addr, ram.size));
        let expected = [(0, 0x9_fc00), (MIB, 3071 * MIB), (4096 * MIB, 1024 * MIB)];
        assert_eq!(ram.collect::<Vec<_>>(), expected);

        let initrd = GuestAddress(params.hdr.ramdisk_image.into());
        assert_eq!((initrd.0, { params.hdr.ramdisk_size }), (2048 * MIB - PAGE, 6));
        assert_eq!(&memory.read_obj::<[u8; 6]>(initrd).unwrap(), b"initrd");
    }
}

#[test]
fn files_that_cannot_boot_are_refused_with_the_cause() {
    let changed = |mut image: Vec<u8>, at: usize, byte| {
        image[at] = byte;
        image
    };
    for (kernel, initrd_bytes, memory_mib, cause) in [
        (Vec::new(), 0, 32, "neither an ELF file nor a bzImage"),
        (changed(elf(), 18, 183), 0, 32, "not for x86-64"),
        (changed(elf(), 27, 1), 0, 32, "entry point lies outside"),
        (elf(), 0, 1, "it needs 3 MiB"),
        (changed(bzimage(), 0x236, 0), 0, 32, "no 64-bit entry point"),
        (bzimage()[..4000].to_vec(), 0, 32, "cut short"),
        (bzimage(), 0, 23, "it needs 24 MiB"),
        (bzimage(), MIB + 1, 25, "does not fit beside the kernel"),
    ] {
        let error = boot(&kernel, &vec![0; initrd_bytes as usize], memory_mib).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    boot(&bzimage(), &vec![0; MIB as usize], 25).unwrap();
}

#[test]
fn the_machines_arguments_go_before_those_for_init() {
    let slots: Vec<_> = layout::virtio_slots().take(1).collect();
    let mmio = VirtioLayout::Mmio(&slots);
    let ours = "pci=off ro virtio_mmio.device=4K@0xc0001000:5";
    for (client, expected) in [
        ("", ours.to_owned()),
        ("a --b", format!("a --b {ours}")),
        ("a -- b -- c", format!("a {ours} -- b -- c")),
        ("a=\"é -- b\" --", format!("a=\"é -- b\" {ours} --")),
    ] {
        assert_eq!(command_line::assemble(client, &["ro".into()], mmio).unwrap(), expected);
    }
    assert!(command_line::assemble(&"a".repeat(2040), &[], mmio).is_err());
    assert_eq!(command_line::assemble("a -- b", &[], VirtioLayout::Pci).unwrap(), "a -- b");
}

#[test]
fn the_largest_acpi_tables_fit_their_place() {
    let slots = Vec::from_iter(layout::virtio_slots());
    let tables = acpi::tables(u8::MAX, VirtioLayout::Mmio(&slots), true);
    assert!(layout::ACPI_TABLES + tables.len() as u64 <= layout::RESET_VECTOR);
}

proptest! {
    #[test]
    fn a_damaged_header_is_refused_or_starts_within_ram(
        is_elf: bool,
        damage in prop::collection::vec((0..128usize, any::<u8>()), 1..12),
    ) {
        let (mut kernel, header) = if is_elf { (elf(), 0) } else { (bzimage(), 0x1f1) };
        for (at, byte) in damage {
            kernel[header + at] = byte;
        }
        if let Ok((entry, _)) = boot(&kernel, b"initrd", 32) {
            prop_assert!((MIB..32 * MIB).contains(&entry));
        }
    }
}
