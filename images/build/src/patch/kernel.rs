//! A kernel patch, from the source of some files before and after a fix.

use std::path::PathBuf;

use rekindle_patch::{JUMP, Referent, Site, Target};

use super::assembly::{Assembly, Resolved};
use super::machine_code::{self, NOP_2, NOP_5};
use super::unit::{Item, Kind, Reference, Unit};
use super::vmlinux::Vmlinux;
use super::{BuiltPatch, Error, changes, compile, fail, read};

const FTRACE_HOOK: &str = "__fentry__";
const BUG_TABLE: &str = "__bug_table";
/// Tables without which code still runs right, if not always as fast.
const OPTIONAL_TABLES: [&str; 10] = [
    BUG_TABLE,
    "__mcount_loc",
    ".call_sites",
    ".ibt_endbr_seal",
    ".orc_unwind_ip",
    ".parainstructions",
    ".retpoline_sites",
    ".return_sites",
    ".smp_locks",
    ".static_call_sites",
];
/// Those that matter even where they name a function's first byte.
const VITAL_TABLES: [(&str, &str); 3] = [
    ("__ex_table", "an instruction that may fault"),
    ("__jump_table", "a static key or tracepoint"),
    (".altinstructions", "code that depends on the processor"),
];

pub struct KernelPatch {
    /// A bzImage or an ELF file.
    pub kernel: PathBuf,
    /// Where Kbuild builds modules for it.
    pub headers: PathBuf,
    /// Two source trees. What the fixed one lacks comes from the original.
    pub original: PathBuf,
    pub fixed: PathBuf,
    /// The C files to compare, within the trees.
    pub files: Vec<PathBuf>,
    pub flags: Vec<String>,
}

impl KernelPatch {
    pub fn make(&self) -> Result<BuiltPatch, Error> {
        let kernel = Vmlinux::read(&self.kernel)?;
        let &[init_task] = kernel.all_named("init_task") else {
            fail!("{} lists no variables; it needs CONFIG_KALLSYMS_ALL", self.kernel.display());
        };
        let config = read(&self.headers.join("include/config/auto.conf"))?;
        let config = String::from_utf8_lossy(&config);
        let has = |option| config.lines().any(|line| line == format!("CONFIG_{option}=y"));

        let mut original = Unit::default();
        let mut fixed = Unit::default();
        for (index, file) in self.files.iter().enumerate() {
            let compile = |trees| compile::with_kbuild(&self.headers, trees, file, &self.flags);
            let trees = [self.fixed.as_path(), &self.original];
            original.add(index, &compile(&trees[1..])?)?;
            fixed.add(index, &compile(&trees)?)?;
        }
        let changes = changes::between(&original, &fixed)?;
        let found = kernel.locate(&original);

        let target = Target::Kernel { init_task, build_id_at: kernel.build_id_at };
        let mut assembly = Assembly::new(&fixed, target, kernel.build_id.clone());
        for key in &changes.replaced {
            let item = &original.0[key];
            let Some(&address) = found.get(key).filter(|&&at| kernel.has_at(item, at)) else {
                fail!(
                    "the original {} does not compile to what the kernel has; use the kernel's own \
                     source, headers and compiler",
                    key.name
                );
            };
            assembly.replace(site(item, &kernel, address, has("PREEMPTION"))?, key)?;
        }

        let resolve = |reference: &Reference| {
            let key = &reference.to;
            let item = fixed.0.get(&reference.to);
            let is_part = |it: &Item| it.kind == Kind::Constant || it.symbol.ends_with(".cold");
            // A function's address stays the old one, which leads to the newest code.
            let is_interior = changes.replaced.contains(key) && reference.offset != 0;
            if changes.carried.contains(key) || item.is_some_and(is_part) || is_interior {
                return Ok(Resolved::Carried);
            }
            Ok(Resolved::Outside(match (found.get(key), kernel.all_named(&key.name)) {
                _ if key.name == "__x86_return_thunk" => Referent::ReturnThunk,
                (Some(&address), _) => Referent::Symbol(address),
                (None, &[address]) if key.file.is_none() => Referent::Symbol(address),
                (None, []) => {
                    fail!("the kernel has no {}; a patch cannot use a module's", key.name)
                }
                (None, _) => fail!("the kernel has several symbols named {}", key.name),
            }))
        };
        let mut warnings = changes.warnings.clone();
        let flags_at = if has("DEBUG_BUGVERBOSE") { 10 } else { 4 };
        let patch = assembly.finish(
            |item, code, references| {
                check_movable(item)?;
                if silence_warnings(item, code, flags_at) {
                    warnings.push(format!("a WARN in {} will print no trace", item.symbol));
                }
                for hook in references.extract_if(.., |it| it.to.name == FTRACE_HOOK) {
                    code[hook.at - 1..][..JUMP].copy_from_slice(&NOP_5);
                }
                Ok(())
            },
            resolve,
        )?;
        Ok(BuiltPatch { patch, warnings })
    }
}

