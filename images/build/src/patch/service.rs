//! A patch for a program or a library, from a file of replacements.

use std::collections::HashMap;
use std::path::PathBuf;

use object::read::elf::ElfFile64;
use object::{
    LittleEndian, Object, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationFlags,
    RelocationTarget, SymbolKind, elf,
};
use rekindle_patch::{Referent, Target};

use super::assembly::{Assembly, Resolved};
use super::unit::{Item, Kind, Reference, Unit};
use super::{BuiltPatch, Error, compile, fail, machine_code, read};

type File<'a> = ElfFile64<'a, LittleEndian>;

pub struct ServicePatch {
    /// The program or library, as the guest has it.
    pub program: PathBuf,
    /// Its debugging file, for symbols that it does not export.
    pub symbols: Option<PathBuf>,
    /// Each function that is not static here replaces the one of its name.
    pub source: PathBuf,
    pub flags: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
struct Symbol {
    address: u64,
    size: usize,
    is_function: bool,
}

impl ServicePatch {
    pub fn make(&self) -> Result<BuiltPatch, Error> {
        let name = self.program.display();
        let bytes = read(&self.program)?;
        let Ok(program) = File::parse(&bytes[..]) else { fail!("{name} is not a 64-bit ELF file") };
        let Some(build_id) = program.build_id()? else { fail!("{name} has no build ID") };
        let mut symbols = HashMap::new();
        add_symbols(&program, &mut symbols)?;
        if let Some(path) = &self.symbols {
            let bytes = read(path)?;
            let debugging = File::parse(&bytes[..])?;
            if debugging.build_id()? != Some(build_id) {
                fail!("{} is for another build of {name}", path.display());
            }
            add_symbols(&debugging, &mut symbols)?;
        }
        let find = |wanted: &str| match symbols.get(wanted).map(Vec::as_slice) {
            Some(&[symbol]) => Ok(symbol),
            Some(_) => fail!("{name} has several symbols named {wanted}"),
            None => fail!("{name} neither has nor imports {wanted}, or it needs --symbols"),
        };

        let mut unit = Unit::default();
        unit.add(0, &compile::for_program(&self.source, &self.flags)?)?;
        let mut assembly = Assembly::new(&unit, Target::Service, build_id.to_vec());
        for (key, item) in unit.0.iter().filter(|(key, _)| key.file.is_none()) {
            for function in [&item.symbol].into_iter().chain(&item.aliases) {
                let old = match item.kind {
                    Kind::Function => find(function)?,
                    Kind::Variable => fail!("the variable {function} must be static or extern"),
                    Kind::Constant => continue,
                };
                let Some(code) = code_from(&program, old.address).filter(|_| old.is_function)
                else {
                    fail!("{function} is not a function of {name}");
                };
                assembly.replace(
                    machine_code::site(function, old.address, code, old.size, false)?,
                    key,
                )?;
            }
        }

        let imports = imports(&program)?;
        let resolve = |Reference { to, is_indirect, offset, .. }: &Reference| {
            // A replaced function keeps its address, but its parts lead into the new code.
            let is_entry =
                |it: &Item| it.kind == Kind::Function && to.file.is_none() && *offset == 0;
            let is_own = unit.0.get(to).is_some_and(|it| !is_entry(it));
            // A library's own variable may have been moved into the program, so its slot comes first.
            let slot = imports.get(&to.name).filter(|_| *is_indirect || find(&to.name).is_err());
            Ok(match slot {
                _ if is_own => Resolved::Carried,
                Some(&slot) => Resolved::Imported(slot),
                None => Resolved::Outside(Referent::Symbol(find(&to.name)?.address)),
            })
        };
        let patch = assembly.finish(|_, _, _| Ok(()), resolve)?;
        Ok(BuiltPatch { patch, warnings: Vec::new() })
    }
}

fn add_symbols(file: &File, all: &mut HashMap<String, Vec<Symbol>>) -> Result<(), Error> {
    // An indirect function's symbol is the code that chooses it, so it does not count.
    for symbol in file.symbols().chain(file.dynamic_symbols()).filter(|it| it.is_definition()) {
        let is_function = symbol.kind() == SymbolKind::Text;
        let new = Symbol { address: symbol.address(), size: symbol.size() as usize, is_function };
        let named = all.entry(symbol.name()?.to_owned()).or_default();
        if !named.contains(&new) {
            named.push(new);
        }
    }
    Ok(())
}

/// To the end of its segment.
fn code_from<'a>(file: &File<'a>, address: u64) -> Option<&'a [u8]> {
    file.segments().find_map(|segment| {
        let offset = address.checked_sub(segment.address())? as usize;
        segment.data().ok()?.get(offset..).filter(|rest| !rest.is_empty())
    })
}

/// The slots that the dynamic linker fills, by name.
fn imports(file: &File) -> Result<HashMap<String, u64>, Error> {
    let mut slots = HashMap::new();
    let Some(symbols) = file.dynamic_symbol_table() else { return Ok(slots) };
    for (slot, relocation) in file.dynamic_relocations().into_iter().flatten() {
        if let (RelocationTarget::Symbol(index), RelocationFlags::Elf { r_type }) =
            (relocation.target(), relocation.flags())
            && matches!(r_type, elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT)
        {
            slots.entry(symbols.symbol_by_index(index)?.name()?.to_owned()).or_insert(slot);
        }
    }
    Ok(slots)
}
