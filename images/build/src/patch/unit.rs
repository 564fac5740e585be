//! Compiled files as items (functions, variables and constants) that refer to each other by name.
//!
//! An item has the same name and the same references in two builds if its source is the same, however
//! the compiler has numbered and placed it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use object::read::elf::ElfFile64;
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget,
    SectionFlags, SectionIndex, SymbolKind, elf,
};
use rekindle_patch::Field;

use super::machine_code::{branch_target, decode};
use super::{Error, fail};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub name: String,
    /// The number of the file, unless it is global.
    pub file: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Function,
    /// Its address matters, even if it is read-only.
    Variable,
    /// The compiler's own, so a copy will do.
    Constant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub at: usize,
    /// `None` for a type that no patch can hold.
    pub field: Option<Field>,
    /// The field leads to a slot that holds the address.
    pub is_indirect: bool,
    pub to: Key,
    /// Into `to`.
    pub offset: i64,
    /// From a relative field to the end of its instruction.
    pub bias: i64,
}

/// A table of the kernel's names a place in a function.
pub struct TableEntry {
    pub at: usize,
    pub table: String,
    /// The table's bytes, from the field that names it.
    pub entry: Vec<u8>,
}

pub struct Item {
    /// As the compiler wrote it.
    pub symbol: String,
    pub aliases: Vec<String>,
    pub kind: Kind,
    pub section: String,
    pub is_writable: bool,
    pub alignment: usize,
    pub bytes: Vec<u8>,
    pub references: Vec<Reference>,
    pub table_entries: Vec<TableEntry>,
}

impl Item {
    /// Whether it branches to a neighbour in its section, with no relocation.
    pub fn is_tied_to_its_place(&self) -> bool {
        let is_relocated = |end| self.references.iter().any(|it| it.at as u64 + 4 == end);
        let leaves = |target| target > self.bytes.len() as u64;
        self.kind == Kind::Function
            && decode(&self.bytes)
                .any(|it| branch_target(&it).is_some_and(leaves) && !is_relocated(it.next_ip()))
    }
}

#[derive(Default)]
pub struct Unit(pub BTreeMap<Key, Item>);

type File<'a> = ElfFile64<'a, LittleEndian>;

/// One file, while it is read.
struct Reader<'a> {
    elf: File<'a>,
    file: usize,
    items: BTreeMap<Key, Item>,
    /// The items of each section, in order.
    places: HashMap<SectionIndex, Vec<(Range<u64>, Key)>>,
}

impl Unit {
    pub fn add(&mut self, file: usize, object: &[u8]) -> Result<(), Error> {
        let elf = File::parse(object)?;
        let mut reader = Reader { elf, file, items: BTreeMap::new(), places: HashMap::new() };
        reader.read_symbols()?;
        reader.read_relocations()?;
        self.0.extend(without_serial_numbers(reader.items));
        Ok(())
    }
}

fn has_flag<'a>(section: &impl ObjectSection<'a>, flag: u32) -> bool {
    matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(flag) != 0)
}

fn is_kept<'a>(section: &impl ObjectSection<'a>) -> bool {
    has_flag(section, elf::SHF_ALLOC) && !section.name().is_ok_and(|it| it.starts_with(".discard"))
}

