//! The monitor's configuration for booting a disk image.

use rekindle_devices::block::Cache;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Boot, ImageRef};
use rekindle_vmm::config::{
    BootSourceBody, ConfigFile, DriveBody, InterfaceBody, MachineBody, PatchName, PatchingConfig,
    VsockBody,
};

use crate::config::{IpConfig, SandboxConfig, Tap};
use crate::installation::GuestFile;
use crate::monitor::inherited_path;
use crate::program::Mailbox;

const CMDLINE: &str = "console=ttyS0 reboot=k panic=1";
/// The console carries the program's output, so the kernel says nothing on it.
const PROGRAM_CMDLINE: &str = "console=ttyS0 loglevel=0 reboot=k panic=-1";
const GUEST_CID: u32 = 3;

/// `signed` is how the release says to boot. With a `mailbox`, the guest runs a program.
pub fn config_file(
    config: &SandboxConfig,
    signed: Option<&Boot>,
    mailbox: Option<&Mailbox>,
) -> Result<ConfigFile, Refusal> {
    let interface = |(number, tap): (usize, &Tap)| InterfaceBody {
        iface_id: format!("eth{number}"),
        host_dev_name: tap.name.clone(),
        guest_mac: tap.guest_mac,
        ..InterfaceBody::default()
    };
    let vsock = |uds_path| VsockBody { vsock_id: None, guest_cid: GUEST_CID, uds_path };
    let patch = |name: &ImageRef| PatchName { name: name.clone(), domain: None, origins: None };
    let patching = |names: &[_]| PatchingConfig { at_boot: names.iter().map(patch).collect() };

    let mut file = ConfigFile::default();
    file.boot_source = Some(boot_source(config, signed, mailbox.is_some())?);
    file.machine_config = Some(MachineBody {
        vcpu_count: config.cpus.or(Some(1)),
        mem_size_mib: config.memory_mib.or(Some(512)),
        shuffle_functions: Some(config.shuffle),
        ..MachineBody::default()
    });
    file.drives = Some(drives(config, mailbox));
    file.network_interfaces = Some(config.taps.iter().enumerate().map(interface).collect());
    file.vsock = config.vsock.clone().map(vsock);
    file.patching = config.patches.as_deref().map(patching);
    Ok(file)
}

fn boot_source(
    config: &SandboxConfig,
    signed: Option<&Boot>,
    runs_program: bool,
) -> Result<BootSourceBody, Refusal> {
    // The agent loads no modules, which a release's own kernel may need.
    let signed = signed.filter(|_| !runs_program);
    let kernel = match &config.kernel {
        None if signed.is_none() => Some(config.installation.guest_file(GuestFile::Kernel)?),
        named => named.clone(),
    };
    let agent = runs_program.then(|| config.installation.guest_file(GuestFile::Agent));
    let cmdline = config.cmdline.as_deref().or(signed.and_then(|boot| boot.cmdline.as_deref()));
    let cmdline = cmdline.unwrap_or(if runs_program { PROGRAM_CMDLINE } else { CMDLINE });
    Ok(BootSourceBody {
        image: signed.map(|_| config.image.clone().into()),
        kernel_image_path: kernel,
        initrd_path: agent.transpose()?.or(config.initrd.clone()),
        boot_args: Some(config.ip.as_ref().map(ip_argument).unwrap_or_default() + cmdline),
    })
}

fn ip_argument(IpConfig { address, netmask, gateway, dns }: &IpConfig) -> String {
    let [gateway, dns] = [gateway, dns].map(|it| it.map(|it| it.to_string()).unwrap_or_default());
    format!("ip={address}::{gateway}:{netmask}::eth0:off:{dns} ")
}

fn drives(config: &SandboxConfig, mailbox: Option<&Mailbox>) -> Vec<DriveBody> {
    let mut drives = vec![DriveBody {
        drive_id: "root".into(),
        is_root_device: true,
        is_read_only: Some(config.read_only),
        cache_type: Some(Cache::Writeback),
        image: Some(config.image.clone().into()),
        ..DriveBody::default()
    }];
    drives.extend((1..).zip(&config.drives).map(|(number, drive)| DriveBody {
        drive_id: format!("drive{number}"),
        is_read_only: Some(drive.read_only),
        cache_type: Some(Cache::Writeback),
        path_on_host: Some(drive.path.clone()),
        ..DriveBody::default()
    }));
    drives.extend(mailbox.map(|mailbox| DriveBody {
        drive_id: "mailbox".into(),
        path_on_host: Some(inherited_path(&mailbox.file)),
        ..DriveBody::default()
    }));
    drives
}
