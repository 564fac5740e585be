//! The kernel's command line: the client's arguments, and those that describe the machine.

use rekindle_devices::transport::mmio;

use crate::arch::{Slot, VirtioLayout};
use crate::error::{Context, Error, ensure};

/// Linux silently drops what is beyond this.
const MAX_BYTES: usize = 2047;

pub fn check(line: &str) -> Result<(), Error> {
    ensure!(line.len() <= MAX_BYTES, "{} bytes are too many; Linux takes {MAX_BYTES}", line.len());
    ensure!(!line.contains('\0'), "it must not hold a NUL");
    Ok(())
}

pub fn assemble(client: &str, root: &[String], virtio: VirtioLayout) -> Result<String, Error> {
    let (for_kernel, for_init) = client.split_at(init_arguments_start(client));
    let mut parts = vec![for_kernel.trim().to_owned()];
    let slots = match virtio {
        VirtioLayout::Mmio(slots) => {
            parts.push("pci=off".to_owned());
            slots
        }
        VirtioLayout::Pci => &[],
    };
    parts.extend_from_slice(root);
    parts.extend(slots.iter().map(|Slot { address, irq }| {
        format!("virtio_mmio.device={}K@{address:#x}:{irq}", mmio::SIZE >> 10)
    }));
    parts.push(for_init.to_owned());
    let line = parts.join(" ").trim().to_owned();
    check(&line).context("the kernel command line, with the devices added")?;
    Ok(line)
}

/// Whether one of the kernel's own arguments is `word`.
pub fn has_word(line: &str, word: &str) -> bool {
    line[..init_arguments_start(line)].split_ascii_whitespace().any(|found| found == word)
}

/// Linux hands all from a lone, unquoted `--` onward to init.
fn init_arguments_start(line: &str) -> usize {
    let mut start = 0;
    let mut quoted = false;
    for (at, c) in line.char_indices().chain([(line.len(), ' ')]) {
        quoted ^= c == '"';
        if c.is_ascii_whitespace() && !quoted {
            if &line[start..at] == "--" {
                return start;
            }
            start = at + 1;
        }
    }
    line.len()
}