fn site(item: &Item, kernel: &Vmlinux, address: u64, is_preemptible: bool) -> Result<Site, Error> {
    let name = &item.symbol;
    let code = kernel.code_at(address);
    let site = machine_code::site(name, address, code, code.len(), true)?;
    let skip = usize::from(site.skip);
    if item.references.iter().any(|it| it.at == skip + 1 && it.to.name == FTRACE_HOOK) {
        // The kernel has made that call a no-op, unless the function is being traced.
        return Ok(Site { expected: NOP_5.map(Some), ..site });
    }
    let mut table_entries =
        item.table_entries.iter().filter(|it| (skip..skip + JUMP).contains(&it.at));
    if table_entries
        .any(|it| it.table != ".orc_unwind_ip" && (it.at > 0 || is_code_table(&it.table)))
    {
        fail!("{name} cannot be replaced: the kernel itself rewrites its first bytes");
    }
    if is_preemptible && !site.is_one_instruction {
        fail!(
            "{name} cannot be replaced: it is not traceable, and a task may stop in its first bytes"
        );
    }
    Ok(site)
}

fn is_code_table(table: &str) -> bool {
    OPTIONAL_TABLES.contains(&table) || VITAL_TABLES.iter().any(|(name, _)| *name == table)
}

/// The kernel's tables know nothing of a patch.
fn check_movable(item: &Item) -> Result<(), Error> {
    let name = &item.symbol;
    if item.section.starts_with(".data..percpu") {
        fail!("{name} is a new per-CPU variable; that takes an update");
    }
    for mark in item.table_entries.iter().filter(|_| item.kind == Kind::Function) {
        let table = mark.table.as_str();
        if let Some((_, what)) = VITAL_TABLES.iter().find(|(vital, _)| *vital == table) {
            fail!("{name} has {what} ({table}); that takes an update");
        }
        // Other tables name whole functions, such as those that are exported.
        if mark.at > 0 && !OPTIONAL_TABLES.contains(&table) {
            fail!("{name} needs the table {table}; that takes an update");
        }
    }
    Ok(())
}

/// A WARN is a trap that the kernel looks up and steps over. Not finding it, it would oops.
fn silence_warnings(item: &Item, code: &mut [u8], flags_at: usize) -> bool {
    const IS_WARNING: u8 = 1;
    const UD2: [u8; 2] = [0x0f, 0x0b];
    let mut any = false;
    for mark in item.table_entries.iter().filter(|it| it.table == BUG_TABLE) {
        let is_warning = mark.entry.get(flags_at).is_some_and(|flags| flags & IS_WARNING != 0);
        if let Some(trap) =
            code.get_mut(mark.at..mark.at + 2).filter(|it| is_warning && **it == UD2)
        {
            trap.copy_from_slice(&NOP_2);
            any = true;
        }
    }
    any
}
