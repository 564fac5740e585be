//! Frames under AES-256-GCM. A frame's nonce is its address.

use std::io;
use std::ops::Range;

use rekindle_format::{Location, Manifest, PackKey, TAG_SIZE};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

/// Encrypts the frames of one publish. It can only be made with a new key, and takes no address
/// twice, so no nonce is used twice under one key.
pub struct FrameSealer {
    key: PackKey,
    cipher: LessSafeKey,
    /// No frame has been sealed at this address or after it.
    unused: u64,
}

impl FrameSealer {
    pub fn new() -> io::Result<Self> {
        let mut key = PackKey([0; _]);
        getrandom::fill(&mut key.0).map_err(|why| io::Error::other(why.to_string()))?;
        Ok(Self { cipher: cipher(&key), key, unused: 0 })
    }

    pub fn key(&self) -> PackKey {
        self.key
    }

    /// The result is [`TAG_SIZE`] bytes longer. Addresses must rise.
    pub fn seal(&mut self, address: u64, frame: &[u8]) -> Vec<u8> {
        assert!(address >= self.unused, "a nonce would be used twice");
        self.unused = address + 1;
        let mut sealed = Vec::with_capacity(frame.len() + TAG_SIZE);
        sealed.extend(frame);
        let outcome =
            self.cipher.seal_in_place_append_tag(nonce(address), Aad::empty(), &mut sealed);
        outcome.expect("a frame is far below the cipher's limit");
        sealed
    }
}

/// Decrypts the frames of one release.
pub struct FrameKeys(Vec<(Range<u64>, LessSafeKey)>);

impl FrameKeys {
    /// `manifest` has been unsealed, or was never sealed.
    pub fn of(manifest: &Manifest) -> Self {
        let keyed = manifest.packs.placed().filter_map(|(pack, covers)| {
            Some((covers, cipher(manifest.secrets.as_ref()?.keys.get(&pack.sha256)?)))
        });
        Self(keyed.collect())
    }

    pub fn is_encrypted(&self, location: Location) -> bool {
        self.cipher_at(location).is_some()
    }

    /// `None` if the frame was changed. One of a pack that is not encrypted is returned as it is.
    pub fn open(&self, location: Location, frame: &[u8]) -> Option<Vec<u8>> {
        let mut bytes = frame.to_vec();
        if let Some(cipher) = self.cipher_at(location) {
            let plain = cipher.open_in_place(nonce(location.offset), Aad::empty(), &mut bytes);
            let length = plain.ok()?.len();
            bytes.truncate(length);
        }
        Some(bytes)
    }

    fn cipher_at(&self, location: Location) -> Option<&LessSafeKey> {
        let at = self.0.partition_point(|(covers, _)| covers.end <= location.offset);
        self.0.get(at).filter(|(covers, _)| covers.start <= location.offset).map(|(_, it)| it)
    }
}

fn cipher(key: &PackKey) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("the key has 32 bytes"))
}

fn nonce(address: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[..size_of::<u64>()].copy_from_slice(&address.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_opens_only_unchanged_and_at_its_own_address() {
        let mut sealer = FrameSealer::new().unwrap();
        let keys = FrameKeys(vec![(1000..2000, cipher(&sealer.key()))]);
        let at = |offset| Location { offset, length: 0 };
        let sealed = sealer.seal(1016, b"a frame");
        assert_eq!(keys.open(at(1016), &sealed).unwrap(), b"a frame");
        assert_ne!(sealer.seal(1017, b"a frame"), sealed);
        assert_eq!(keys.open(at(1017), &sealed), None);
        for byte in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[byte] ^= 1;
            assert_eq!(keys.open(at(1016), &changed), None);
            assert_eq!(keys.open(at(1016), &sealed[..byte]), None);
        }
        assert_eq!([999, 1999, 2000].map(|it| keys.is_encrypted(at(it))), [false, true, false]);
    }

    #[test]
    #[should_panic = "a nonce would be used twice"]
    fn no_address_is_taken_twice() {
        let mut sealer = FrameSealer::new().unwrap();
        sealer.seal(16, b"one");
        sealer.seal(16, b"two");
    }
}
