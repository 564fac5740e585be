//! How a range's bytes reach the caller.

/// Takes a reply's bytes as they arrive.
pub(super) type Sink<'a> = &'a mut (dyn FnMut(ResponseChunk) + Send);

pub(super) fn appending_to(body: &mut Vec<u8>) -> impl FnMut(ResponseChunk) + Send {
    |arrival| {
        if let ResponseChunk::Bytes(bytes) = arrival {
            body.extend_from_slice(bytes);
        }
    }
}

/// What comes of a request for a range.
#[derive(Clone, Copy)]
pub enum ResponseChunk<'a> {
    Bytes(&'a [u8]),
    /// So many that lie before the range, from a server that sends more than it is asked for.
    Skipped(u64),
}
