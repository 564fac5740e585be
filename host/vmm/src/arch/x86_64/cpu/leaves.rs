//! A table of CPUID leaves, as KVM lists and takes them.

use std::ops::Range;

use kvm_bindings::kvm_cpuid_entry2;

pub type Leaf = kvm_cpuid_entry2;

pub const VENDOR: u32 = 0;
pub const FEATURES: u32 = 1;
pub const EXTENDED_LEAVES: u32 = 0x8000_0000;
pub const BRAND: Range<u32> = 0x8000_0002..0x8000_0005;
/// The first and the second level, in AMD's older format.
pub const LEGACY_CACHES: Range<u32> = 0x8000_0005..0x8000_0007;
pub const AMD_CACHES: u32 = 0x8000_001d;

pub const INTEL: &str = "GenuineIntel";
pub const AMD: &str = "AuthenticAMD";

pub fn find(leaves: &mut [Leaf], function: u32, index: u32) -> Option<&mut Leaf> {
    leaves.iter_mut().find(|leaf| (leaf.function, leaf.index) == (function, index))
}

/// EAX to EDX. A leaf that is absent reads as zeros.
pub fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    let found = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
    found.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

pub fn set_registers(leaf: &mut Leaf, values: [u32; 4]) {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = values;
}

pub fn vendor(leaves: &[Leaf]) -> String {
    let [_, ebx, ecx, edx] = registers(leaves, VENDOR, 0);
    String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
}

pub fn brand(leaves: &[Leaf]) -> String {
    let bytes = BRAND.flat_map(|leaf| registers(leaves, leaf, 0)).flat_map(u32::to_le_bytes);
    bytes.take_while(|&byte| byte != 0).map(char::from).collect()
}

/// It is cut to the 47 bytes that there is room for.
pub fn set_brand(leaves: &mut [Leaf], brand: &str) {
    let mut bytes = brand.bytes().take(47);
    for function in BRAND {
        let values =
            [(); 4].map(|()| u32::from_le_bytes([(); 4].map(|()| bytes.next().unwrap_or(0))));
        find(leaves, function, 0).into_iter().for_each(|leaf| set_registers(leaf, values));
    }
}

/// Replaces `width` bits of `register`, from bit `at` upward.
pub fn set_bits(register: &mut u32, at: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << at;
    *register = *register & !mask | value << at & mask;
}
