//! The ACPI tables of a hardware-reduced machine. They tell the guest of its processors, its
//! devices, and how to power off and reset.

use acpi_tables::aml::{
    self, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Memory32Fixed, Method, Name,
    Notify, Package, Path, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::tpm2::{PlatformClass, StartMethod, Tpm2};
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use rekindle_devices::tpm::crb;
use rekindle_devices::transport::mmio;

use crate::arch::{VirtioLayout, layout};

const OEM: [u8; 6] = *b"REKNDL";
const MODEL: [u8; 8] = *b"MICROVM ";
const REVISION: u32 = 1;
const TABLE_HEADER_BYTES: u32 = 36;
const HAS_KEYBOARD_CONTROLLER: u16 = 1 << 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The bytes that belong at [`layout::ACPI_TABLES`].
pub fn tables(vcpus: u8, virtio: VirtioLayout, has_tpm: bool) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(virtio, has_tpm));
    let mut xsdt = XSDT::new(OEM, MODEL, REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(vcpus)));
    if has_tpm {
        let class = PlatformClass::Client;
        let control = layout::TPM.start + crb::CONTROL_AREA;
        xsdt.add_entry(append(&Tpm2::new(OEM, MODEL, REVISION, class, control, StartMethod::Crb)));
    }

    let mut root_pointer = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut root_pointer);
    bytes[..root_pointer.len()].copy_from_slice(&root_pointer);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, MODEL, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two say that there are no such buttons in fixed hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (HAS_KEYBOARD_CONTROLLER | NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_COMMAND;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

fn madt(vcpus: u8) -> impl Aml {
    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, MODEL, REVISION, local_apic);
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    for index in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(index, index, EnabledStatus::Enabled));
    }
    madt
}

fn dsdt(virtio: VirtioLayout, has_tpm: bool) -> impl Aml {
    let mut code = Vec::new();
    Name::new("_S5_".into(), &Package::new(vec![&layout::SLEEP_TYPE_OFF])).to_aml_bytes(&mut code);

    let first_port = layout::SERIAL_PORTS.start;
    let ports = IO::new(first_port, first_port, 1, layout::SERIAL_PORTS.len() as u8);
    device(&mut code, "COM1", &EISAName::new("PNP0501"), &[&ports], layout::SERIAL_IRQ);
    let [data, command] =
        [layout::KEYBOARD_PORT, layout::RESET_PORT].map(|at| IO::new(at, at, 1, 1));
    device(&mut code, "KBD0", &EISAName::new("PNP0303"), &[&data, &command], layout::KEYBOARD_IRQ);
    events(&mut code);
    if has_tpm {
        let registers = Memory32Fixed::new(true, layout::TPM.start as u32, crb::SIZE as u32);
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(vec![&registers]));
        Device::new("\\_SB_.TPM0".into(), vec![&Name::new("_HID".into(), &"MSFT0101"), &resources])
            .to_aml_bytes(&mut code);
    }
    match virtio {
        VirtioLayout::Pci => pci_bridge(&mut code),
        // Linux probes them in this order, which gives drives their names.
        VirtioLayout::Mmio(slots) => {
            for (index, slot) in slots.iter().enumerate() {
                let registers = Memory32Fixed::new(true, slot.address as u32, mmio::SIZE as u32);
                device(&mut code, &format!("V{index:03}"), &"LNRO0005", &[&registers], slot.irq);
            }
        }
    }

    // From revision 2 on, the code's integers have 64 bits.
    let mut dsdt = Sdt::new(*b"DSDT", TABLE_HEADER_BYTES, 2, OEM, MODEL, REVISION);
    dsdt.append_slice(&code);
    dsdt
}

/// Its devices interrupt by messages only, so it routes no lines.
fn pci_bridge(code: &mut dyn AmlSink) {
    let buses = aml::AddressSpace::new_bus_number(0_u16, 0);
    let first_port = layout::PCI_PORTS.start;
    let ports = IO::new(first_port, first_port, 1, layout::PCI_PORTS.len() as u8);
    let first = layout::PCI_MEMORY.start as u32;
    let last = layout::PCI_MEMORY.end as u32 - 1;
    let memory =
        aml::AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    Device::new(
        "\\_SB_.PCI0".into(),
        vec![
            &Name::new("_HID".into(), &EISAName::new("PNP0A03")),
            &Name::new("_UID".into(), &0_u8),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&buses, &ports, &memory])),
        ],
    )
    .to_aml_bytes(code);
}

/// The VM generation ID, VMClock, the device of the guest's module, and the one that tells of their changes.
fn events(code: &mut dyn AmlSink) {
    const CHANGED: u8 = 0x80;
    let name = "\\_SB_.VGEN";
    let address = layout::GENERATION_ID as u32;
    Device::new(
        name.into(),
        vec![
            &Name::new("_HID".into(), &"VMGENCTR"),
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("_DDN".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &Package::new(vec![&address, &0_u32])),
        ],
    )
    .to_aml_bytes(code);
    let link = "\\_SB_.RKND";
    let doorbell = Memory32Fixed::new(true, layout::DOORBELL as u32, 8);
    Device::new(
        link.into(),
        vec![
            &Name::new("_HID".into(), &"RKND0001"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&doorbell])),
        ],
    )
    .to_aml_bytes(code);
    let clock = "\\_SB_.VCLK";
    let cached = AddressSpaceCacheable::Cacheable;
    let last = layout::VMCLOCK.end - 1;
    let page = aml::AddressSpace::new_memory(cached, false, layout::VMCLOCK.start, last, None);
    Device::new(
        clock.into(),
        vec![
            &Name::new("_HID".into(), &"AMZNC10C"),
            &Name::new("_CID".into(), &"VMCLOCK"),
            &Name::new("_DDN".into(), &"VMCLOCK"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&page])),
        ],
    )
    .to_aml_bytes(code);
    let paths = [name, clock, link].map(Path::new);
    let [generation, clock, link] = paths.each_ref().map(|path| Notify::new(path, &CHANGED));
    Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new("_CRS".into(), &ResourceTemplate::new(vec![&edge(layout::EVENT_IRQ)])),
            &Method::new("_EVT".into(), 1, true, vec![&generation, &clock, &link]),
        ],
    )
    .to_aml_bytes(code);
}

fn edge(irq: u32) -> Interrupt {
    let consumer = true;
    let edge_triggered = true;
    let active_low = false;
    let shared = false;
    Interrupt::new(consumer, edge_triggered, active_low, shared, irq)
}

fn device(code: &mut dyn AmlSink, name: &str, kind: &dyn Aml, registers: &[&dyn Aml], irq: u32) {
    Device::new(
        format!("\\_SB_.{name}").as_str().into(),
        vec![
            &Name::new("_HID".into(), kind),
            &Name::new("_UID".into(), &irq),
            &Name::new("_CRS".into(), &ResourceTemplate::new([registers, &[&edge(irq)]].concat())),
        ],
    )
    .to_aml_bytes(code);
}
