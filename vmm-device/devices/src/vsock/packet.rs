//! The header of a vsock packet.

pub const HEADER_BYTES: usize = 44;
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// The fields lie in this order, little-endian and with no gaps.
macro_rules! layout {
    ($($field:ident: $kind:ty),*) => {
        impl Header {
            pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Self {
                let mut bytes = bytes.iter().copied();
                let mut next = |_| bytes.next().unwrap_or(0);
                Self { $($field: <$kind>::from_le_bytes(std::array::from_fn(&mut next))),* }
            }

            pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
                let mut bytes = std::iter::empty()$(.chain(self.$field.to_le_bytes()))*;
                std::array::from_fn(|_| bytes.next().unwrap_or(0))
            }
        }
    };
}

layout!(src_cid: u64, dst_cid: u64, src_port: u32, dst_port: u32, len: u32, kind: u16, op: u16,
        flags: u32, buf_alloc: u32, fwd_cnt: u32);
