//! A stock kernel: its code, its build ID, and where the items of a compiled file are in it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use rekindle_kernel::kallsyms::Kallsyms;

use crate::patch::machine_code::compare;
use crate::patch::unit::{Item, Key, Unit};
use crate::patch::{Error, fail, read};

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
        let ((text, text_at), (constants, _)) = (section(".text")?, section(".rodata")?);
        let (notes, notes_at) = section(".notes")?;
        let build_id = elf.build_id()?.unwrap_or_default();
        let Some(offset) = notes.windows(build_id.len().max(1)).position(|it| it == build_id)
        else {
            fail!("{name} has no build ID");
        };
        let Some(table) = Kallsyms::find(constants) else {
            fail!("{name} has no table of its symbols; it needs CONFIG_KALLSYMS_ALL");
        };
        let (mut symbols, mut addresses) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for symbol in table.symbols(constants) {
            symbols.entry(symbol.name).or_default().push(symbol.address);
            addresses.push(symbol.address);
        }
        let (build_id, build_id_at) = (build_id.to_vec(), notes_at + offset as u64);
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
