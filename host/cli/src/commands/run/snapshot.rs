//! Resumes a published snapshot. Its machine is fixed, so flags only say where its devices lead.

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::Release;
use rekindle_disk::protocol::Refusal;
use rekindle_format::snapshot::{MAX_SIZE, STATE_STREAM, Snapshot};
use rekindle_format::{ImageRef, ReleaseKind, Selector};
use serde_json::{Value, json};

use super::Run;

/// The monitor's configuration. `image` has the settings for the first verified drive too.
pub fn config(args: &Run, image: &ImageSpec, socket: &std::path::Path) -> Result<Value, Refusal> {
    let for_boot = [
        ("--kernel", args.kernel.is_some()),
        ("--initrd", args.initrd.is_some()),
        ("--cmdline", args.cmdline.is_some()),
        ("--cpus", args.cpus.is_some()),
        ("--memory", args.memory.is_some()),
        ("--ip", args.devices.ip_argument().is_some()),
        ("--read-only", args.drive.read_only),
        ("--size", args.drive.size.is_some()),
        ("--patching, --patch and --shuffle", args.hardening.is_asked_for()),
        ("--tpm and --policy", args.attestation.is_asked_for()),
        ("a program", args.program.is_named()),
    ];
    if let Some((flag, _)) = for_boot.iter().find(|(_, is_given)| *is_given) {
        return Err(Refusal::failed(format!(
            "it is a snapshot, which goes on as it was; leave out {flag}"
        )));
    }
    let memory = ImageSpec { overlay: None, ephemeral: false, quota: None, ..image.clone() };
    let release = Release::inspect(&memory, ReleaseKind::Snapshot, socket)?;
    let state = release.read(STATE_STREAM, MAX_SIZE)?;
    let snapshot = Snapshot::<Value>::decode(&state).map_err(Refusal::failed)?;
    let within_limits = snapshot.check_limits(&snapshot.machine["config"], release.opened().size);
    within_limits.map_err(Refusal::failed)?;
    let Snapshot { drives, interfaces, .. } = snapshot;

    let plain = Vec::from_iter(drives.iter().filter(|drive| drive.release.is_none()));
    let (files, taps) =
        (Vec::from_iter(args.devices.drives()), Vec::from_iter(args.devices.interfaces()));
    for (flag, needed, given) in
        [("--drive", plain.len(), files.len()), ("--tap", interfaces.len(), taps.len())]
    {
        if needed != given {
            return Err(Refusal::failed(format!(
                "the snapshot needs {flag} {needed} times, not {given}"
            )));
        }
    }
    let mut drive_overrides = Vec::from_iter(plain.iter().zip(files).map(
        |(drive, file)| json!({ "drive_id": drive.id, "path_on_host": file["path_on_host"] }),
    ));
    // `json!` would panic on a path that is not UTF-8.
    let to_json = |spec| serde_json::to_value(spec).map_err(Refusal::failed);
    if image.overlay.is_some() || image.quota.is_some() {
        let with_layer = drives.iter().find_map(|drive| {
            drive.release.as_ref().filter(|release| release.layer.is_some()).zip(Some(&drive.id))
        });
        let (release, id) = with_layer
            .ok_or_else(|| Refusal::failed("the snapshot has no drive with an overlay"))?;
        let name =
            ImageRef { name: release.name.clone(), selector: Selector::Version(release.version) };
        let spec = to_json(ImageSpec { name, disk: None, record_profile: None, ..image.clone() })?;
        drive_overrides.push(json!({ "drive_id": id, "image": spec }));
    }
    let network_overrides = interfaces
        .iter()
        .zip(taps)
        .map(|(id, tap)| json!({ "iface_id": id, "host_dev_name": tap["host_dev_name"] }));
    Ok(json!({ "snapshot": {
        "image": to_json(memory)?,
        "resume_vm": true,
        "drive_overrides": drive_overrides,
        "network_overrides": Vec::from_iter(network_overrides),
        "vsock_override": args.devices.vsock.as_ref().map(|path| json!({ "uds_path": path })),
    }}))
}
