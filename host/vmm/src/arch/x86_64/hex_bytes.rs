//! One of KVM's structures in a snapshot: its bytes in hexadecimal. Linux never changes their layout.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub struct HexBytes<T>(pub T);

impl<T: IntoBytes + Immutable> Serialize for HexBytes<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(self.0.as_bytes()))
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for HexBytes<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = hex::decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        T::read_from_bytes(&bytes).map(Self).map_err(|_| D::Error::custom("a wrong length"))
    }
}
