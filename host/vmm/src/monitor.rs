//! The VM's life: configured, started, stopped.
//!
//! The API thread calls [`Monitor`], whose one lock is never held across I/O. All that can take
//! long, such as a start that waits for an origin, happens on the main thread, in [`MainLoop`].

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rekindle_devices::virtio::VirtioDevice;
use rekindle_drive::{BootImage, DriveHandle};
use rekindle_proto::{DriveStatus, ImageSpec};

use crate::config::{Backing, Config, Drive};
use crate::drives;
use crate::error::{Error, ensure};
use crate::first_stage::FirstStage;
use crate::layout;
use crate::machine::{Machine, Stop};
use crate::start_record::{self, StartRecord};
use crate::threads::lock;

/// Told how a start went, on the main thread.
pub type OnStarted = Box<dyn FnOnce(Result<(), Error>) + Send>;

enum Event {
    /// With nobody to tell, a failure ends the process.
    Start(Option<OnStarted>),
    Stop(Result<Stop, Error>),
}

enum Phase {
    Configuring,
    Starting,
    Running(Arc<StartRecord>),
}

struct State {
    config: Config,
    phase: Phase,
}

impl State {
    fn ensure_configuring(&self) -> Result<(), Error> {
        ensure!(!matches!(self.phase, Phase::Starting), "not possible while the microVM starts");
        ensure!(matches!(self.phase, Phase::Configuring), "not possible once the microVM runs");
        Ok(())
    }
}

pub struct Monitor {
    pub daemon_socket: PathBuf,
    id: String,
    state: Mutex<State>,
    events: SyncSender<Event>,
}

impl Monitor {
    /// With a `config`, the VM starts as soon as the main loop runs.
    pub fn new(
        id: String,
        daemon_socket: PathBuf,
        config: Option<Config>,
    ) -> (Arc<Self>, MainLoop) {
        // One start is under way at most, and only the first stop counts.
        let (events, inbox) = mpsc::sync_channel(1);
        let state = match config {
            Some(config) => {
                let _ = events.try_send(Event::Start(None));
                State { config, phase: Phase::Starting }
            }
            None => State { config: Config::default(), phase: Phase::Configuring },
        };
        let monitor = Arc::new(Self { daemon_socket, id, state: Mutex::new(state), events });
        (monitor.clone(), MainLoop { monitor, inbox })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn is_running(&self) -> bool {
        matches!(lock(&self.state).phase, Phase::Running(_))
    }

    pub fn drive_status(&self, id: &str) -> Result<DriveStatus, Error> {
        let state = lock(&self.state);
        ensure!(state.config.drive(id).is_some(), "there is no drive {id}");
        let Phase::Running(record) = &state.phase else {
            return Err(Error::new(format!("drive {id} has no status until the microVM runs")));
        };
        let handle =
            record.drives.get(id).ok_or_else(|| Error::new(format!("drive {id} is not verified")));
        Ok(handle?.status())
    }

    pub fn start_record(&self) -> Result<Arc<StartRecord>, Error> {
        match &lock(&self.state).phase {
            Phase::Running(record) => Ok(record.clone()),
            _ => Err(Error::new("there is no start record until the microVM runs")),
        }
    }

    pub fn config(&self) -> Config {
        lock(&self.state).config.clone()
    }

    pub fn configure(
        &self,
        change: impl FnOnce(&mut Config) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut state = lock(&self.state);
        state.ensure_configuring()?;
        change(&mut state.config)
    }

    /// Returns at once. After a start that fails, the VM can be configured and started again.
    pub fn start(&self, on_started: OnStarted) -> Result<(), Error> {
        let mut state = lock(&self.state);
        state.ensure_configuring()?;
        let sent = self.events.try_send(Event::Start(Some(on_started)));
        ensure!(sent.is_ok(), "the monitor is ending");
        state.phase = Phase::Starting;
        Ok(())
    }

    /// Ends the process, unless it is ending already.
    pub fn stop(&self, outcome: Result<Stop, Error>) {
        let _ = self.events.send(Event::Stop(outcome));
    }
}

pub struct MainLoop {
    monitor: Arc<Monitor>,
    inbox: Receiver<Event>,
}

impl MainLoop {
    /// Returns when the guest has stopped and its drives are closed.
    pub fn run(self) -> Result<(), Error> {
        let mut machine = None;
        while let Some(event) = self.next_event() {
            match event {
                Event::Start(on_started) => {
                    let outcome = self.start().map(|started| machine = Some(started));
                    match on_started {
                        Some(tell) => tell(outcome),
                        None => outcome?,
                    }
                }
                Event::Stop(outcome) => {
                    drop(machine);
                    self.look_at_start(true);
                    return outcome.map(|stop| tracing::info!("{stop}"));
                }
            }
        }
        Ok(())
    }

