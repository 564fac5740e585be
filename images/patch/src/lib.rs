//! A live patch: new code and data for one build of a kernel or a program, and the functions whose
//! entries are to jump there. No I/O.
//!
//! A patch is a tenant's input. Once [`Patch::parse`] has passed it, all its offsets lie inside it.
//! Its addresses mean nothing until whoever applies it has checked them.

mod link;
pub mod orders;
pub mod resident;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use link::{Linked, LoadAddresses};

pub const MAGIC: &[u8; 14] = b"rekindle-patch";
const VERSION: u16 = 1;
/// The release's stream that holds it.
pub const STREAM: &str = "patch";
/// The length of the jump that replaces a function's entry.
pub const JUMP: usize = 5;
/// No code or data of a patch needs to be aligned to more.
pub const ALIGNMENT: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a patch")]
    NotAPatch,
    #[error("it has format {0}, and this program knows only format {VERSION}")]
    Version(u16),
    #[error("it is too large: {0}")]
    TooLarge(&'static str),
    #[error("it is malformed: {0}")]
    Malformed(String),
    #[error("an address that it needs is out of its reach")]
    OutOfReach,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    pub target: Target,
    /// The GNU build ID of what it is for.
    #[serde(with = "hex")]
    pub build_id: Vec<u8>,
    /// With its constants.
    #[serde(with = "hex")]
    pub code: Vec<u8>,
    #[serde(with = "hex")]
    pub data: Vec<u8>,
    pub fixups: Vec<Fixup>,
    pub sites: Vec<Site>,
}

/// All addresses in a patch are those that its target was linked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Target {
    /// The guest's module says where `init_task` is now, which gives the kernel's offset.
    Kernel {
        init_task: u64,
        build_id_at: u64,
    },
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Code,
    Data,
}

/// A field that is to hold the address of `to`, plus `addend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fixup {
    pub part: Part,
    pub at: u32,
    pub field: Field,
    pub to: Referent,
    pub addend: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    Absolute64,
    Unsigned32,
    Signed32,
    Relative32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Referent {
    /// The start of that part of the patch.
    Own(Part),
    Symbol(u64),
    /// The kernel's way to return from a function, which depends on the processor.
    ReturnThunk,
}

/// A function that is replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    pub function: String,
    pub symbol: u64,
    /// The jump goes this far into it, past any `endbr64`.
    pub skip: u8,
    /// What must be there. A byte that depends on the kernel's place is `None`.
    pub expected: [Option<u8>; JUMP],
    /// Then no thread can have stopped half way through those bytes.
    pub is_one_instruction: bool,
    /// Where the replacement starts in the code.
    pub entry: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub indirect: Option<Indirect>,
}

/// The site is the resolver of an indirect function (an IFUNC), and its replacement chooses a thunk.
///
/// The code that a resolver chooses from may serve other functions too, as `memcpy`'s serves `memmove`,
/// so it stays as it is. The thunk's address ends up all over a process, so it works after a revert.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Indirect {
    /// In the code. It jumps to the address in `slot`.
    pub thunk: u32,
    /// In the data.
    pub slot: u32,
    /// Where the slot leads while the patch is applied.
    pub replacement: u32,
    /// Where it leads otherwise: to code that asks the resolver.
    pub fallback: u32,
    /// By which other files import the function, each as `NAME` or `NAME@VERSION`.
    pub names: Vec<String>,
    /// Where the target itself keeps the resolver's choice.
    pub own_slots: Vec<u64>,
}

impl Field {
    pub fn size(self) -> usize {
        if self == Self::Absolute64 { 8 } else { 4 }
    }
}

impl Site {
    pub fn expects(&self, found: &[u8; JUMP]) -> bool {
        self.expected.iter().zip(found).all(|(wanted, found)| wanted.is_none_or(|it| it == *found))
    }

    /// Whether a jump at one would touch the other, or the `endbr64` before it.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |site: &Self| site.symbol.saturating_add(u64::from(site.skip) + JUMP as u64);
        self.symbol < end(other) && other.symbol < end(self)
    }
}

