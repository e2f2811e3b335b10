//! Compiles CUDA C++ with NVRTC. It needs no GPU.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use libloading::Library;

use crate::error::{Error, Result};

/// Each is tried until one knows the GPU. CUDA 12's knows older ones, and 13's newer. The plain name is a toolkit's link.
const LIBRARIES: [&str; 3] = ["libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so"];

/// What NVRTC says of an architecture that it does not know.
const INVALID_OPTION: c_int = 5;

/// Each is loaded when it is first tried.
static LOADED: [OnceLock<Option<Library>>; 3] = [const { OnceLock::new() }; 3];

/// The text of `nearwire_device.cuh`.
pub const HEADER: &str = include_str!("../../include/nearwire_device.cuh");

/// What [`compile`] makes.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// Machine code, which unlike PTX also loads on a driver that is older than NVRTC.
    pub(super) cubin: Vec<u8>,
    ptx: String,
    log: String,
}

impl Compiled {
    /// The PTX that the machine code was made from.
    pub fn ptx(&self) -> &str {
        &self.ptx
    }

    /// Warnings, and each kernel's use of registers and memory.
    pub fn log(&self) -> &str {
        &self.log
    }
}

struct Program(*mut c_void, &'static Library);

type Text = *const c_char;

/// Calls one of NVRTC's functions.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $type:ty),*) => {
        function::<unsafe extern "C" fn($($type),*) -> c_int>($library, $name).map(|function| function($($argument),*))
    };
}

/// # Safety
/// The function has this type.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { library.get(name.as_bytes()) }
        .map(|it| *it)
        .map_err(|error| Error::Cuda(error.to_string()))
}

/// Compiles `source` for a [`capability`](super::Gpu::capability). It may include
/// `nearwire_device.cuh`, and nothing else.
pub fn compile(source: &str, capability: u32) -> Result<Compiled> {
    let mut refusal = Error::Cuda(
        "there is no NVRTC (libnvrtc.so.12 or .13); install the toolkit or the nvidia-cuda-nvrtc-cu12 wheel, and put its \
         libraries in LD_LIBRARY_PATH"
            .into(),
    );
    for (name, loaded) in LIBRARIES.into_iter().zip(&LOADED) {
        // SAFETY: it is NVIDIA's library, and is never unloaded.
        let Some(library) = loaded.get_or_init(|| unsafe { Library::new(name) }.ok()) else {
            continue;
        };
        match compile_with(library, source, capability)? {
            Some(compiled) => return Ok(compiled),
            None => {
                refusal = Error::Cuda(format!(
                    "NVRTC cannot compile for sm_{capability}; install one that knows this GPU"
                ))
            }
        }
    }
    Err(refusal)
}

/// `None` if this NVRTC does not know the architecture.
fn compile_with(
    library: &'static Library,
    source: &str,
    capability: u32,
) -> Result<Option<Compiled>> {
    let text = |text| CString::new(text).map_err(|_| Error::Misuse("the source has a NUL byte"));
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let (source, header, architecture) = (text(source)?, text(HEADER)?, text(&architecture)?);
    let options = [&*architecture, c"--std=c++17", c"--ptxas-options=--verbose"].map(CStr::as_ptr);
    let mut program = ptr::null_mut();
    // SAFETY: the strings end in NUL, and there is one header.
    check(unsafe {
        let (header, name) = (header.as_ptr(), c"nearwire_device.cuh".as_ptr());
        call!(library, "nvrtcCreateProgram", &mut program => *mut *mut c_void, source.as_ptr() => Text, ptr::null() => Text,
            1 => c_int, &header => *const Text, &name => *const Text)
    }?)?;
    let program = Program(program, library);
    // SAFETY: the program exists, and the options end in NUL.
    let result = unsafe {
        call!(library, "nvrtcCompileProgram", program.0 => *mut c_void, options.len() as c_int => c_int, options.as_ptr() => *const Text)
    }?;
    let log = program.text("ProgramLog")?;
    if result == INVALID_OPTION {
        return Ok(None);
    } else if result != 0 {
        return Err(Error::Cuda(format!(
            "NVRTC cannot compile for sm_{capability} (error {result}):\n{log}"
        )));
    }
    Ok(Some(Compiled { cubin: program.bytes("CUBIN")?, ptx: program.text("PTX")?, log }))
}

fn check(result: c_int) -> Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(Error::Cuda(format!("NVRTC has failed with error {result}")))
    }
}

impl Program {
    /// One of the outputs, each of which has a function for its size and one for itself.
    fn bytes(&self, output: &str) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program exists.
        check(unsafe {
            call!(self.1, &format!("nvrtcGet{output}Size"), self.0 => *mut c_void, &mut len => *mut usize)
        }?)?;
        let mut bytes = vec![0; len];
        // SAFETY: there is the room that it has asked for.
        check(unsafe {
            call!(self.1, &format!("nvrtcGet{output}"), self.0 => *mut c_void, bytes.as_mut_ptr() => *mut u8)
        }?)?;
        Ok(bytes)
    }

    fn text(&self, output: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(output)?).trim_end_matches('\0').into())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is not used again.
        _ = unsafe { call!(self.1, "nvrtcDestroyProgram", &mut self.0 => *mut *mut c_void) };
    }
}
