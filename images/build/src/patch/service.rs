//! A patch for a program or a library, from a file of replacements.

use std::path::PathBuf;

use object::read::elf::{ProgramHeader, SectionHeader};
use object::{Object, ObjectSegment, elf};
use rekindle_patch::{Referent, Target};

use super::assembly::{Assembly, Resolved};
use super::symbols::{self, File, Symbols};
use super::unit::{Item, Kind, Reference, Unit};
use super::{BuiltPatch, Error, compile, fail, machine_code, read};

pub struct ServicePatch {
    /// The program or library, as the guest has it.
    pub program: PathBuf,
    /// Its debugging file, for symbols that it does not export.
    pub symbols: Option<PathBuf>,
    /// Each function that is not static here replaces the one of its name.
    pub source: PathBuf,
    pub flags: Vec<String>,
}

impl ServicePatch {
    pub fn make(&self) -> Result<BuiltPatch, Error> {
        let name = self.program.display();
        let bytes = read(&self.program)?;
        let Ok(program) = File::parse(&bytes[..]) else { fail!("{name} is not a 64-bit ELF file") };
        let Some(build_id) = program.build_id()? else { fail!("{name} has no build ID") };
        let mut symbols = Symbols::of(&program, name.to_string())?;
        if let Some(path) = &self.symbols {
            let bytes = read(path)?;
            let debugging = File::parse(&bytes[..])?;
            if debugging.build_id()? != Some(build_id) {
                fail!("{} is for another build of {name}", path.display());
            }
            symbols.add_unexported(&debugging)?;
        }

        let mut unit = Unit::default();
        unit.add(0, &compile::for_program(&self.source, &self.flags)?)?;
        let mut assembly = Assembly::new(&unit, Target::Service, build_id.to_vec());
        let mut warnings = Vec::new();
        for (key, item) in unit.0.iter().filter(|(key, _)| key.file.is_none()) {
            for function in names(item) {
                let old = match item.kind {
                    Kind::Function => symbols.find(function)?,
                    Kind::Variable => fail!("the variable {function} must be static or extern"),
                    Kind::Constant => continue,
                };
                let code = code_from(&program, old.address);
                let Some(code) = code.filter(|_| old.kind != symbols::Kind::Variable) else {
                    fail!("{function} is not a function of {name}");
                };
                match (is_used(&program, old.address), symbols.relatives_of(function)) {
                    (true, None) => {}
                    (true, Some(others)) => {
                        warnings.push(format!("beside {function}, {name} has {others}"));
                    }
                    (false, None) => {
                        fail!("nothing in {name} calls {function}; replace its callers")
                    }
                    (false, Some(others)) => {
                        fail!("nothing in {name} calls {function}; choose from {others}")
                    }
                }
                let site = machine_code::site(function, old.address, code, old.size, false)?;
                if old.kind == symbols::Kind::Indirect {
                    let slots = irelative_slots(&program, old.address)?;
                    assembly.replace_indirect(site, key, symbols.exported_names(old), slots)?;
                } else {
                    assembly.replace(site, key)?;
                }
            }
        }

        let resolve = |Reference { to, is_indirect, offset, .. }: &Reference| {
            // A replaced function keeps its address, but its parts lead into the new code.
            let is_entry =
                |it: &Item| it.kind == Kind::Function && to.file.is_none() && *offset == 0;
            let name = match unit.0.get(to) {
                Some(item) if !is_entry(item) => return Ok(Resolved::Carried),
                Some(item) => names(item)[0],
                None => &to.name,
            };
            // A library's own variable may have been moved into the program, so its slot comes first.
            Ok(match (symbols.slot(name), symbols.find(name)) {
                (Some(slot), found) if *is_indirect || found.is_err() => Resolved::Imported(slot),
                (_, found) => match found? {
                    it if it.kind == symbols::Kind::Indirect => Resolved::Indirect(it.address),
                    it => Resolved::Outside(Referent::Symbol(it.address)),
                },
            })
        };
        let patch = assembly.finish(|_, _, _| Ok(()), resolve)?;
        Ok(BuiltPatch { patch, warnings })
    }
}

/// What an item stands for. If `symver` has named a version, its own name is only a handle.
fn names(item: &Item) -> Vec<&String> {
    let all = [&item.symbol].into_iter().chain(&item.aliases);
    let has_version = all.clone().any(|name| name.contains('@'));
    all.filter(|name| name.contains('@') == has_version).collect()
}

/// False if a function is neither exported nor referred to, as when each call of it was inlined.
fn is_used(file: &File, address: u64) -> bool {
    let endian = file.endian();
    let mut loaded =
        file.elf_program_headers().iter().filter(|it| it.p_type(endian) == elf::PT_LOAD);
    loaded.any(|segment| {
        let bytes = segment.data(endian, file.data()).unwrap_or_default();
        let is_code = segment.p_flags(endian) & elf::PF_X != 0;
        bytes.array_windows().any(|word| u32::from_le_bytes(*word) == address as u32)
            || is_code && machine_code::may_refer_to(bytes, segment.p_vaddr(endian), address)
    })
}

/// To the end of its segment.
fn code_from<'a>(file: &File<'a>, address: u64) -> Option<&'a [u8]> {
    file.segments().find_map(|segment| {
        let offset = address.checked_sub(segment.address())? as usize;
        segment.data().ok()?.get(offset..).filter(|rest| !rest.is_empty())
    })
}

/// Where the file has that resolver's choice put as it starts. Static programs have these too.
fn irelative_slots(file: &File, resolver: u64) -> Result<Vec<u64>, Error> {
    let endian = file.endian();
    let mut slots = Vec::new();
    for section in file.elf_section_table().iter() {
        let relocations = section.rela(endian, file.data())?.map_or(&[][..], |(all, _)| all);
        let own = relocations.iter().filter(|it| {
            it.r_type(endian, false) == elf::R_X86_64_IRELATIVE
                && it.r_addend.get(endian) as u64 == resolver
        });
        slots.extend(own.map(|it| it.r_offset.get(endian)));
    }
    Ok(slots)
}