impl Reader<'_> {
    fn item(
        &self,
        symbol: &str,
        kind: Kind,
        section: SectionIndex,
        range: &Range<u64>,
    ) -> Result<Item, Error> {
        let section = self.elf.section_by_index(section)?;
        let stored = section.data()?.get(range.start as usize..range.end as usize);
        Ok(Item {
            symbol: symbol.to_owned(),
            aliases: Vec::new(),
            kind,
            section: section.name()?.to_owned(),
            is_writable: has_flag(&section, elf::SHF_WRITE),
            alignment: section.align().max(1) as usize,
            bytes: stored.map_or_else(|| vec![0; (range.end - range.start) as usize], Vec::from),
            references: Vec::new(),
            table_entries: Vec::new(),
        })
    }

    fn read_symbols(&mut self) -> Result<(), Error> {
        let mut symbols: Vec<_> = self.elf.symbols().filter(|it| it.size() > 0).collect();
        // Of several names for one thing, a global one counts.
        symbols.sort_by_key(|it| (it.address(), it.is_local(), it.name().ok()));
        for symbol in symbols {
            let (name, Some(index)) = (symbol.name()?, symbol.section_index()) else { continue };
            let section = self.elf.section_by_index(index)?;
            let kind = match symbol.kind() {
                _ if !is_kept(&section) || name.starts_with("__pfx_") => continue,
                SymbolKind::Text => Kind::Function,
                SymbolKind::Tls => fail!("{name} is thread-local, which a patch's data cannot be"),
                _ if name.contains('.') && !has_flag(&section, elf::SHF_WRITE) => Kind::Constant,
                _ => Kind::Variable,
            };
            let range = symbol.address()..symbol.address() + symbol.size();
            let item = self.item(name, kind, index, &range)?;
            let places = self.places.entry(index).or_default();
            let twin = places.last().filter(|(other, _)| other.start == range.start);
            if let Some(twin) = twin.and_then(|(_, key)| self.items.get_mut(key)) {
                twin.aliases.push(name.to_owned());
                continue;
            }
            let key = Key { name: name.to_owned(), file: symbol.is_local().then_some(self.file) };
            places.push((range, key.clone()));
            self.items.insert(key, item);
        }
        // Such as a switch's table.
        for section in self.elf.sections() {
            let name = section.name()?;
            let index = section.index();
            let range = 0..section.size();
            let is_constant = name.starts_with(".rodata") || name.starts_with(".data.rel.ro");
            if is_constant
                && !has_flag(&section, elf::SHF_STRINGS)
                && !self.places.contains_key(&index)
            {
                let key = Key { name: name.to_owned(), file: Some(self.file) };
                self.items.insert(key.clone(), self.item(name, Kind::Constant, index, &range)?);
                self.places.insert(index, vec![(range, key)]);
            }
        }
        Ok(())
    }

    /// The item at that place, or else the nearest before it, and the offset into it.
    fn locate(&mut self, index: SectionIndex, offset: i64) -> Result<(Key, i64), Error> {
        let section = self.elf.section_by_index(index)?;
        let text = section.data()?.get(offset as usize..);
        if let Some(text) = text.filter(|_| section.name().is_ok_and(|it| it.contains(".str1."))) {
            let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
            let key = Key { name: format!("\"{}\"", text.escape_ascii()), file: None };
            let range = offset as u64..offset as u64 + text.len() as u64 + 1;
            let item =
                Item { alignment: 1, ..self.item(&key.name, Kind::Constant, index, &range)? };
            self.items.insert(key.clone(), item);
            return Ok((key, 0));
        }
        let places = self.places.get(&index).map_or(&[][..], Vec::as_slice);
        let before = places.iter().rfind(|(range, _)| range.start as i64 <= offset);
        Ok(match before.or(places.first()) {
            Some((range, key)) => (key.clone(), offset - range.start as i64),
            // No patch can resolve this, so where it points does not matter.
            None => (Key { name: section.name()?.to_owned(), file: Some(self.file) }, 0),
        })
    }

    fn read_relocations(&mut self) -> Result<(), Error> {
        let kept = self.elf.sections().filter(is_kept);
        let all = kept.flat_map(|it| Vec::from_iter(it.relocations().map(|one| (it.index(), one))));
        for (index, (at, relocation)) in Vec::from_iter(all) {
            let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                (relocation.target(), relocation.flags())
            else {
                continue;
            };
            let mut places = self.places.get(&index).into_iter().flatten();
            let owner = places.find(|(range, _)| range.contains(&at));
            let owner = owner.map(|(range, key)| (key.clone(), (at - range.start) as usize));
            let (field, is_indirect) = field_of(r_type);
            let bias = match &owner {
                Some((key, at)) if field == Some(Field::Relative32) => bias(&self.items[key], *at),
                _ => 0,
            };
            let symbol = self.elf.symbol_by_index(symbol)?;
            let addend = relocation.addend() + bias;
            let name = symbol.name()?.to_owned();
            let value = symbol.address() as i64;
            let (to, offset) = match (symbol.section_index(), symbol.kind()) {
                (None, _) => (Key { name, file: None }, addend),
                (Some(section), SymbolKind::Section) => self.locate(section, addend)?,
                (Some(section), _) => {
                    self.locate(section, value).map(|(to, at)| (to, at + addend))?
                }
            };
            if let Some((key, at)) = owner {
                let reference = Reference { at, field, is_indirect, to, offset, bias };
                self.items.entry(key).and_modify(|item| item.references.push(reference));
            } else if let (Some(item), Ok(place)) = (self.items.get_mut(&to), offset.try_into()) {
                let table = self.elf.section_by_index(index)?;
                let entry = table.data()?.iter().skip(at as usize).take(16).copied().collect();
                item.table_entries.push(TableEntry {
                    at: place,
                    table: table.name()?.to_owned(),
                    entry,
                });
            }
        }
        self.items.values_mut().for_each(|item| item.references.sort_by_key(|it| it.at));
        Ok(())
    }
}

