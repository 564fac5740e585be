//! Every operation of the API. `docs/openapi.json` describes the same ones.

use rekindle_devices::balloon::Balloon;
use rekindle_devices::mmds::{Store, StoreError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::call::{Call, Operation};
use super::{patches, staging};
use crate::config::{
    BootSourceBody, Config, CreateBody, DeviceId, DriveBody, DrivePatch, InterfaceBody,
    InterfacePatch, LoadBody, MachineBody, MmdsConfig, MmdsVersion, PmemConfig, PmemPatch,
    VsockBody,
};
use crate::error::{Context, Error, ensure};
use crate::main_loop::{Running, Step};
use crate::monitor::{Outcome, Phase};
use crate::{FIRECRACKER_VERSION, log, metrics};

const fn op(name: &'static str, metric: &'static str, run: fn(&Call) -> Outcome) -> Operation {
    Operation { name, metric, run }
}

pub(super) const OPERATIONS: &[Operation] = &[
    op("GET /", "instance_info", describe_instance),
    op("GET /version", "vmm_version", |_| {
        answer(json!({ "firecracker_version": FIRECRACKER_VERSION }))
    }),
    op("GET /vm/config", "", |call| answer(call.monitor.state().config.to_json())),
    op("PATCH /vm", "", set_state),
    op("PUT /actions", "actions", act),
    op("GET /machine-config", "machine_cfg", |call| answer(call.monitor.state().config.machine)),
    op("PUT /machine-config", "machine_cfg", |call| set_machine(call, Config::set_machine)),
    op("PATCH /machine-config", "machine_cfg", |call| set_machine(call, Config::patch_machine)),
    op("PUT /cpu-config", "cpu_cfg", |call| call.store(Config::set_cpu_template)),
    op("PUT /boot-source", "boot_source", put_boot_source),
    op("PUT /drives/{drive_id}", "drive", put_drive),
    op("PATCH /drives/{drive_id}", "drive", patch_drive),
    op("PUT /network-interfaces/{iface_id}", "network", put_interface),
    op("PATCH /network-interfaces/{iface_id}", "network", patch_interface),
    op("PUT /mmds/config", "mmds", configure_mmds),
    op("GET /mmds", "mmds", get_metadata),
    op("PUT /mmds", "mmds", |call| change_metadata(call, Store::put)),
    op("PATCH /mmds", "mmds", |call| change_metadata(call, Store::patch)),
    op("PUT /vsock", "vsock", put_vsock),
    op("PUT /entropy", "", |call| call.store(|config, entropy| config.entropy = Some(entropy))),
    op("PUT /serial", "serial", |call| call.store(|config, serial| config.serial = serial)),
    op("GET /balloon", "", get_balloon),
    op("PUT /balloon", "", |call| call.store(|config, balloon| config.balloon = Some(balloon))),
    op("PATCH /balloon", "", resize_balloon),
    op("GET /balloon/statistics", "", |call| call.ask(Running::balloon_statistics)),
    op("PATCH /balloon/statistics", "", set_statistics_interval),
    op("PUT /logger", "logger", put_logger),
    op("PUT /metrics", "metrics", put_metrics),
    op("PUT /snapshot/create", "", create_snapshot),
    op("PUT /snapshot/load", "", load_snapshot),
    op("PUT /rekindle/capture", "", capture),
    op("GET /rekindle/memory", "", memory_status),
    op("GET /rekindle/start", "", |call| answer(call.monitor.start_record()?.get())),
    op("GET /rekindle/drives/{drive_id}", "", |call| answer(call.monitor.drive_status(call.id)?)),
    op("GET /rekindle/staging", "", staging::get),
    op("PUT /rekindle/staging", "", staging::put),
    op("PUT /rekindle/patching", "", patches::turn_on),
    op("GET /rekindle/patches", "", patches::list),
    op("PUT /rekindle/patches/apply", "", patches::apply),
    op("PUT /rekindle/patches/revert", "", patches::revert),
    op("PUT /rekindle/attestation", "", |call| {
        call.store(|config, it| config.attestation = Some(it))
    }),
    op("GET /rekindle/attestation", "", |call| call.after_start(Running::attestation_status)),
    op("PATCH /balloon/hinting/start", "", start_hinting),
    op("GET /balloon/hinting/status", "", |call| call.ask(Running::hinting_status)),
    op("PATCH /balloon/hinting/stop", "", |call| {
        call.control(|vm| vm.command_hinting(Balloon::stop_hinting))
    }),
    op("GET /hotplug/memory", "hotplug_memory", |call| call.ask(Running::memory_hotplug_status)),
    op("PUT /hotplug/memory", "hotplug_memory", |call| {
        call.store(|config, hotplug| config.machine.hotplug = Some(hotplug))
    }),
    op("PATCH /hotplug/memory", "hotplug_memory", request_memory),
    op("PUT /pmem/{id}", "pmem", put_pmem),
    op("PATCH /pmem/{id}", "pmem", patch_pmem),
    op("DELETE /drives/{drive_id}", "", |call| unplug(call, DeviceId::Drive)),
    op("DELETE /network-interfaces/{iface_id}", "", |call| unplug(call, DeviceId::Interface)),
    op("DELETE /pmem/{id}", "", |call| unplug(call, DeviceId::Pmem)),
];

fn answer(value: impl Serialize) -> Outcome {
    Ok(Some(json!(value)))
}

fn describe_instance(call: &Call) -> Outcome {
    let state = match call.monitor.phase() {
        Phase::Configuring | Phase::Starting => "Not started",
        Phase::Running if call.monitor.state().missing_page.is_none() => "Running",
        Phase::Running | Phase::Paused => "Paused",
    };
    let id = &call.monitor.id;
    answer(
        json!({ "id": id, "state": state, "vmm_version": FIRECRACKER_VERSION, "app_name": "Rekindle" }),
    )
}

fn set_state(call: &Call) -> Outcome {
    #[derive(Deserialize, PartialEq)]
    enum State {
        Paused,
        Resumed,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        state: State,
    }
    let Body { state } = call.body()?;
    call.control(move |vm| vm.set_paused(state == State::Paused))
}

fn act(call: &Call) -> Outcome {
    #[derive(Deserialize)]
    enum Action {
        FlushMetrics,
        InstanceStart,
        SendCtrlAltDel,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        action_type: Action,
    }
    match call.body::<Body>()?.action_type {
        Action::InstanceStart => call.start(None),
        Action::SendCtrlAltDel => call.control(|vm| vm.machine.press_ctrl_alt_del()),
        Action::FlushMetrics => {
            call.monitor.phase().ensure_started()?;
            call.monitor.metrics.write();
            Ok(None)
        }
    }
}

fn set_machine(call: &Call, set: fn(&mut Config, &MachineBody) -> Result<(), Error>) -> Outcome {
    let body: MachineBody = call.body()?;
    call.deprecated_if(body.cpu_template.is_some(), "cpu_template field");
    call.configure(move |config| set(config, &body))
}

fn put_boot_source(call: &Call) -> Outcome {
    let body: BootSourceBody = call.body()?;
    call.configure(|config| body.check().map(|source| config.set_boot_source(source)))
}

fn unplug(call: &Call, kind: fn(String) -> DeviceId) -> Outcome {
    ensure!(!call.has_body(), "a DELETE request cannot have a body");
    call.monitor.phase().ensure_started()?;
    let id = kind(call.id.to_owned());
    call.defer(move |main| main.running()?.unplug(&id))
}

fn put_drive(call: &Call) -> Outcome {
    let body: DriveBody = call.body()?;
    call.check_id("drive_id", &body.drive_id)?;
    if call.monitor.phase().has_started() {
        return call.defer(|main| main.running()?.plug_drive(body));
    }
    if body.socket.is_none() {
        return call.configure(|config| config.set_drive(body.check(None)?));
    }
    call.monitor.phase().ensure_configuring()?;
    let old = call.monitor.state().config.drive(call.id).ok().cloned();
    call.defer(|_| {
        Ok(Step::Blocking(Box::new(move || {
            let drive = body.check(old.as_ref())?;
            Ok(Box::new(|main| {
                main.monitor().phase().ensure_configuring()?;
                main.monitor()
                    .reconfigure(|config| config.set_drive(drive))
                    .map(|()| Step::Done(None))
            }))
        })))
    })
}

fn patch_drive(call: &Call) -> Outcome {
    let patch: DrivePatch = call.body()?;
    call.check_id("drive_id", &patch.drive_id)?;
    call.after_start(|vm| vm.patch_drive(patch))
}

fn put_interface(call: &Call) -> Outcome {
    let body: InterfaceBody = call.body()?;
    call.check_id("iface_id", &body.iface_id)?;
    if call.monitor.phase().has_started() {
        return call.defer(|main| main.running()?.plug_interface(body));
    }
    call.configure(|config| config.set_interface(body))
}

fn patch_interface(call: &Call) -> Outcome {
    let patch: InterfacePatch = call.body()?;
    call.check_id("iface_id", &patch.iface_id)?;
    call.control(move |vm| vm.patch_interface(&patch))
}

fn configure_mmds(call: &Call) -> Outcome {
    let mmds: MmdsConfig = call.body()?;
    call.deprecated_if(mmds.version == MmdsVersion::V1, "version V1");
    call.configure(|config| config.set_mmds(mmds))
}

fn metadata<'a>(call: &Call<'a>) -> Result<&'a Store, Error> {
    let is_reachable =
        !call.monitor.phase().has_started() || call.monitor.state().config.mmds.is_some();
    ensure!(is_reachable, "the microVM was started without /mmds/config");
    Ok(&call.monitor.metadata)
}

