//! Contexts, and their settings.

use std::ffi::{CStr, c_char};

use super::{
    arguments::{create, destroy, options},
    error::{Fault, Outcome, nw_error},
};
use crate::{Config, Context};

/// A process's settings, topology, RDMA devices and shared heap. Any thread may use it.
pub struct nw_context(pub(super) Context);

/// Options of `nw_context_create` and `nw_job_join`.
#[repr(C)]
pub struct nw_context_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// Strings such as "NEARWIRE_MOVERS=cma", ending in NULL. They override the environment.
    pub settings: *const *const c_char,
}

/// # Safety
/// The header's terms.
pub(super) unsafe fn config(given: *const nw_context_options) -> Outcome<Config> {
    let mut config = Config::from_env()?;
    // SAFETY: the caller's promise, by which the list ends in null.
    unsafe {
        let mut next = options(given)?.settings;
        while let Some(&setting) = next.as_ref().filter(|setting| !setting.is_null()) {
            let setting = CStr::from_ptr(setting).to_string_lossy();
            let lacking = Fault::Argument("a setting has no `=`; write it as NAME=VALUE");
            let (name, value) = setting.split_once('=').ok_or(lacking)?;
            config = config.set(name, value)?;
            next = next.add(1);
        }
    }
    Ok(config)
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn nw_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes a context. It installs no signal handler and hooks no allocator. A process has one service
/// thread while it has a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_context_create(
    options: *const nw_context_options,
    context: *mut *mut nw_context,
) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { create(context, || Ok(nw_context(Context::with_config(config(options)?)?))) }
}

/// Its workers and memory may outlive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_context_destroy(context: *mut nw_context) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(context) }
}
