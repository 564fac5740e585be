//! Does the slow part of shuffling a kernel's functions, once: it turns a kernel that still has its
//! symbols and relocation sections into one that has a plan in their place.

mod fixups;
mod kernel;
mod pieces;

use object::Object;
use object::read::elf::ElfFile64;
use rekindle_kernel::kallsyms::{Kallsyms, name_size};
use rekindle_kernel::plan::{self, Header, PIECE_UNIT, Piece, Plan};
use rekindle_kernel::{Elf, Relocations};

pub use self::kernel::Error;
use self::kernel::{EXCEPTIONS, Kernel, ORC_ADDRESSES, unfit};
use self::pieces::Pieces;

const PROGRAM_HEADER: usize = 56;
const PAGE: usize = 4096;

/// The kernel with a plan, or `None` if it was not built to be shuffled. Both are ELF files that are
/// followed by their relocations.
pub fn plan(bytes: &[u8]) -> Result<Option<Vec<u8>>, Error> {
    let head = &bytes[..bytes.len().min(Elf::HEAD_BYTES)];
    let (Ok(file), Ok(elf)) = (ElfFile64::parse(bytes), Elf::parse(head)) else { return Ok(None) };
    let kernel = Kernel { file, elf };
    let (Some(start), Some(end), Some(_)) = (
        kernel.symbol("__shuffle_start"),
        kernel.symbol("__shuffle_end"),
        kernel.file.section_by_name(".rela.text"),
    ) else {
        return Ok(None);
    };
    let relocations = bytes.get(kernel.elf.file_end as usize..).ok_or(Error::Damaged)?;
    Relocations::parse(relocations)?;
    if kernel.symbol("__start_mcount_loc").is_some() {
        return Err(unfit("it has CONFIG_DYNAMIC_FTRACE"));
    }

    let orc = kernel.section(ORC_ADDRESSES)?;
    let fields = orc.bytes.as_chunks().0.iter().enumerate();
    let unwound = Vec::from_iter(fields.map(|(index, field)| {
        orc.address.wrapping_add_signed(4 * index as i64 + i64::from(i32::from_le_bytes(*field)))
    }));
    if !unwound.is_sorted() {
        return Err(unfit("its unwinder's table is not sorted"));
    }
    let references = fixups::read(&kernel)?;
    let relocated = references.iter().map(|it| it.address).collect();
    let pieces = Pieces::find(&kernel, start..end, &unwound, &relocated)?;
    let (header, runs) = tables(&kernel, &pieces, &unwound)?;
    let plan = Plan::encode(header, &runs, &fixups::encode(&references, &pieces)?);
    Ok(Some([&with_plan(bytes, &kernel.elf, &plan)?, relocations].concat()))
}

fn tables(
    kernel: &Kernel,
    pieces: &Pieces,
    unwound: &[u64],
) -> Result<(Header, Vec<Piece>), Error> {
    let text = kernel.section(".text")?;
    let constants = kernel.section(".rodata")?;
    let table = Kallsyms::find(constants.bytes).ok_or_else(|| unfit("it lacks CONFIG_KALLSYMS"))?;
    let sequence = table.sequence.ok_or_else(|| unfit("it is older than Linux 6.4"))?;
    let symbols = table.symbols(constants.bytes);
    if symbols.len() != table.count || !symbols.is_sorted_by_key(|symbol| symbol.address) {
        return Err(unfit("its symbols are not sorted"));
    }
    let mut names = vec![table.names.start];
    for index in 0..table.count {
        let (_, size) = name_size(&constants.bytes[names[index]..]).ok_or(Error::Damaged)?;
        names.push(names[index] + size);
    }

    // For each bound between pieces: the text, the unwinder's entries, the symbols and the names before it.
    let before = |&bound: &u64| {
        let symbol = symbols.partition_point(|symbol| symbol.address < bound);
        let units = (bound - text.address) as usize / PIECE_UNIT;
        [units, unwound.partition_point(|&address| address < bound), symbol, names[symbol]]
    };
    let bounds = Vec::from_iter(pieces.bounds.iter().map(before));
    let runs = bounds.windows(2).map(|pair| {
        let run = |table: usize| u16::try_from(pair[1][table] - pair[0][table]).ok();
        Some(Piece {
            text_units: run(0)?,
            orc_entries: run(1)?,
            symbols: run(2)?,
            name_bytes: run(3)?,
        })
    });
    let runs: Vec<_> =
        runs.collect::<Option<_>>().ok_or_else(|| unfit("a function is too large"))?;

    let [units, orc, symbol, name] = bounds[0];
    let exceptions = kernel.section(EXCEPTIONS)?;
    let in_constants = |offset: usize| constants.offset + offset as u32;
    let header = Header {
        pieces: runs.len() as u32,
        text: text.offset + (units * PIECE_UNIT) as u32,
        orc_addresses: kernel.section(ORC_ADDRESSES)?.offset + 4 * orc as u32,
        orc_entries: kernel.section(".orc_unwind")?.offset + 6 * orc as u32,
        symbol_offsets: in_constants(table.offsets + 4 * symbol),
        symbol_names: in_constants(name),
        first_symbol: symbol as u32,
        all_symbols: table.count as u32,
        all_names: in_constants(table.names.start),
        markers: in_constants(table.markers),
        sequence: in_constants(sequence),
        exceptions: exceptions.offset,
        exception_count: (exceptions.bytes.len() / 12) as u32,
    };
    Ok((header, runs))
}

/// An ELF file of the plan and the loaded segments, and nothing else. A loader that knows no plans can
/// still boot it.
fn with_plan(bytes: &[u8], elf: &Elf, plan: &[u8]) -> Result<Vec<u8>, Error> {
    let mut file = bytes[..64].to_vec();
    file.resize(PAGE, 0);
    let mut headers = Vec::new();
    let mut add = |kind: u64, content: &[u8], address: u64, size: u64| {
        let offset = file.len().next_multiple_of(PAGE);
        file.resize(offset, 0);
        file.extend(content);
        let words =
            [kind, offset as u64, address, address, content.len() as u64, size, PAGE as u64];
        headers.extend(words.map(u64::to_le_bytes).concat());
    };
    add(plan::SEGMENT_TYPE.into(), plan, 0, 0);
    let last = elf.segments.iter().map(|segment| segment.address).max();
    for segment in &elf.segments {
        const LOAD_WITH_ALL_RIGHTS: u64 = 7 << 32 | 1;
        let content = bytes.get(segment.file.start as usize..segment.file.end as usize);
        let content = content.ok_or(Error::Damaged)?;
        // Fresh memory holds zeros anyway, and the kernel pads its sections with megabytes of them.
        let stored = content.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1);
        let is_last = Some(segment.address) == last;
        let size = if is_last { elf.memory.end - segment.address } else { content.len() as u64 };
        add(LOAD_WITH_ALL_RIGHTS, &content[..stored], segment.address, size);
    }
    let count = (headers.len() / PROGRAM_HEADER) as u16;
    file[..PAGE].get_mut(64..64 + headers.len()).ok_or(Error::Damaged)?.copy_from_slice(&headers);
    // The program headers follow the file's own, and there are no sections.
    file[32..48].copy_from_slice(&64_u128.to_le_bytes());
    file[56..64].copy_from_slice(&u64::from(count).to_le_bytes());
    Ok(file)
}
