//! Has a VM's monitor copy it, and takes the files.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::Refusal;
use rekindle_format::Digest;
use rekindle_vmm::config::{CaptureBody, CapturePurpose, Captured};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::api::ApiClient;
use crate::folder::Folder;
use crate::fork::CapturedFiles;
use crate::name::random_hex;
use crate::provenance::{API_SOCKET, Provenance};

pub struct Capture {
    pub report: Captured,
    pub files: CapturedFiles,
    /// A VM that is held goes on when this is closed.
    pub hold: UnixStream,
}

impl Capture {
    pub fn take(
        vm: &Provenance,
        sockets: &Folder,
        purpose: CapturePurpose,
        since: Option<Digest>,
        hold: bool,
    ) -> Result<Self, Refusal> {
        let name = format!("capture-{}", random_hex::<8>().map_err(Refusal::failed)?);
        let socket = Socket::bind(&sockets.path(&name)).map_err(Refusal::failed)?;
        let api = vm.api_socket.clone().unwrap_or_else(|| sockets.path(API_SOCKET));
        let body = CaptureBody { socket: vm.monitors_folder.join(name), purpose, since, hold };
        let report = ApiClient::new(api).capture(&body)?;
        let receive = || {
            let (stream, _) = socket.listener().accept()?;
            io::Result::Ok(Self { report, files: receive_files(&stream)?, hold: stream })
        };
        receive().map_err(|why| Refusal::failed(format!("its monitor sent no files: {why}")))
    }
}

fn receive_files(stream: &UnixStream) -> io::Result<CapturedFiles> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)?;
    let Some(RecvAncillaryMessage::ScmRights(files)) = ancillary.drain().next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    let files = Vec::from_iter(files.map(File::from).map(Arc::new)).try_into();
    let [state, memory, drive] = files.map_err(|_| io::ErrorKind::UnexpectedEof)?;
    Ok(CapturedFiles { state, memory, drive })
}
