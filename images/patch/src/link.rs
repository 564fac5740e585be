//! Fits a patch to the addresses at which it and its target are.

use crate::{Error, Field, JUMP, Part, Patch, Referent};

const JUMP_OPCODE: u8 = 0xe9;

pub struct LoadAddresses<'a> {
    pub code: u64,
    pub data: u64,
    pub return_thunk: u64,
    /// Where a symbol of the target is now.
    pub symbol: &'a dyn Fn(u64) -> u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Linked {
    pub code: Vec<u8>,
    pub data: Vec<u8>,
    /// For each site, its address and the jump that goes there.
    pub jumps: Vec<(u64, [u8; JUMP])>,
}

impl Patch {
    pub fn link(&self, places: &LoadAddresses) -> Result<Linked, Error> {
        self.check()?;
        let start = |part| if part == Part::Code { places.code } else { places.data };
        let mut code = self.code.clone();
        let mut data = self.data.clone();
        for fixup in &self.fixups {
            let referent = match fixup.to {
                Referent::Own(part) => start(part),
                Referent::Symbol(linked) => (places.symbol)(linked),
                Referent::ReturnThunk => places.return_thunk,
            };
            let value = referent.wrapping_add_signed(fixup.addend);
            let value = match fixup.field {
                Field::Absolute64 => value,
                Field::Unsigned32 => u32::try_from(value).map_err(|_| Error::OutOfReach)?.into(),
                Field::Signed32 => signed_32(value)?,
                Field::Relative32 => {
                    signed_32(value.wrapping_sub(start(fixup.part)).wrapping_sub(fixup.at.into()))?
                }
            };
            let part = if fixup.part == Part::Code { &mut code } else { &mut data };
            let size = fixup.field.size();
            part[fixup.at as usize..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        }
        let jumps = self.sites.iter().map(|site| {
            let from = (places.symbol)(site.symbol).wrapping_add(site.skip.into());
            let to = places.code.wrapping_add(site.entry.into());
            let distance = signed_32(to.wrapping_sub(from).wrapping_sub(JUMP as u64))?;
            let [a, b, c, d, ..] = distance.to_le_bytes();
            Ok((from, [JUMP_OPCODE, a, b, c, d]))
        });
        Ok(Linked { code, data, jumps: jumps.collect::<Result<_, _>>()? })
    }
}

fn signed_32(value: u64) -> Result<u64, Error> {
    i32::try_from(value as i64).map(|_| value).map_err(|_| Error::OutOfReach)
}