fn get_metadata(call: &Call) -> Outcome {
    let document = metadata(call)?.get().filter(|document| !document.is_null());
    answer(document.as_deref().unwrap_or(&json!({})))
}

fn change_metadata(call: &Call, change: fn(&Store, Value) -> Result<(), StoreError>) -> Outcome {
    match change(metadata(call)?, call.any_json()?) {
        Ok(()) => Ok(None),
        Err(error @ StoreError::TooLarge(_)) => Err(Error::TooLarge(error.to_string())),
        Err(error) => Err(Error::new(error.to_string())),
    }
}

fn put_vsock(call: &Call) -> Outcome {
    let body: VsockBody = call.body()?;
    call.deprecated_if(body.vsock_id.is_some(), "vsock_id field");
    call.configure(|config| {
        body.check(config.vsock.as_ref()).map(|vsock| config.vsock = Some(vsock))
    })
}

fn get_balloon(call: &Call) -> Outcome {
    answer(call.monitor.state().config.balloon.context("there is no balloon")?)
}

fn resize_balloon(call: &Call) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        amount_mib: u32,
    }
    let Body { amount_mib } = call.body()?;
    call.control(move |vm| vm.resize_balloon(amount_mib))
}

fn start_hinting(call: &Call) -> Outcome {
    #[derive(Deserialize)]
    #[serde(default)]
    struct Body {
        acknowledge_on_stop: bool,
    }
    impl Default for Body {
        fn default() -> Self {
            Self { acknowledge_on_stop: true }
        }
    }
    let Body { acknowledge_on_stop } = if call.has_body() { call.body()? } else { Body::default() };
    call.control(move |vm| vm.command_hinting(|balloon| balloon.start_hinting(acknowledge_on_stop)))
}

