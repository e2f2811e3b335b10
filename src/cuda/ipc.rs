//! How GPU memory is named to a peer, and how the peer maps it.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use bytemuck::cast;
use cudarc::driver::sys::{self, CUresult};

use super::{
    Gpu, GpuMemory, Span,
    gpu::{self, Primary, ask, check},
};
use crate::{
    address::Address,
    api::Worker,
    codec::{checksummed, take, verified},
    error::{Error, Result},
};

/// The magic and the version.
const PREFIX: &[u8; 3] = b"ng\x01";

/// Tells this process from others, which a pid does not across namespaces.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

/// Lets a GPU of the same machine put to a [`GpuMemory`]. Pass it to a peer by any means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuKey {
    pub(super) owner: Address,
    place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    process: u64,
    span: Span,
    uuid: [u8; 16],
    handle: [u8; 64],
}

impl Place {
    fn encode(&self, owner: &[u8]) -> Vec<u8> {
        let words = [self.process, self.span.address, self.span.len as u64].map(u64::to_le_bytes);
        checksummed(&[PREFIX, words.as_flattened(), &self.uuid, &self.handle, owner])
    }

    /// Also returns the owner's address, which has a version of its own.
    fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut rest = verified(bytes, PREFIX)?;
        let mut word = || take(&mut rest).map(u64::from_le_bytes);
        let (process, span) = (word()?, Span { address: word()?, len: word()? as usize });
        Some((Self { process, span, uuid: take(&mut rest)?, handle: take(&mut rest)? }, rest))
    }
}

impl GpuKey {
    /// The key as opaque bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.place.encode(&self.owner.to_bytes())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let why =
            "it is cut short, garbled or from another version; pass on all of `GpuMemory::key`";
        let (place, owner) = Place::decode(bytes).ok_or_else(|| Error::Key(why.into()))?;
        Ok(Self { owner: Address::from_bytes(owner)?, place })
    }

    pub(super) fn len(&self) -> usize {
        self.place.span.len
    }
}

impl GpuMemory {
    /// What a peer needs for [`GpuList::to_gpu`](super::GpuList::to_gpu). Its lists fail when
    /// `owner` is lost.
    pub fn key(&self, owner: &Worker) -> Result<GpuKey> {
        let (span, empty) = (self.span(), sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the address is the base of an allocation by `cuMemAlloc`, as IPC demands.
        let handle = self.gpu.ask("share the GPU's memory", empty, |handle| unsafe {
            sys::cuIpcGetMemHandle(handle, span.address)
        })?;
        let (uuid, handle) = (uuid(self.gpu.0.primary.device)?, cast(handle.reserved));
        let place = Place { process: *PROCESS, span, uuid, handle };
        Ok(GpuKey { owner: owner.address(), place })
    }
}

fn uuid(device: sys::CUdevice) -> Result<[u8; 16]> {
    // SAFETY: the result has room.
    let read = |uuid| unsafe { sys::cuDeviceGetUuid_v2(uuid, device) };
    ask("identify the GPU", sys::CUuuid { bytes: [0; 16] }, read).map(|uuid| cast(uuid.bytes))
}

/// A peer's GPU memory, as our GPU sees it.
#[derive(Debug)]
pub(super) struct Imported {
    pub(super) address: u64,
    /// `None` for memory of this process, whose handle the driver would refuse.
    opener: Option<Gpu>,
}

impl Gpu {
    pub(super) fn import(&self, key: &GpuKey) -> Result<Imported> {
        let Place { process, span, uuid, handle } = key.place;
        let other = self.find_peer(uuid)?;
        let action = "map the peer's GPU memory";
        if process != *PROCESS {
            let handle = sys::CUipcMemHandle { reserved: cast(handle) };
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: the result has room, and the driver checks the handle.
            let open = |address| unsafe { sys::cuIpcOpenMemHandle_v2(address, handle, flags) };
            let address = self.ask(action, 0, open)?;
            return Ok(Imported { address, opener: Some(self.clone()) });
        }
        if let Some(other) = other.map(Primary::retain).transpose()? {
            // SAFETY: both contexts are retained.
            match self.within(|| unsafe { sys::cuCtxEnablePeerAccess(other.context, 0) }) {
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
                result => check(action, result)?,
            }
        }
        Ok(Imported { address: span.address, opener: None })
    }

    /// The device with this UUID, or `None` for our own or a hidden one. It fails unless we can add to its memory.
    fn find_peer(&self, wanted: [u8; 16]) -> Result<Option<sys::CUdevice>> {
        let refuse = |why| Err(Error::Cuda(format!("{why}; put to a window in host memory")));
        let no_atomics = "the link to the peer's GPU has no atomics, which a counter needs";
        let ours = self.0.primary.device;
        for ordinal in 0..gpu::count()? {
            let device = gpu::device(ordinal)?;
            if uuid(device)? != wanted {
                continue;
            } else if device == ours {
                return Ok(None);
            }
            let atomics =
                sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
            // SAFETY: the devices differ, and the result has room.
            let read = |has| unsafe { sys::cuDeviceGetP2PAttribute(has, atomics, ours, device) };
            return match ask("examine the link between the GPUs", 0, read)? {
                0 => refuse(no_atomics),
                _ => Ok(Some(device)),
            };
        }
        // Each rank is usually shown only its own GPU, and can open the others' memory all the same.
        match super::nvml::has_atomics(uuid(ours)?, wanted) {
            Some(true) => Ok(None),
            Some(false) => refuse(no_atomics),
            None => refuse(
                "the peer's GPU is on another machine or outside this container, or libnvidia-ml.so.1 is missing",
            ),
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if let Some(gpu) = &self.opener {
            // SAFETY: it was opened once, and is not used again.
            gpu.free(|| unsafe { sys::cuIpcCloseMemHandle(self.address) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::damaged;

    #[test]
    fn version_one_still_reads_and_writes_the_same_and_damage_is_noticed() {
        let span = Span { address: 0x7f00_a1a2_0000, len: 5 << 32 };
        let place = Place { process: 0x0102, span, uuid: [0xb1; 16], handle: [0xc1; 64] };
        let bytes = hex::decode(include_str!("../../tests/golden/gpu-key-v1.txt").trim()).unwrap();
        assert_eq!(place.encode(b"owner"), bytes);
        assert_eq!(Place::decode(&bytes), Some((place, &b"owner"[..])));
        assert!(damaged(&bytes).all(|bytes| Place::decode(&bytes).is_none()));
    }
}