/// Whether a thread that goes on at `address` would land in the middle of a jump at `site`.
pub fn is_inside(site: u64, address: u64) -> bool {
    (1..JUMP as u64).contains(&address.wrapping_sub(site))
}

impl Patch {
    pub const MAX_FILE_BYTES: usize = 2 << 20;
    pub const MAX_CODE_BYTES: usize = 256 << 10;
    pub const MAX_DATA_BYTES: usize = 64 << 10;
    pub const MAX_SITES: usize = 256;

    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let rest = file.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let (&version, json) = rest.ok_or(Error::NotAPatch)?;
        match u16::from_le_bytes(version) {
            VERSION => {}
            other => return Err(Error::Version(other)),
        }
        if file.len() > Self::MAX_FILE_BYTES {
            return Err(Error::TooLarge("its file may have 2 MiB"));
        }
        let patch: Self =
            serde_json::from_slice(json).map_err(|why| Error::Malformed(why.to_string()))?;
        patch.check().map(|()| patch)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("it has no map");
        [&MAGIC[..], &VERSION.to_le_bytes(), &json].concat()
    }

    /// For one that did not come through [`Patch::parse`].
    pub fn check(&self) -> Result<(), Error> {
        let limits = [
            (self.code.len() <= Self::MAX_CODE_BYTES, "its code may have 256 KiB"),
            (self.data.len() <= Self::MAX_DATA_BYTES, "its data may have 64 KiB"),
            (self.sites.len() <= Self::MAX_SITES, "it may replace 256 functions"),
        ];
        if let Some((_, limit)) = limits.iter().find(|(holds, _)| !holds) {
            return Err(Error::TooLarge(limit));
        }
        let sites = &self.sites;
        let is_kernel = self.is_for_kernel();
        let fits = |it: &Fixup| it.at as usize + it.field.size() <= self.part(it.part).len();
        let is_name = |name: &str| name.len() <= 512 && name.bytes().all(|c| c.is_ascii_graphic());
        let is_alone = |(at, site): (usize, &Site)| !sites[..at].iter().any(|it| it.overlaps(site));
        let is_exact = |site: &Site| site.expected.iter().all(Option::is_some);
        let is_within = |it: &Indirect| {
            [it.thunk, it.replacement, it.fallback]
                .iter()
                .all(|&at| (at as usize) < self.code.len())
                && it.slot as usize + size_of::<u64>() <= self.data.len()
        };
        let mut indirect = sites.iter().filter_map(|site| site.indirect.as_ref());
        let rules = [
            (indirect.all(|it| !is_kernel && is_within(it)), "a thunk lies outside it"),
            ((8..=64).contains(&self.build_id.len()), "a build ID has 8 to 64 bytes"),
            (!sites.is_empty(), "it replaces no function"),
            (self.fixups.iter().all(fits), "a fix-up lies outside it"),
            (
                sites.iter().all(|it| (it.entry as usize) < self.code.len()),
                "an entry lies outside it",
            ),
            (sites.iter().all(|it| is_name(&it.function)), "a function's name is not one"),
            (sites.iter().enumerate().all(is_alone), "it replaces a function twice"),
            (is_kernel || sites.iter().all(is_exact), "it does not know all that it replaces"),
            (
                is_kernel || self.fixups.iter().all(|it| it.to != Referent::ReturnThunk),
                "only a kernel has a return thunk",
            ),
        ];
        let broken = rules.iter().find(|(holds, _)| !holds);
        broken.map_or(Ok(()), |(_, rule)| Err(Error::Malformed((*rule).to_owned())))
    }

    pub fn is_for_kernel(&self) -> bool {
        self.target != Target::Service
    }

    pub fn has_indirect_sites(&self) -> bool {
        self.sites.iter().any(|site| site.indirect.is_some())
    }

    /// A function that both replace.
    pub fn conflict(&self, other: &Self) -> Option<&str> {
        let is_shared = |site: &&Site| other.sites.iter().any(|it| it.overlaps(site));
        let shared = self.sites.iter().find(is_shared).filter(|_| self.build_id == other.build_id);
        shared.map(|site| site.function.as_str())
    }

    fn part(&self, part: Part) -> &[u8] {
        if part == Part::Code { &self.code } else { &self.data }
    }
}
