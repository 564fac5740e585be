//! The processor's features that a guest was told of, and whether another host has them too.

use serde::{Deserialize, Serialize};

use super::flags;
use super::leaves::{Leaf, registers, vendor};
use crate::error::{Error, ensure};

const REGISTERS: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];
const MAX_NAMED: usize = 64;
const ALL: u32 = u32::MAX;

/// Leaf, subleaf, and the bits of each register that stand for features. Left out are those that
/// describe the topology, that follow the guest's own settings, or that say what is absent.
const FEATURE_BITS: [(u32, u32, [u32; 4]); 10] = [
    (1, 0, [0, 0, !(1 << 27), !(1 << 28)]),
    (7, 0, [0, !(1 << 6 | 1 << 13), !(1 << 4), ALL]),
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

impl Features {
    /// A bit that a template has set, and that this host lacks too, is not asked of another.
    pub fn in_use(guest: &[Leaf], host: &[Leaf]) -> Self {
        let leaves = FEATURE_BITS.map(|(function, index, bits)| {
            let [guest, host] = [guest, host].map(|leaves| registers(leaves, function, index));
            (function, index, std::array::from_fn(|at| guest[at] & host[at] & bits[at]))
        });
        Self { vendor: vendor(host), leaves: leaves.into() }
    }

    pub fn check(&self, host: &[Leaf]) -> Result<(), Error> {
        let was = &self.vendor;
        let is = vendor(host);
        ensure!(*was == is, "it was taken on a {was} processor, and this one is {is}");
        let mut lacking = Vec::new();
        for &(function, index, used) in &self.leaves {
            let here = registers(host, function, index);
            for (at, register) in REGISTERS.iter().enumerate() {
                let bits = (0..32).filter(|bit| (used[at] & !here[at]) >> bit & 1 == 1);
                let room = MAX_NAMED - lacking.len();
                lacking.extend(bits.take(room).map(|bit| {
                    flags::name(function, index, at, bit).map(str::to_owned).unwrap_or_else(|| {
                        format!(
                            "bit {bit} of {register} in CPUID leaf {function:#x}, subleaf {index}"
                        )
                    })
                }));
            }
        }
        ensure!(
            lacking.is_empty(),
            "this processor lacks features that the guest was using: {}; hide them by a CPU \
             template at boot",
            lacking.join(", ")
        );
        Ok(())
    }
}
