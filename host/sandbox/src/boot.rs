//! The monitor's configuration for booting a disk image.

use std::net::Ipv4Addr;

use rekindle_devices::block::Cache;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Boot, ImageRef};
use rekindle_vmm::config::{
    BootSourceBody, ConfigFile, DriveBody, InterfaceBody, Mac, MachineBody, PatchName,
    PatchingConfig, VsockBody,
};

use crate::config::{IpConfig, SandboxConfig, Tap};
use crate::devices::OwnDevices;
use crate::installation::GuestFile;
use crate::monitor::inherited_path;
use crate::net::{GUEST_MAC, MTU, UserNetwork};
use crate::program::MAILBOX_DRIVE;

const CMDLINE: &str = "console=ttyS0 reboot=k panic=1";
/// The console leads to the program's output, so the kernel says nothing on it.
const PROGRAM_CMDLINE: &str = "console=ttyS0 loglevel=0 reboot=k panic=-1";
const GUEST_CID: u32 = 3;

/// `signed` is how the release says to boot.
pub fn config_file(
    config: &SandboxConfig,
    signed: Option<&Boot>,
    own: &OwnDevices,
) -> Result<ConfigFile, Refusal> {
    let interface = |(number, tap): (usize, &Tap)| InterfaceBody {
        iface_id: format!("eth{number}"),
        host_dev_name: tap.name.clone(),
        guest_mac: tap.guest_mac,
        ..InterfaceBody::default()
    };
    let user_network = own.wire().map(|host_dev_name| InterfaceBody {
        iface_id: "eth0".into(),
        host_dev_name,
        guest_mac: Some(Mac(GUEST_MAC)),
        mtu: Some(MTU),
        ..InterfaceBody::default()
    });
    let vsock = |uds_path| VsockBody { vsock_id: None, guest_cid: GUEST_CID, uds_path };
    let patch = |name: &ImageRef| PatchName { name: name.clone(), domain: None, origins: None };
    let patching = |names: &[_]| PatchingConfig { at_boot: names.iter().map(patch).collect() };

    let mut file = ConfigFile::default();
    file.boot_source = Some(boot_source(config, signed, own)?);
    file.machine_config = Some(MachineBody {
        vcpu_count: config.cpus.or(Some(1)),
        mem_size_mib: config.memory_mib.or(Some(512)),
        shuffle_functions: Some(config.shuffle),
        ..MachineBody::default()
    });
    file.drives = Some(drives(config, own));
    file.network_interfaces =
        Some(config.taps.iter().enumerate().map(interface).chain(user_network).collect());
    file.vsock = own.vsock.clone().map(vsock);
    file.patching = config.patches.as_deref().map(patching);
    Ok(file)
}

fn boot_source(
    config: &SandboxConfig,
    signed: Option<&Boot>,
    own: &OwnDevices,
) -> Result<BootSourceBody, Refusal> {
    let runs_program = own.mailbox.is_some();
    // The agent loads no modules, which a release's own kernel may need.
    let signed = signed.filter(|_| !runs_program);
    let kernel = match &config.kernel {
        None if signed.is_none() => Some(config.installation.guest_file(GuestFile::Kernel)?),
        named => named.clone(),
    };
    let agent = runs_program.then(|| config.installation.guest_file(GuestFile::Agent));
    let cmdline = config.cmdline.as_deref().or(signed.and_then(|boot| boot.cmdline.as_deref()));
    let cmdline = cmdline.unwrap_or(if runs_program { PROGRAM_CMDLINE } else { CMDLINE });
    let address = match (&config.ip, own.network) {
        (Some(IpConfig { address, netmask, gateway, dns }), _) => {
            ip_argument(*address, *netmask, *gateway, dns.as_slice())
        }
        (None, Some(UserNetwork { gateway, name_servers, .. })) => {
            ip_argument(UserNetwork::ADDRESS, UserNetwork::NETMASK, *gateway, name_servers)
        }
        (None, None) => String::new(),
    };
    Ok(BootSourceBody {
        image: signed.map(|_| config.image.clone().into()),
        kernel_image_path: kernel,
        initrd_path: agent.transpose()?.or(config.initrd.clone()),
        boot_args: Some(address + cmdline),
    })
}

fn ip_argument(
    address: Ipv4Addr,
    netmask: Ipv4Addr,
    gateway: Option<Ipv4Addr>,
    name_servers: &[Ipv4Addr],
) -> String {
    let list = |all: &[Ipv4Addr]| Vec::from_iter(all.iter().map(Ipv4Addr::to_string)).join(":");
    format!(
        "ip={address}::{}:{netmask}::eth0:off:{} ",
        list(gateway.as_slice()),
        list(name_servers)
    )
}

fn drives(config: &SandboxConfig, own: &OwnDevices) -> Vec<DriveBody> {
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
    drives.extend((1..).zip(own.disks).map(|(number, disk)| DriveBody {
        drive_id: format!("volume{number}"),
        is_read_only: Some(disk.read_only),
        cache_type: Some(Cache::Writeback),
        path_on_host: Some(inherited_path(&disk.file)),
        ..DriveBody::default()
    }));
    drives.extend(own.mailbox.map(|mailbox| DriveBody {
        drive_id: MAILBOX_DRIVE.into(),
        path_on_host: Some(inherited_path(&mailbox.file)),
        ..DriveBody::default()
    }));
    drives
}
