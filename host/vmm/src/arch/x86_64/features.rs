//! The processor's features that a guest was told of, and whether another host has them too.

use kvm_bindings::kvm_cpuid_entry2;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ensure};

const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];
const ALL: u32 = u32::MAX;

/// Leaf, subleaf, and the bits of each register that stand for features. Left out are those that
/// describe the topology, or that follow the guest's own settings.
const FEATURE_BITS: [(u32, u32, [u32; 4]); 10] = [
    (1, 0, [0, 0, !(1 << 27), !(1 << 28)]),
    (7, 0, [0, ALL, !(1 << 4), ALL]),
    (7, 1, [ALL, 0, 0, ALL]),
    (7, 2, [0, 0, 0, ALL]),
    (0xd, 0, [ALL, 0, 0, ALL]),
    (0xd, 1, [ALL, 0, ALL, ALL]),
    (0x4000_0001, 0, [ALL, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, !(1 << 22), ALL]),
    (0x8000_0008, 0, [0, ALL, 0, 0]),
    (0x8000_0021, 0, [ALL, 0, 0, 0]),
];

#[derive(Serialize, Deserialize)]
pub struct Features {
    vendor: String,
    /// Leaf, subleaf and registers.
    leaves: Vec<(u32, u32, [u32; 4])>,
}

fn registers(leaves: &[kvm_cpuid_entry2], function: u32, index: u32) -> [u32; 4] {
    let found = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
    found.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

fn vendor(leaves: &[kvm_cpuid_entry2]) -> String {
    let [_, ebx, ecx, edx] = registers(leaves, 0, 0);
    String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
}

impl Features {
    /// A bit that a template has set, and that this host lacks too, is not asked of another.
    pub fn in_use(guest: &[kvm_cpuid_entry2], host: &[kvm_cpuid_entry2]) -> Self {
        let leaves = FEATURE_BITS.map(|(function, index, bits)| {
            let [guest, host] = [guest, host].map(|leaves| registers(leaves, function, index));
            (function, index, std::array::from_fn(|at| guest[at] & host[at] & bits[at]))
        });
        Self { vendor: vendor(host), leaves: leaves.into() }
    }

    pub fn check(&self, host: &[kvm_cpuid_entry2]) -> Result<(), Error> {
        let was = &self.vendor;
        let is = vendor(host);
        ensure!(*was == is, "it was taken on a {was} processor, and this one is {is}");
        for &(function, index, used) in &self.leaves {
            let here = registers(host, function, index);
            for (name, lacking) in (0..4).map(|at| (REGISTERS[at], used[at] & !here[at])) {
                ensure!(
                    lacking == 0,
                    "this processor lacks a feature that the guest was using: bit {} of {name} in \
                     CPUID leaf {function:#x}, subleaf {index}; hide it by a CPU template at boot",
                    lacking.trailing_zeros()
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_guest_was_told_of_and_had_is_needed() {
        let with = |ebx| [kvm_cpuid_entry2 { function: 7, ebx, ..Default::default() }];
        let used = Features::in_use(&with(0b1011), &with(0b0111));
        assert!(used.check(&with(0b0011)).is_ok());
        let refusal = used.check(&with(0b1101)).unwrap_err().to_string();
        assert!(refusal.contains("bit 1 of EBX in CPUID leaf 0x7, subleaf 0"), "{refusal}");
    }
}
