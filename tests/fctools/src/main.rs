//! `fctools-client MONITOR SOCKET KERNEL DRIVE BOOT_ARGS COMMAND` takes one VM through its life, has
//! its guest run a command, and prints what it sees. Nothing here knows of Rekindle.

use std::error::Error;
use std::time::Duration;

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::Vm;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{BalloonDevice, BootSource, Drive, EntropyDevice, MachineConfiguration};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{MovedResourceType, Resource, ResourceType};
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncWriteExt, TryStreamExt};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = arguments.try_into().map_err(|_| "it takes six arguments")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(arguments))
}

async fn run(arguments: [String; 6]) -> Result<(), Box<dyn Error>> {
    let [monitor, socket, kernel, drive, boot_args, command] = arguments;
    let mut resources =
        ResourceSystem::new(DirectProcessSpawner, TokioRuntime, VmmOwnershipModel::Shared);
    let mut file =
        |path| resources.create_resource(path, ResourceType::Moved(MovedResourceType::Copied));
    let data = configuration(file(kernel)?, file(drive)?, boot_args);
    let configuration = VmConfiguration::New { init_method: InitMethod::ViaApiCalls, data };
    let executor =
        UnrestrictedVmmExecutor::new(VmmArguments::new(VmmApiSocket::Enabled(socket.into())));
    let installation = VmmInstallation::new(&*monitor, "no-jailer", "no-snapshot-editor");

    let mut vm = Vm::prepare(executor, resources, installation, configuration).await?;
    vm.start(Duration::from_secs(300)).await?;
    println!("version: {}", vm.get_firecracker_version().await?);
    println!("memory: {}", vm.get_machine_configuration().await?.mem_size_mib);
    let mut pipes = vm.take_pipes()?;
    let mut console = BufReader::new(pipes.stdout).lines();
    let mut relay_until = async |marker| {
        loop {
            let line = console.try_next().await?.ok_or("the console has closed")?;
            println!("{line}");
            if line.contains(marker) {
                return Ok::<_, Box<dyn Error>>(());
            }
        }
    };
    relay_until("guest is ready").await?;

    vm.pause().await?;
    println!("paused: {}", vm.get_info().await?.is_paused);
    vm.resume().await?;
    println!("resumed: {}", !vm.get_info().await?.is_paused);
    pipes.stdin.write_all(format!("{command}\n").as_bytes()).await?;
    relay_until(">>>").await?;

    let keys =
        VmShutdownAction { method: VmShutdownMethod::CtrlAltDel, timeout: None, graceful: true };
    println!("stopped well: {}", vm.shutdown([keys]).await?.is_fully_graceful());
    Ok(vm.cleanup().await?)
}

fn configuration(
    kernel_image: Resource,
    block: Resource,
    boot_args: String,
) -> VmConfigurationData {
    let drive = Drive {
        drive_id: "rootfs".into(),
        is_root_device: true,
        is_read_only: Some(true),
        block: Some(block),
        cache_type: None,
        partuuid: None,
        rate_limiter: None,
        io_engine: None,
        socket: None,
    };
    let (smt, track_dirty_pages, huge_pages) = Default::default();
    let (stats_polling_interval_s, free_page_reporting) = Default::default();
    VmConfigurationData {
        boot_source: BootSource { kernel_image, boot_args: Some(boot_args), initrd: None },
        drives: vec![drive],
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 96,
            smt,
            track_dirty_pages,
            huge_pages,
        },
        balloon_device: Some(BalloonDevice {
            amount_mib: 0,
            deflate_on_oom: true,
            stats_polling_interval_s,
            free_page_reporting,
        }),
        entropy_device: Some(EntropyDevice { rate_limiter: None }),
        pmem_devices: Vec::new(),
        network_interfaces: Vec::new(),
        cpu_template: None,
        vsock_device: None,
        logger_system: None,
        metrics_system: None,
        memory_hotplug_configuration: None,
        mmds_configuration: None,
    }
}
