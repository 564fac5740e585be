//! Lays out the replacements, and all that they need and the target lacks, as a patch's code and data.

use std::collections::BTreeMap;

use rekindle_patch::{ALIGNMENT, Field, Fixup, Indirect, Part, Patch, Referent, Site, Target};

use super::unit::{Item, Key, Reference, Unit};
use super::{Error, fail, indirect};

/// `int3`.
const TRAP: u8 = 0xcc;

pub enum Resolved {
    /// The patch has its own copy.
    Carried,
    Outside(Referent),
    /// The target keeps its address in this slot.
    Imported(u64),
    /// The resolver at this address chooses it.
    Indirect(u64),
}

pub struct Assembly<'a> {
    unit: &'a Unit,
    patch: Patch,
    placed: BTreeMap<&'a Key, (Part, usize)>,
    unresolved: Vec<&'a Key>,
}

impl<'a> Assembly<'a> {
    pub fn new(unit: &'a Unit, target: Target, build_id: Vec<u8>) -> Self {
        let patch =
            Patch { target, build_id, code: vec![], data: vec![], fixups: vec![], sites: vec![] };
        Self { unit, patch, placed: BTreeMap::new(), unresolved: Vec::new() }
    }

    pub fn replace(&mut self, site: Site, with: &'a Key) -> Result<(), Error> {
        let entry = self.place(with)?.1 as u32;
        self.patch.sites.push(Site { entry, ..site });
        Ok(())
    }

    /// The `site` is the resolver of an indirect function.
    pub fn replace_indirect(
        &mut self,
        site: Site,
        with: &'a Key,
        names: Vec<String>,
        own_slots: Vec<u64>,
    ) -> Result<(), Error> {
        let replacement = self.place(with)?.1;
        let (thunk, slot) = self.add_thunk(site.symbol, Some(replacement));
        let entry = self.append(Part::Code, &indirect::RESOLVER, 1);
        self.refer(entry + indirect::CHOICE_FIELD, Referent::Own(Part::Code), thunk);
        let [thunk, slot, replacement, fallback, entry] =
            [thunk, slot, replacement, thunk + indirect::FALLBACK, entry].map(|at| at as u32);
        let indirect = Some(Indirect { thunk, slot, replacement, fallback, names, own_slots });
        self.patch.sites.push(Site { entry, indirect, ..site });
        Ok(())
    }

    /// Returns where it and its slot are. At first it leads to `to`, or else to the resolver's choice.
    fn add_thunk(&mut self, resolver: u64, to: Option<usize>) -> (usize, usize) {
        let indirect::Thunk { code, slot_fields, resolver_field } = indirect::thunk();
        let thunk = self.append(Part::Code, &code, 16);
        let slot = self.append(Part::Data, &[0; 8], 8);
        for field in slot_fields {
            self.refer(thunk + field, Referent::Own(Part::Data), slot);
        }
        self.refer(thunk + resolver_field, Referent::Symbol(resolver), 0);
        self.patch.fixups.push(Fixup {
            part: Part::Data,
            at: slot as u32,
            field: Field::Absolute64,
            to: Referent::Own(Part::Code),
            addend: to.unwrap_or(thunk + indirect::FALLBACK) as i64,
        });
        (thunk, slot)
    }

    /// For a field of the code that ends its instruction.
    fn refer(&mut self, at: usize, to: Referent, offset: usize) {
        let field = Field::Relative32;
        let addend = offset as i64 - field.size() as i64;
        self.patch.fixups.push(Fixup { part: Part::Code, at: at as u32, field, to, addend });
    }

    /// Each item that is carried is shown to `adapt`, which may change its bytes and drop references.
    pub fn finish(
        mut self,
        mut adapt: impl FnMut(&Item, &mut [u8], &mut Vec<&Reference>) -> Result<(), Error>,
        resolve: impl Fn(&Reference) -> Result<Resolved, Error>,
    ) -> Result<Patch, Error> {
        let mut thunks = BTreeMap::new();
        for site in &self.patch.sites {
            thunks.extend(site.indirect.iter().map(|it| (site.symbol, it.thunk as usize)));
        }
        while let Some(key) = self.unresolved.pop() {
            let item = &self.unit.0[key];
            let (part, start) = self.placed[key];
            let mut references = Vec::from_iter(&item.references);
            adapt(item, &mut self.part(part)[start..][..item.bytes.len()], &mut references)?;
            for reference in references {
                let name = &reference.to.name;
                let Some(field) = reference.field else {
                    fail!("{} reaches {name} in a way that a patch cannot", key.name);
                };
                let (to, offset) = match (resolve(reference)?, reference.is_indirect) {
                    (Resolved::Carried, is_indirect) => {
                        let (part, start) = self.place(&reference.to)?;
                        self.through_slot_if(is_indirect, Referent::Own(part), start as i64)
                    }
                    (Resolved::Outside(to), is_indirect) => {
                        self.through_slot_if(is_indirect, to, 0)
                    }
                    (Resolved::Indirect(resolver), is_indirect) => {
                        let thunk = thunks.entry(resolver);
                        let thunk = *thunk.or_insert_with(|| self.add_thunk(resolver, None).0);
                        self.through_slot_if(is_indirect, Referent::Own(Part::Code), thunk as i64)
                    }
                    (Resolved::Imported(slot), true) => (Referent::Symbol(slot), 0),
                    (Resolved::Imported(_), false) => {
                        fail!("{} holds the address of {name}, which is another file's", key.name);
                    }
                };
                let at = start + reference.at;
                let addend = offset + reference.offset - reference.bias;
                self.patch.fixups.push(Fixup { part, at: at as u32, field, to, addend });
            }
        }
        let reread = Patch::parse(&self.patch.to_bytes());
        reread.map_err(|why| Error(format!("the patch cannot be used: {why}")))
    }

    fn part(&mut self, part: Part) -> &mut Vec<u8> {
        if part == Part::Code { &mut self.patch.code } else { &mut self.patch.data }
    }

    fn append(&mut self, part: Part, bytes: &[u8], alignment: usize) -> usize {
        let all = self.part(part);
        let start = all.len().next_multiple_of(alignment);
        all.resize(start, if part == Part::Code { TRAP } else { 0 });
        all.extend(bytes);
        start
    }

    fn place(&mut self, key: &Key) -> Result<(Part, usize), Error> {
        let Some((key, item)) = self.unit.0.get_key_value(key) else {
            fail!("{} is defined nowhere", key.name);
        };
        if !self.placed.contains_key(key) {
            if item.is_tied_to_its_place() || item.alignment > ALIGNMENT {
                fail!("{} cannot be moved out of the section {}", key.name, item.section);
            }
            let part = if item.is_writable { Part::Data } else { Part::Code };
            let start = self.append(part, &item.bytes, item.alignment);
            self.placed.insert(key, (part, start));
            self.unresolved.push(key);
        }
        Ok(self.placed[key])
    }

    fn through_slot_if(&mut self, is_indirect: bool, to: Referent, addend: i64) -> (Referent, i64) {
        if !is_indirect {
            return (to, addend);
        }
        let part = Part::Code;
        let at = self.append(Part::Code, &[0; 8], 8) as u32;
        self.patch.fixups.push(Fixup { part, at, field: Field::Absolute64, to, addend });
        (Referent::Own(part), at.into())
    }
}
