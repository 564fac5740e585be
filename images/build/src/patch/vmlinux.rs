//! A stock kernel: its code, its build ID, and where the items of a compiled file are in it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use iced_x86::{Instruction, Mnemonic};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use rekindle_kernel::kallsyms::Kallsyms;
use rekindle_patch::Field;

use super::machine_code::{branch_target, decode, is_padding};
use super::unit::{Item, Key, Kind, Unit};
use super::{Error, fail, read};

const MAX_UNPACKED: usize = 1 << 30;

pub struct Vmlinux {
    pub build_id: Vec<u8>,
    pub build_id_at: u64,
    text: Vec<u8>,
    text_at: u64,
    symbols: HashMap<String, Vec<u64>>,
    /// Those of all symbols, in order.
    addresses: Vec<u64>,
}

impl Vmlinux {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display();
        // Zeros that are never written take no memory.
        let mut file = vec![0; MAX_UNPACKED];
        match rekindle_boot::unpack_kernel(&read(path)?, &mut file) {
            Ok(size) => file.truncate(size),
            Err(why) => fail!("{name}: {why}"),
        }
        let elf = ElfFile64::<LittleEndian>::parse(&file[..])?;
        let section = |wanted| match elf.section_by_name(wanted) {
            Some(section) => Ok((section.data()?, section.address())),
            None => fail!("{name} has no section {wanted}"),
        };
        let (text, text_at) = section(".text")?;
        let (constants, _) = section(".rodata")?;
        let (notes, notes_at) = section(".notes")?;
        let build_id = elf.build_id()?.unwrap_or_default();
        let Some(offset) = notes.windows(build_id.len().max(1)).position(|it| it == build_id)
        else {
            fail!("{name} has no build ID");
        };
        let Some(table) = Kallsyms::find(constants) else {
            fail!("{name} has no table of its symbols; it needs CONFIG_KALLSYMS_ALL");
        };
        let mut symbols = HashMap::<_, Vec<_>>::new();
        let mut addresses = Vec::new();
        for symbol in table.symbols(constants) {
            symbols.entry(symbol.name).or_default().push(symbol.address);
            addresses.push(symbol.address);
        }
        let build_id = build_id.to_vec();
        let build_id_at = notes_at + offset as u64;
        Ok(Self { build_id, build_id_at, text: text.to_vec(), text_at, symbols, addresses })
    }

    pub fn all_named(&self, name: &str) -> &[u64] {
        self.symbols.get(name).map_or(&[], Vec::as_slice)
    }

    /// Up to the next symbol.
    pub fn code_at(&self, address: u64) -> &[u8] {
        let next = self.addresses.get(self.addresses.partition_point(|&other| other <= address));
        let offset = |address: u64| address.wrapping_sub(self.text_at) as usize;
        next.and_then(|&next| self.text.get(offset(address)..offset(next))).unwrap_or_default()
    }

    pub fn has_at(&self, item: &Item, address: u64) -> bool {
        compare(item, self.code_at(address), address).is_some()
    }

    /// Several files may have a static of one name. So each function that is recognized tells, by its
    /// code in this kernel, which one is meant.
    pub fn locate<'a>(&self, Unit(items): &'a Unit) -> BTreeMap<&'a Key, u64> {
        let mut found = BTreeMap::new();
        let mut waiting = Vec::new();
        for (key, item) in items {
            let mut candidates = self.all_named(&item.symbol).to_vec();
            if candidates.len() > 1 {
                candidates.retain(|&address| self.has_at(item, address));
            }
            if let [address] = candidates[..] {
                waiting.push((key, address));
            }
        }
        while let Some((key, address)) = waiting.pop() {
            if found.contains_key(key) {
                continue;
            }
            found.insert(key, address);
            let learnt = items.get(key).and_then(|it| compare(it, self.code_at(address), address));
            let is_so_named = |(key, address): &(&Key, u64)| {
                let symbol = items.get(*key).map_or(&key.name, |item| &item.symbol);
                self.all_named(symbol).contains(address)
            };
            waiting.extend(learnt.into_iter().flatten().filter(is_so_named));
        }
        found
    }
}

/// If `item` is the function whose `code` is at `address`, the addresses of what it refers to.
///
/// Padding and plain jumps are left out: their form depends on the layout, and Linux's build turns some
/// of the one into the other.
fn compare<'a>(item: &'a Item, code: &[u8], address: u64) -> Option<Vec<(&'a Key, u64)>> {
    let counts = |it: &Instruction| {
        let is_plain_jump = it.mnemonic() == Mnemonic::Jmp && branch_target(it).is_some();
        !is_padding(it) && !is_plain_jump && it.mnemonic() != Mnemonic::Endbr64
    };
    (item.kind == Kind::Function).then_some(())?;
    let mut linked = decode(code).filter(counts);
    let mut learnt = Vec::new();
    for ours in decode(&item.bytes).filter(counts) {
        let theirs = linked.next().filter(|it| it.mnemonic() == ours.mnemonic())?;
        let span = ours.ip() as usize..ours.next_ip() as usize;
        let references = item.references.iter().filter(|it| span.contains(&it.at));
        if branch_target(&ours).is_some() {
            let target = address.wrapping_add(branch_target(&theirs)?);
            learnt.extend(references.map(|it| (&it.to, target.wrapping_add_signed(-it.offset))));
            continue;
        }
        let mut bytes = code[theirs.ip() as usize..theirs.next_ip() as usize].to_vec();
        for reference in references {
            let field = reference.field?;
            let stored = bytes.get_mut(reference.at - span.start..)?.get_mut(..field.size())?;
            let value = match field {
                Field::Absolute64 => u64::from_le_bytes(*stored.first_chunk()?),
                _ => i32::from_le_bytes(*stored.first_chunk()?) as u64,
            };
            let base = if field == Field::Relative32 { address + theirs.next_ip() } else { 0 };
            let target = base.wrapping_add(value).wrapping_add_signed(-reference.offset);
            learnt.push((&reference.to, target));
            stored.fill(0);
        }
        (bytes == item.bytes[span]).then_some(())?;
    }
    Some(learnt)
}