    fn next_event(&self) -> Option<Event> {
        while self.look_at_start(false) {
            if let Ok(event) = self.inbox.recv_timeout(start_record::LOOK_EVERY) {
                return Some(event);
            }
        }
        self.inbox.recv().ok()
    }

    /// Whether the guest is still starting.
    fn look_at_start(&self, has_stopped: bool) -> bool {
        self.monitor.start_record().is_ok_and(|record| record.look(Instant::now(), has_stopped))
    }

    fn start(&self) -> Result<Machine, Error> {
        let (phase, outcome) = match self.boot(&self.monitor.config()) {
            Ok((machine, record)) => (Phase::Running(Arc::new(record)), Ok(machine)),
            Err(error) => (Phase::Configuring, Err(error)),
        };
        lock(&self.monitor.state).phase = phase;
        outcome
    }

    fn boot(&self, config: &Config) -> Result<(Machine, StartRecord), Error> {
        let began = Instant::now();
        let source = config.boot_source()?;
        let mut devices = Vec::<Box<dyn VirtioDevice>>::new();
        let mut handles = BTreeMap::new();
        for drive in config.drives() {
            let (device, handle) = drives::open(drive, &self.monitor.daemon_socket)?;
            devices.push(Box::new(device));
            handles.extend(handle.map(|handle| (drive.id.clone(), handle)));
        }
        let image = source.image.as_deref().map(|spec| self.boot_image(spec, config, &handles));
        let image = image.transpose()?;
        let drives_open = Instant::now();
        let slots: Vec<_> = layout::virtio_slots().take(devices.len()).collect();
        let first_stage = FirstStage { config, slots: &slots, image }.run()?;
        let kernel_loaded = Instant::now();
        let monitor = self.monitor.clone();
        let on_stop = Arc::new(move |outcome| monitor.stop(outcome));
        let machine = Machine::start(&config.machine, first_stage.loaded, devices, on_stop)?;
        let (now, recovery) = (Instant::now(), first_stage.recovery);
        let mut phases = vec![
            ("drives", drives_open - began),
            ("kernel", kernel_loaded - drives_open - recovery.unwrap_or_default()),
            ("machine", now - kernel_loaded),
        ];
        phases.extend(recovery.map(|took| ("recovery", took)));
        Ok((machine, StartRecord::new(now, phases, first_stage.record, handles)))
    }

    /// A drive that names the image in the same way decides the release. Otherwise a channel that has
    /// just moved, or an overlay of an older version, would part the kernel from its modules.
    fn boot_image<'a>(
        &self,
        spec: &ImageSpec,
        config: &'a Config,
        handles: &BTreeMap<String, DriveHandle>,
    ) -> Result<(BootImage, Option<&'a Drive>), Error> {
        let is_same = |drive: &&Drive| matches!(&drive.backing, Backing::Verified(its) if its.name == spec.name && its.domain == spec.domain);
        match config.drives().find(is_same) {
            Some(drive) => Ok((handles[&drive.id].boot_image(), Some(drive))),
            None => BootImage::open(spec, &self.monitor.daemon_socket)
                .map(|image| (image, None))
                .map_err(|refusal| Error::Refused(refusal.about("boot source"))),
        }
    }
}
