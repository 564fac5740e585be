//! Gets a guest's kernel, initrd and command line into its memory, from the operator's files and from
//! a release.
//!
//! A release's files come from the copy that the host has kept. If there is none, or it does not match
//! the manifest, the recovery VM makes a new one. No guest runs on files that have not matched.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_disk::drive::BootImage;
use rekindle_format::Boot;
use serde_json::{Value, json};

use crate::arch::{DEFAULT_KERNEL_ARGUMENTS, VirtioLayout};
use crate::boot::{self, LoadedGuest};
use crate::boot_files::{BootDigests, BootFiles, BootReader};
use crate::config::{BootSource, Config, Drive};
use crate::error::{Context, Error, ensure};
use crate::machine::recovery;

/// A distribution's kernel needs its modules.
const DEFAULT_IMAGE_ARGUMENTS: &str = "console=ttyS0 reboot=k panic=1";

pub struct FirstStage<'a> {
    pub config: &'a Config,
    pub virtio: VirtioLayout<'a>,
    /// The release that `/boot-source` names, and the drive that has it too, if one does.
    pub image: Option<(BootImage, Option<&'a Drive>)>,
}

pub struct Outcome {
    pub loaded: LoadedGuest,
    /// Of every file, if the VM has a TPM.
    pub digests: BootDigests,
    /// How long the recovery VM took, if it ran, with keeping its files.
    pub recovery: Option<Duration>,
    /// For the start record.
    pub record: Value,
}

impl FirstStage<'_> {
    pub fn run(&self) -> Result<Outcome, Error> {
        let source = self.config.boot_source()?;
        let outcome = |(loaded, digests): (LoadedGuest, _), kernel: &str, recovery| {
            let release = self.image.as_ref().map(|(image, _)| image.release());
            let kaslr_us = loaded.kaslr.map(|took| took.as_micros() as u64);
            let record = json!({ "release": release, "kernel": kernel, "kaslr_us": kaslr_us });
            Outcome { loaded, digests, recovery, record }
        };
        if let Some(kernel) = &source.kernel {
            let mut files = self.files(source, BootReader::plain(kernel, self.has_tpm())?, None)?;
            let loaded = self.load(source, &mut files)?;
            let digests = files.digests().context("cannot measure the boot files");
            return Ok(outcome((loaded, digests?), "operator", None));
        }
        let Some((image, _)) = &self.image else { return Err(Error::new("no kernel is named")) };
        let release = image.release();
        let boot = image.boot().ok_or_else(|| {
            Error::new(format!("{release} has no kernel; publish it with one, or name a kernel"))
        })?;
        // This also bounds the recovery VM by what the tenant was given anyway.
        let needed = boot.size().div_ceil(1 << 20);
        ensure!(
            needed <= self.config.machine.memory_mib.into(),
            "the boot files of {release} take {needed} MiB; raise `mem_size_mib`"
        );

        if let Some(kept) = image.kept_files()? {
            match self.load_signed(source, boot, Arc::new(kept)) {
                Ok(loaded) => return Ok(outcome(loaded?, "kept", None)),
                Err(Mismatch(path)) => tracing::warn!("{release}: the kept {path} is damaged"),
            }
        }
        let began = Instant::now();
        let files = Arc::new(recovery::run(image, boot)?);
        let recovering = began.elapsed();
        let loaded = self.load_signed(source, boot, files.clone()).map_err(|Mismatch(path)| {
            Error::new(format!("{release}: {path} does not unpack to what the manifest says"))
        })?;
        let began = Instant::now();
        if let Err(refusal) = image.keep_files(&files) {
            tracing::warn!("{release}: its boot files could not be kept: {refusal}");
        }
        Ok(outcome(loaded?, "recovered", Some(recovering + began.elapsed())))
    }

    /// Damage can look like any fault of a kernel's, so a mismatch goes before the loader's error.
    fn load_signed(
        &self,
        source: &BootSource,
        boot: &Boot,
        stored: Arc<File>,
    ) -> Result<Result<(LoadedGuest, BootDigests), Error>, Mismatch> {
        let mut readers = boot
            .files()
            .map(|(file, range)| BootReader::hashed(file.path.clone(), stored.clone(), range));
        let kernel = readers.next().expect("there is always a kernel");
        let mut files = match self.files(source, kernel, readers.next()) {
            Ok(files) => files,
            Err(error) => return Ok(Err(error)),
        };
        let loaded = self.load(source, &mut files);
        let digests = files.digests().unwrap_or_default();
        let initrd = boot.initrd.iter().filter(|_| source.initrd.is_none());
        for (file, found) in
            [&boot.kernel].into_iter().chain(initrd).zip([digests.kernel, digests.initrd])
        {
            (found == Some(file.sha256))
                .then_some(())
                .ok_or_else(|| Mismatch(file.path.clone()))?;
        }
        Ok(loaded.map(|loaded| (loaded, digests)))
    }

    fn has_tpm(&self) -> bool {
        self.config.attestation.is_some()
    }

    fn files(
        &self,
        source: &BootSource,
        kernel: BootReader,
        initrd: Option<BootReader>,
    ) -> Result<BootFiles, Error> {
        let plain = |file: &Option<_>| {
            file.as_ref().map(|file| BootReader::plain(file, self.has_tpm())).transpose()
        };
        let relocations = plain(&source.relocations)?;
        let own_initrd = plain(&source.initrd)?;
        Ok(BootFiles { kernel, relocations, initrd: own_initrd.or(initrd) })
    }

    fn load(&self, source: &BootSource, files: &mut BootFiles) -> Result<LoadedGuest, Error> {
        let (image, drive) = self.image.as_ref().map(|(image, drive)| (image, *drive)).unzip();
        let boot = image.and_then(BootImage::boot);
        let default =
            if image.is_some() { DEFAULT_IMAGE_ARGUMENTS } else { DEFAULT_KERNEL_ARGUMENTS };
        let arguments = source.arguments.as_ref().or(boot.and_then(|boot| boot.cmdline.as_ref()));
        let is_root = drive.flatten().is_some_and(|drive| drive.is_root);
        let root = boot.filter(|_| is_root).and_then(|boot| boot.root.as_deref());
        let arguments = arguments.map_or(default, String::as_str);
        let root = self.config.root_arguments(root);
        boot::load(&self.config.machine, files, arguments, &root, self.virtio, self.has_tpm())
    }
}

/// The file at this path is not what the manifest says.
struct Mismatch(String);
