//! What a name means in a program or a library. As for the dynamic linker, a plain name is the default
//! version of a symbol, and `NAME@VERSION` any other.

use std::collections::BTreeSet;

use object::read::elf::{ElfFile64, VersionTable};
use object::{
    LittleEndian, Object, ObjectSymbol, RelocationFlags, RelocationTarget, SymbolIndex, elf,
};

use super::{Error, fail};

pub type File<'a> = ElfFile64<'a, LittleEndian>;
type Versions<'a> = VersionTable<'a, elf::FileHeader64<LittleEndian>>;

/// The most that a message lists.
const MAX_CHOICES: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Function,
    /// Its address is that of a resolver, which returns the function's.
    Indirect,
    Variable,
}

#[derive(Clone, PartialEq)]
struct Name {
    plain: String,
    version: Option<String>,
    is_default: bool,
}

#[derive(Clone)]
pub struct Symbol {
    name: Name,
    is_exported: bool,
    pub address: u64,
    pub size: usize,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Symbols {
    /// The file's, for messages.
    file: String,
    defined: Vec<Symbol>,
    /// With the slots that the dynamic linker fills.
    imported: Vec<(Name, u64)>,
}

impl Name {
    fn parse(text: &str) -> Self {
        let (plain, version) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        Self {
            plain: plain.to_owned(),
            version: version.map(|it| it.trim_start_matches('@').to_owned()),
            is_default: version.is_none_or(|it| it.starts_with('@')),
        }
    }

    fn of_dynamic(file: &File, versions: &Versions, index: SymbolIndex) -> Result<Self, Error> {
        let endian = file.endian();
        let table = file.elf_dynamic_symbol_table();
        let plain = table.symbol_name(endian, table.symbol(index)?)?;
        let number = versions.version_index(endian, index);
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Self {
            plain: text(plain),
            version: versions.version(number)?.map(|version| text(version.name())),
            is_default: !number.is_hidden(),
        })
    }

    fn answers(&self, wanted: &Self) -> bool {
        self.plain == wanted.plain
            && if wanted.version.is_some() {
                self.version == wanted.version
            } else {
                self.is_default
            }
    }

    fn in_full(&self) -> String {
        self.version.as_ref().map_or(self.plain.clone(), |it| format!("{}@{it}", self.plain))
    }
}

impl Symbols {
    pub fn of(file: &File, name: String) -> Result<Self, Error> {
        let mut symbols = Self { file: name, ..Self::default() };
        let versions = file.elf_section_table().versions(file.endian(), file.data())?;
        let versions = versions.unwrap_or_default();
        for symbol in file.dynamic_symbols() {
            symbols.define(&symbol, Name::of_dynamic(file, &versions, symbol.index())?, true);
        }
        for (slot, relocation) in file.dynamic_relocations().into_iter().flatten() {
            if let (RelocationTarget::Symbol(index), RelocationFlags::Elf { r_type }) =
                (relocation.target(), relocation.flags())
                && matches!(r_type, elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT)
            {
                symbols.imported.push((Name::of_dynamic(file, &versions, index)?, slot));
            }
        }
        symbols.add_unexported(file).map(|()| symbols)
    }

    /// From the file itself, or from its debugging file.
    pub fn add_unexported(&mut self, file: &File) -> Result<(), Error> {
        file.symbols().try_for_each(|symbol| {
            self.define(&symbol, Name::parse(symbol.name()?), false);
            Ok(())
        })
    }

    fn define<'a>(&mut self, symbol: &impl ObjectSymbol<'a>, name: Name, is_exported: bool) {
        let object::SymbolFlags::Elf { st_info, .. } = symbol.flags() else { return };
        let kind = match st_info & 0xf {
            _ if symbol.section_index().is_none() => return,
            elf::STT_FUNC => Kind::Function,
            elf::STT_GNU_IFUNC => Kind::Indirect,
            elf::STT_OBJECT | elf::STT_NOTYPE => Kind::Variable,
            _ => return,
        };
        let address = symbol.address();
        self.defined.push(Symbol {
            name,
            is_exported,
            address,
            size: symbol.size() as usize,
            kind,
        });
    }

    /// What is exported comes before a static symbol of the same name.
    pub fn find(&self, text: &str) -> Result<&Symbol, Error> {
        let file = &self.file;
        let wanted = Name::parse(text);
        let is_exported =
            self.defined.iter().any(|it| it.is_exported && it.name.plain == wanted.plain);
        let mut found = self
            .defined
            .iter()
            .filter(|it| it.name.answers(&wanted) && it.is_exported == is_exported);
        match (found.next(), self.relatives(&wanted)) {
            (Some(first), _) if found.all(|other| other.address == first.address) => Ok(first),
            (Some(_), _) => fail!("{file} has several static symbols named {text}"),
            (None, Some(choices)) if is_exported && wanted.version.is_none() => {
                fail!("{file} has {text} only for old programs; choose from {choices}")
            }
            (None, Some(choices)) => fail!("{file} has no {text}; choose from {choices}"),
            (None, None) if self.slot(text).is_some() => {
                fail!("{file} only imports {text}; patch the library that has it")
            }
            (None, None) => fail!("{file} neither has nor imports {text}, or it needs --symbols"),
        }
    }

    /// Other versions of a name, and the copies that a compiler has made, such as `NAME.constprop.0`.
    fn relatives(&self, wanted: &Name) -> Option<String> {
        let stem = |name: &Name| name.plain.split('.').next().map(str::to_owned);
        let related = self.defined.iter().map(|it| &it.name).filter(|name| {
            stem(name) == stem(wanted) && !name.answers(wanted) && !name.plain.ends_with(".cold")
        });
        let names = BTreeSet::from_iter(related.map(Name::in_full));
        let names = Vec::from_iter(names.into_iter().take(MAX_CHOICES));
        (!names.is_empty()).then(|| names.join(", "))
    }

    pub fn relatives_of(&self, text: &str) -> Option<String> {
        self.relatives(&Name::parse(text))
    }

    /// Where the dynamic linker leaves the address of what the file imports by that name.
    pub fn slot(&self, text: &str) -> Option<u64> {
        let wanted = Name::parse(text);
        self.imported.iter().find(|(name, _)| name.answers(&wanted)).map(|(_, slot)| *slot)
    }

    /// All by which other files can ask for it.
    pub fn exported_names(&self, symbol: &Symbol) -> Vec<String> {
        let same = self.defined.iter().filter(|it| it.is_exported && it.address == symbol.address);
        same.map(|it| it.name.in_full()).collect()
    }
}
