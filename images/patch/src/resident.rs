//! How a service patch lies in a process, whether the agent or the guest's module has put it there.
//!
//! It has an area of its own: a label and the code, and from the next page on the data. The area stays
//! for good, since a thread may be inside, and serves again if the patch comes back.

use crate::orders::PatchId;
use crate::{ALIGNMENT, Error, Field, Linked, LoadAddresses, Part, Patch, Referent};

pub const PAGE: u64 = 4096;
pub const LABEL_MAGIC: &[u8] = b"rekindle-service\x01";
const MAX_BUILD_ID: usize = 64;

/// A `bias` is how far a loaded program or library is from its linked addresses.
#[derive(Clone, Copy)]
pub struct Resident<'a> {
    pub id: &'a PatchId,
    pub patch: &'a Patch,
}

impl Resident<'_> {
    pub fn label(&self, bias: u64) -> Vec<u8> {
        [LABEL_MAGIC, self.id, &bias.to_le_bytes()].concat()
    }

    /// Where a part starts in the area.
    pub fn offset(&self, part: Part) -> u64 {
        match part {
            Part::Code => ALIGNMENT as u64,
            Part::Data => whole_pages(ALIGNMENT + self.patch.code.len()),
        }
    }

    /// Some data always follows, so that the code of two patches never becomes one mapping.
    pub fn size(&self) -> u64 {
        self.offset(Part::Data) + whole_pages(self.patch.data.len().max(1))
    }

    pub fn link(&self, area: u64, bias: u64) -> Result<Linked, Error> {
        self.patch.link(&LoadAddresses {
            code: area.wrapping_add(self.offset(Part::Code)),
            data: area.wrapping_add(self.offset(Part::Data)),
            return_thunk: 0,
            symbol: &|linked| linked.wrapping_add(bias),
        })
    }

    /// `struct rekindle_preload` and all that follows it, as `guest-kmod/rekindle.h` defines them.
    pub fn to_preload(&self) -> Vec<u8> {
        let Patch { build_id, code, data, fixups, sites, .. } = self.patch;
        let label = self.label(0);
        let mut image = label.clone();
        image.resize(self.offset(Part::Code) as usize, 0);
        image.extend(code);
        if !data.is_empty() {
            image.resize(self.offset(Part::Data) as usize, 0);
            image.extend(data);
        }
        image.resize(image.len().next_multiple_of(8), 0);

        let mut tables = relocation(0, label.len() as u64 - 8, Field::Absolute64, 1, 0);
        for fixup in fixups {
            let at = self.offset(fixup.part) + u64::from(fixup.at);
            let (to, per_bias, per_area) = match fixup.to {
                Referent::Own(part) => (self.offset(part), 0, 1),
                Referent::Symbol(linked) => (linked, 1, 0),
                Referent::ReturnThunk => (0, 0, 0),
            };
            let value = to.wrapping_add_signed(fixup.addend);
            tables.extend(match fixup.field {
                field @ Field::Relative32 => {
                    relocation(value.wrapping_sub(at), at, field, per_bias, per_area - 1)
                }
                field => relocation(value, at, field, per_bias, per_area),
            });
        }
        for site in sites {
            tables.extend(site.symbol.wrapping_add(site.skip.into()).to_le_bytes());
            tables.extend((self.offset(Part::Code) as u32 + site.entry).to_le_bytes());
            tables.extend(site.expected.map(Option::unwrap_or_default));
            tables.extend([0; 7]);
        }

        let counts = [
            self.offset(Part::Data) as usize,
            self.size() as usize,
            image.len(),
            1 + fixups.len(),
            sites.len(),
            build_id.len(),
        ];
        let mut build_id = build_id.clone();
        build_id.resize(MAX_BUILD_ID, 0);
        let counts = counts.map(|count| (count as u32).to_le_bytes());
        [counts.as_flattened(), &build_id, &tables, &image].concat()
    }
}

fn whole_pages(bytes: usize) -> u64 {
    (bytes as u64).next_multiple_of(PAGE)
}

/// `struct rekindle_relocation`.
fn relocation(value: u64, at: u64, field: Field, per_bias: i8, per_area: i8) -> Vec<u8> {
    let rest = [field.size() as u8, per_bias as u8, per_area as u8, 0];
    [&value.to_le_bytes()[..], &(at as u32).to_le_bytes(), &rest].concat()
}
