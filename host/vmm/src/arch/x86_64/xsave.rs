//! A vCPU's floating-point and vector registers, in an area of the size that KVM reports.
#![expect(unsafe_code)]

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::hex_bytes::HexBytes;

/// How many words of 32 bits KVM reads and writes beyond the first 4 KiB.
///
/// It depends on the process's permissions alone, which are fixed from its first vCPU on.
#[derive(Clone, Copy)]
pub struct ExtraWords(usize);

impl ExtraWords {
    /// `vm` has a vCPU already.
    pub fn of(vm: &VmFd) -> Self {
        Self::for_size(vm.check_extension_int(Cap::Xsave2))
    }

    /// Before Linux 5.17 the answer is zero.
    fn for_size(bytes: i32) -> Self {
        let bytes = usize::try_from(bytes).unwrap_or(0);
        Self(bytes.saturating_sub(size_of::<kvm_xsave>()).div_ceil(size_of::<u32>()))
    }

    fn zeroed_area(self) -> Result<Xsave, kvm_ioctls::Error> {
        Xsave::new(self.0).map_err(|_| kvm_ioctls::Error::new(libc::ENOMEM))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ExtendedState {
    xsave: HexBytes<kvm_xsave>,
    #[serde(default, with = "hex", skip_serializing_if = "Vec::is_empty")]
    xsave_extra: Vec<u8>,
}

impl ExtendedState {
    pub fn read(vcpu: &VcpuFd, extra: ExtraWords) -> Result<Self, kvm_ioctls::Error> {
        if extra.0 == 0 {
            return Ok(Self { xsave: HexBytes(vcpu.get_xsave()?), xsave_extra: Vec::new() });
        }
        let mut area = extra.zeroed_area()?;
        // SAFETY: The area has the size that KVM has reported.
        unsafe { vcpu.get_xsave2(&mut area) }?;
        Ok(Self::from_area(&area))
    }

    pub fn write(&self, vcpu: &VcpuFd, extra: ExtraWords) -> Result<(), kvm_ioctls::Error> {
        // SAFETY: The area has the size that KVM has reported, whatever the saved one had.
        unsafe { vcpu.set_xsave2(&self.to_area(extra)?) }
    }

    fn from_area(area: &Xsave) -> Self {
        let region = area.as_fam_struct_ref().xsave.region;
        let xsave = HexBytes(kvm_xsave { region, ..Default::default() });
        Self { xsave, xsave_extra: area.as_slice().as_bytes().to_vec() }
    }

    /// The area's header lists the parts in use, so KVM refuses it if one of those is cut off.
    fn to_area(&self, extra: ExtraWords) -> Result<Xsave, kvm_ioctls::Error> {
        let mut area = extra.zeroed_area()?;
        // SAFETY: The length of the area's tail is left as it is.
        unsafe { area.as_mut_fam_struct() }.xsave.region = self.xsave.0.region;
        let tail = area.as_mut_slice().as_mut_bytes();
        tail.iter_mut().zip(&self.xsave_extra).for_each(|(to, from)| *to = *from);
        Ok(area)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sapphire Rapids', with AMX.
    const LARGE: i32 = 11_008;

    #[test]
    fn the_area_has_this_hosts_size_whatever_was_saved() {
        assert_eq!(
            [-1, 0, 4096, 4097, LARGE].map(|it| ExtraWords::for_size(it).0),
            [0, 0, 0, 1, 1728]
        );
        let large = ExtraWords::for_size(LARGE);
        let mut area = large.zeroed_area().unwrap();
        area.as_mut_slice().fill(0x0102_0304);
        let mut state = ExtendedState::from_area(&area);
        state.xsave.0.region[1023] = 7;
        let state: ExtendedState = serde_json::from_value(serde_json::json!(state)).unwrap();
        let again = state.to_area(large).unwrap();
        assert_eq!(again.as_slice(), area.as_slice());
        assert_eq!(again.as_fam_struct_ref().xsave.region[1023], 7);

        let small = ExtendedState::from_area(&state.to_area(ExtraWords(0)).unwrap());
        assert_eq!(small.to_area(large).unwrap().as_slice(), [0; 1728]);
    }
}
