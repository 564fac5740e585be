//! Loads the guard, `bpf/guard.c`, which the recipe has put in a section of this program.

use std::error::Error;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use aya::maps::{Array, Map, MapData};
use aya::programs::Program;
use aya::{Btf, Ebpf, EbpfLoader};
use aya_obj::btf::BtfKind;
use object::{Object, ObjectSection};
use rustix::mm::{MapFlags, ProtFlags};

const PAGE: usize = 4096;
/// A kernel without this hook asks `file_ioctl` instead.
const OPTIONAL_HOOK: &str = "bpf_lsm_file_ioctl_compat";
/// Came with the change after which Linux no longer skips a hook that another task is inside.
const MARK_OF_SOUND_HOOKS: &str = "__bpf_prog_enter_sleepable_recur";

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// `enum setting`.
enum Setting {
    Witness,
    LastId,
    PatchDevice,
}

/// It holds until it is dropped.
pub struct Guard {
    _hooks: Ebpf,
    settings: Array<MapData, u32>,
    /// The physical address at which it names the file that is being measured.
    pub page: u64,
}

impl Guard {
    pub fn load(loader: EbpfLoader<'_>, program: &[u8]) -> Outcome<Self> {
        if !fs::read_to_string("/security/lsm")?.split(',').any(|module| module == "bpf") {
            return Err("the kernel needs CONFIG_BPF_LSM=y, and `bpf` among its LSMs".into());
        }
        let types = Btf::from_sys_fs()?;
        let has = |function| types.id_by_type_name_kind(function, BtfKind::Func).is_ok();
        if !has(MARK_OF_SOUND_HOOKS) {
            return Err("the kernel is too old; it needs Linux 6.2, or a recent 6.1".into());
        }
        let section = object::File::parse(program)?;
        let section = section.section_by_name(".guard").ok_or("this program lacks it")?;
        let mut loader = loader;
        // The copy is aligned.
        let mut hooks = loader.btf(Some(&types)).load(&Vec::from(section.data()?))?;

        let measuring = hooks.map("measuring").and_then(|map| match map {
            Map::Array(page) => Some(page),
            _ => None,
        });
        let measuring = measuring.ok_or("it has no page")?;
        let page = physical_address(measuring)?;
        let mut settings =
            Array::try_from(hooks.take_map("settings").ok_or("it has no settings")?)?;
        settings.set(Setting::Witness as u32, std::process::id(), 0)?;

        // There are no more maps or links than programs, each of which is named after its hook.
        let mut last_id = 0;
        for (name, program) in hooks.programs_mut() {
            match program {
                _ if OPTIONAL_HOOK.ends_with(name) && !has(OPTIONAL_HOOK) => continue,
                Program::Lsm(hook) => {
                    hook.load(name, &types).and_then(|()| hook.attach().map(drop))
                }
                Program::FEntry(it) => it.load(name, &types).and_then(|()| it.attach().map(drop)),
                _ => return Err(format!("{name} is no hook").into()),
            }
            .map_err(|why| format!("{name}: {why}"))?;
            last_id = last_id.max(program.info()?.id());
        }
        settings.set(Setting::LastId as u32, last_id, 0)?;
        Ok(Self { _hooks: hooks, settings, page })
    }

    /// From now on no other process can write to that character device.
    pub fn reserve_device(&mut self, major: u32, minor: u32) -> Outcome<()> {
        Ok(self.settings.set(Setting::PatchDevice as u32, major << 20 | minor, 0)?)
    }
}

fn physical_address(map: &MapData) -> Outcome<u64> {
    const FRAME_BITS: u64 = (1 << 55) - 1;
    let map = map.fd().as_fd();
    let anywhere = std::ptr::null_mut();
    #[expect(unsafe_code)]
    // SAFETY: the kernel chooses an unused address, and the mapping is never read or unmapped.
    let address =
        unsafe { rustix::mm::mmap(anywhere, PAGE, ProtFlags::READ, MapFlags::SHARED, map, 0)? };
    let mut entry = [0; 8];
    let at = address.addr() / PAGE * entry.len();
    File::open("/proc/self/pagemap")?.read_exact_at(&mut entry, at as u64)?;
    Ok((u64::from_le_bytes(entry) & FRAME_BITS) * PAGE as u64)
}