/// And whether it is indirect.
fn field_of(relocation_type: u32) -> (Option<Field>, bool) {
    match relocation_type {
        elf::R_X86_64_64 => (Some(Field::Absolute64), false),
        elf::R_X86_64_32 => (Some(Field::Unsigned32), false),
        elf::R_X86_64_32S => (Some(Field::Signed32), false),
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => (Some(Field::Relative32), false),
        elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
            (Some(Field::Relative32), true)
        }
        _ => (None, false),
    }
}

fn bias(item: &Item, at: usize) -> i64 {
    let code = if item.kind == Kind::Function { &item.bytes[..] } else { &[] };
    let mut ends = decode(code).map(|instruction| instruction.next_ip() as i64 - at as i64);
    ends.find(|&distance| distance > 0).unwrap_or(0)
}

/// `count.3` as `count`, and likewise the names that the kernel's macros make unique.
pub fn stem(symbol: &str) -> &str {
    let short = symbol.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_numbered = short.ends_with('.') || symbol.starts_with("__UNIQUE_ID");
    if is_numbered { short.trim_end_matches('.') } else { symbol }
}

/// Names each numbered variable after the first function that uses it, since one more of them
/// renumbers the rest.
fn without_serial_numbers(items: BTreeMap<Key, Item>) -> BTreeMap<Key, Item> {
    let is_numbered = |key: &Key| {
        items.get(key).is_some_and(|it| it.kind != Kind::Function && stem(&it.symbol) != it.symbol)
            && !key.name.starts_with('.')
    };
    let mut names = BTreeMap::<Key, Key>::new();
    let mut counts = HashMap::<String, usize>::new();
    let mut users: Vec<_> = items.keys().filter(|key| !is_numbered(key)).rev().collect();
    while let Some(user) = users.pop() {
        let user_name = names.get(user).unwrap_or(user).name.clone();
        for Reference { to, .. } in &items[user].references {
            if is_numbered(to) && !names.contains_key(to) {
                let name = format!("{} of {user_name}", stem(&to.name));
                let count = counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
                names.insert(to.clone(), Key { name: format!("{name} #{count}"), file: to.file });
                users.push(to);
            }
        }
    }
    let is_unused = |key: &Key| is_numbered(key) && !names.contains_key(key);
    let unused: Vec<_> = items.keys().filter(|key| is_unused(key)).cloned().collect();
    let rename = |key: &Key| names.get(key).unwrap_or(key).clone();
    let kept = items.into_iter().filter(|(key, _)| !unused.contains(key));
    kept.map(|(key, mut item)| {
        item.references.iter_mut().for_each(|it| it.to = rename(&it.to));
        (rename(&key), item)
    })
    .collect()
}
