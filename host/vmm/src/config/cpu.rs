//! CPU templates. A custom one, from `/cpu-config`, sets and clears bits of CPUID and of MSRs.

use kvm_bindings::kvm_cpuid_entry2;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The `cpu_template` of `/machine-config`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum StaticTemplate {
    #[default]
    None,
    C3,
    T2,
    T2S,
    T2CL,
    T2A,
}

impl StaticTemplate {
    pub(super) fn is_none(&self) -> bool {
        *self == Self::None
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CpuTemplate {
    kvm_capabilities: Vec<Capability>,
    cpuid_modifiers: Vec<LeafChange>,
    pub(crate) msr_modifiers: Vec<MsrChange>,
}

impl CpuTemplate {
    /// Those that KVM must have.
    pub(crate) fn required_capabilities(&self) -> impl Iterator<Item = u32> {
        let named = self.kvm_capabilities.iter();
        named.clone().map(|it| it.number).filter(move |&number| {
            named.clone().rfind(|it| it.number == number).is_some_and(|last| last.is_required)
        })
    }

    pub(crate) fn change_cpuid(&self, leaves: &mut [kvm_cpuid_entry2]) -> Result<(), Error> {
        for change in &self.cpuid_modifiers {
            let function = change.leaf.0;
            let index = change.subleaf.0;
            let found = leaves.iter_mut().find(|it| (it.function, it.index) == (function, index));
            let leaf = found.ok_or_else(|| {
                Error::new(format!("the CPU template names CPUID leaf {function:#x}, subleaf {index:#x}, which this host lacks"))
            })?;
            leaf.flags = change.flags;
            for RegisterChange { register, bitmap } in &change.modifiers {
                let value = match register {
                    Register::Eax => &mut leaf.eax,
                    Register::Ebx => &mut leaf.ebx,
                    Register::Ecx => &mut leaf.ecx,
                    Register::Edx => &mut leaf.edx,
                };
                *value = bitmap.apply((*value).into()) as u32;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Deserialize)]
struct LeafChange {
    leaf: Number,
    subleaf: Number,
    flags: u32,
    modifiers: Vec<RegisterChange>,
}

#[derive(Clone, Deserialize)]
struct RegisterChange {
    register: Register,
    bitmap: Bitmap<32>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Clone, Deserialize)]
pub(crate) struct MsrChange {
    pub addr: Number,
    pub bitmap: Bitmap<64>,
}

/// `"56"` requires that capability, and `"!56"` does not.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct Capability {
    number: u32,
    is_required: bool,
}

impl TryFrom<String> for Capability {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.strip_prefix('!').unwrap_or(&text).parse();
        let number = number.or(Err("expected a number, perhaps after a !"))?;
        Ok(Self { number, is_required: !text.starts_with('!') })
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Number(pub u32);

impl TryFrom<String> for Number {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = match text.split_at_checked(2) {
            Some(("0x", digits)) => u32::from_str_radix(digits, 16).ok(),
            Some(("0b", digits)) => u32::from_str_radix(digits, 2).ok(),
            _ => None,
        };
        number.map(Self).ok_or("expected 32 bits at most, after 0x or 0b")
    }
}

/// Such as `0b1x_0`: each bit is set, cleared or, for `x` and those left out in front, kept.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Bitmap<const BITS: usize> {
    pub set: u64,
    pub clear: u64,
}

impl<const BITS: usize> Bitmap<BITS> {
    pub fn apply(self, value: u64) -> u64 {
        value & !self.clear | self.set
    }
}

impl<const BITS: usize> TryFrom<String> for Bitmap<BITS> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let digits = text.strip_prefix("0b").unwrap_or(&text).replace('_', "");
        if digits.len() > BITS || digits.contains(|digit| !matches!(digit, '0' | '1' | 'x')) {
            return Err(format!("expected at most {BITS} of 0, 1 and x"));
        }
        let where_is =
            |wanted| digits.chars().fold(0, |bits, digit| bits << 1 | u64::from(digit == wanted));
        Ok(Self { set: where_is('1'), clear: where_is('0') })
    }
}