fn request_memory(call: &Call) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        requested_size_mib: u32,
    }
    let Body { requested_size_mib } = call.body()?;
    call.control(move |vm| vm.request_memory(requested_size_mib))
}

fn put_pmem(call: &Call) -> Outcome {
    let pmem: PmemConfig = call.body()?;
    call.check_id("id", &pmem.id)?;
    if call.monitor.phase().has_started() {
        return call.defer(|main| main.running()?.plug_pmem(pmem));
    }
    call.configure(|config| config.set_pmem(pmem))
}

fn patch_pmem(call: &Call) -> Outcome {
    let patch: PmemPatch = call.body()?;
    call.check_id("id", &patch.id)?;
    call.control(|vm| vm.patch_pmem(patch))
}

fn set_statistics_interval(call: &Call) -> Outcome {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        stats_polling_interval_s: u16,
    }
    let Body { stats_polling_interval_s } = call.body()?;
    call.control(move |vm| vm.set_statistics_interval(stats_polling_interval_s))
}

fn create_snapshot(call: &Call) -> Outcome {
    let body: CreateBody = call.body()?;
    call.control(move |vm| vm.save(&body))
}

fn capture(call: &Call) -> Outcome {
    let body = call.body()?;
    call.monitor.phase().ensure_started()?;
    call.defer(move |main| main.capture(&body))
}

fn load_snapshot(call: &Call) -> Outcome {
    let body: LoadBody = call.body()?;
    call.deprecated_if(body.mem_file_path.is_some(), "mem_file_path field");
    call.deprecated_if(body.enable_diff_snapshots, "enable_diff_snapshots field");
    call.start(Some(body))
}

fn memory_status(call: &Call) -> Outcome {
    let state = call.monitor.state();
    let why = "the microVM's memory is not fetched on demand from a published snapshot";
    let mut status = json!(state.memory.as_ref().context(why)?.status());
    status["paused_because"] = json!(state.missing_page);
    Ok(Some(status))
}

fn put_logger(call: &Call) -> Outcome {
    let settings = call.body()?;
    call.before_start(|_| log::configure(settings))
}

fn put_metrics(call: &Call) -> Outcome {
    let metrics::Settings { metrics_path } = call.body()?;
    call.before_start(move |monitor| monitor.metrics.open(&metrics_path))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn names() -> BTreeSet<String> {
        OPERATIONS.iter().map(|operation| operation.name.to_owned()).collect()
    }

    #[test]
    fn the_openapi_description_has_exactly_these_operations() {
        let description: Value =
            serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap();
        let paths = description["paths"].as_object().unwrap().iter();
        // `rekindle api` serves these.
        let paths = paths.filter(|(path, _)| !path.starts_with("/rekindle/vms"));
        let described = paths.flat_map(|(path, methods)| {
            let methods = methods.as_object().unwrap().keys().filter(|key| *key != "parameters");
            methods.map(move |method| format!("{} {path}", method.to_uppercase()))
        });
        assert_eq!(described.collect::<BTreeSet<_>>(), names());
    }

    #[test]
    fn the_manual_lists_exactly_these_operations() {
        let rows = include_str!("../../../../docs/api.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| `"));
        let cells = rows.filter_map(|row| row.split_once("` |")).map(|(cell, _)| cell.to_owned());
        assert_eq!(cells.filter(|cell| cell.contains(" /")).collect::<BTreeSet<_>>(), names());
        assert_eq!(names().iter().filter(|name| !name.contains("/rekindle/")).count(), 38 + 3);
    }
}
