//! Runs the compiler, so that each function and variable gets a section of its own.

use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use super::{Error, fail, read};

const SECTIONS: [&str; 3] = ["-ffunction-sections", "-fdata-sections", "-g0"];

fn failed(why: io::Error) -> Error {
    Error(format!("cannot prepare the build: {why}"))
}

fn run(command: &mut Command, source: &Path) -> Result<(), Error> {
    match command.stdin(Stdio::null()).stdout(io::stderr()).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(_) => fail!("{} does not compile", source.display()),
        Err(why) => fail!("cannot run {:?}: {why}", command.get_program()),
    }
}

/// Compiles `file` as the kernel's build would. It and its headers come from the first tree that has them.
pub fn with_kbuild(
    headers: &Path,
    trees: &[&Path],
    file: &Path,
    flags: &[String],
) -> Result<Vec<u8>, Error> {
    let Some(source) = trees.iter().map(|tree| tree.join(file)).find(|path| path.is_file()) else {
        fail!("there is no {}", trees[0].join(file).display());
    };
    let name = PathBuf::from(file.file_name().unwrap_or_default());
    let folder = tempfile::tempdir().map_err(failed)?;
    let work = folder.path();
    let object = name.with_extension("o");
    fs::copy(&source, work.join(&name)).map_err(failed)?;

    // Links spare `make` any spaces, and the maps keep the trees' names out of `__FILE__`.
    let mut search = format!("-fmacro-prefix-map={}/=", work.display());
    for (index, tree) in trees.iter().enumerate() {
        let link = work.join(format!("tree{index}"));
        symlink(path::absolute(tree).map_err(failed)?, &link).map_err(failed)?;
        let beside = link.join(file.parent().unwrap_or(Path::new("")));
        let link = link.display();
        let beside = beside.display();
        search += &format!(" -fmacro-prefix-map={link}/= -iquote {beside}");
        search += &format!(" -I{link}/arch/x86/include -I{link}/include");
    }
    let kbuild = format!(
        "obj-y := {}\nNOSTDINC_FLAGS += {search}\nccflags-y := {} {}\n",
        object.display(),
        SECTIONS.join(" "),
        flags.join(" ")
    );
    fs::write(work.join("Kbuild"), kbuild).map_err(failed)?;
    let mut make = Command::new("make");
    make.args(["-s", "-C"]).arg(headers).arg(format!("M={}", work.display())).arg(&object);
    run(&mut make, &source)?;
    read(&work.join(object))
}

/// Whatever the file does not define, it reaches through a table of addresses.
pub fn for_program(source: &Path, flags: &[String]) -> Result<Vec<u8>, Error> {
    let folder = tempfile::tempdir().map_err(failed)?;
    let object = folder.path().join("patch.o");
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    // Otherwise the loop in a new `memcpy` becomes a call of `memcpy`.
    compiler.args(["-c", "-O2", "-Wall", "-fno-builtin"]).args(flags).args(SECTIONS);
    compiler.args(["-fPIC", "-fno-plt", "-fno-common", "-o"]).arg(&object);
    run(compiler.arg(path::absolute(source).map_err(failed)?), source)?;
    read(&object)
}
