//! The header of a vsock packet.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HEADER_BYTES: usize = size_of::<Header>();
pub const HOST_CID: u64 = 2;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown: what its sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const NEITHER: u32 = NO_RECEIVE | NO_SEND;

/// As it lies in the guest's memory: 44 bytes, little-endian like every supported host.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C, packed(4))]
pub struct Header {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub kind: u16,
    pub op: u16,
    pub flags: u32,
    /// The size of the sender's buffer, and how much has ever left it.
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}
