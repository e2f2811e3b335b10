//! NVIDIA's management library, which also knows the GPUs that `CUDA_VISIBLE_DEVICES` hides.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
};

use libloading::Library;

const ATOMICS: c_int = 3;

type Device = *mut c_void;

/// Whether one GPU can add to another's memory. `None` if the machine lacks either, or the library.
pub(super) fn has_atomics(from: [u8; 16], to: [u8; 16]) -> Option<bool> {
    // SAFETY: the library comes with the driver, the types are those of its header, and each answer has room.
    unsafe {
        // It may have threads of its own, so it stays loaded.
        let library = std::mem::ManuallyDrop::new(Library::new("libnvidia-ml.so.1").ok()?);
        let plain =
            |name: &str| library.get::<unsafe extern "C" fn() -> c_int>(name.as_bytes()).ok();
        let (start, stop) = (plain("nvmlInit_v2")?, plain("nvmlShutdown")?);
        let find = library
            .get::<unsafe extern "C" fn(*const c_char, *mut Device) -> c_int>(
                b"nvmlDeviceGetHandleByUUID",
            )
            .ok()?;
        let ask = library
            .get::<unsafe extern "C" fn(Device, Device, c_int, *mut c_int) -> c_int>(
                b"nvmlDeviceGetP2PStatus",
            )
            .ok()?;
        (start() == 0).then_some(())?;
        let [from, to] = [from, to].map(|uuid| {
            let mut device = ptr::null_mut();
            (find(name(uuid).as_ptr(), &raw mut device) == 0).then_some(device)
        });
        let mut status = 0;
        let answer = from
            .zip(to)
            .map(|(from, to)| ask(from, to, ATOMICS, &raw mut status) == 0 && status == 0);
        stop();
        answer
    }
}

fn name(uuid: [u8; 16]) -> CString {
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex::encode(&uuid[range]));
    CString::new(format!("GPU-{}", groups.join("-"))).expect("it has no NUL")
}
