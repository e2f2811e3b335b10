//! Symbols of the libraries that the process has loaded. Python keeps its modules' libraries to themselves, so a
//! search of the global names would not do.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    mem::MaybeUninit,
    ptr::NonNull,
};

/// The file names, in the order of loading. The program's own is empty.
pub(super) fn names() -> Vec<CString> {
    unsafe extern "C" fn note(it: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid entry, and `names` is the list below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*it).dlpi_name).into()) };
        0
    }
    let mut names = Vec::new();
    // SAFETY: the list outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names
}

/// The first library after ours that defines `symbol`: the one that a call would have reached without us.
pub(super) fn next_with(symbol: &str) -> Option<CString> {
    let mut later = names().into_iter().skip_while(|it| !it.to_bytes().ends_with(b"/libucp.so.0"));
    later.next();
    later.find(|library| defined_in(library, symbol).is_some())
}

/// The library's own definition, and not that of one it depends on. The library then stays loaded.
pub(super) fn defined_in(library: &CStr, symbol: &str) -> Option<NonNull<c_void>> {
    let (symbol, mut owner) = (CString::new(symbol).ok()?, MaybeUninit::uninit());
    // SAFETY: nothing new is loaded, and `dladdr` fills in its answer if it succeeds.
    unsafe {
        let handle =
            NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let address = NonNull::new(libc::dlsym(handle.as_ptr(), symbol.as_ptr())).filter(|it| {
            libc::dladdr(it.as_ptr(), owner.as_mut_ptr()) != 0
                && CStr::from_ptr(owner.assume_init().dli_fname) == library
        });
        if address.is_none() {
            libc::dlclose(handle.as_ptr());
        }
        address
    }
}

/// The address that the program has for a variable of the library's. It may have its own copy.
pub(super) fn variable(library: &CStr, symbol: &str) -> Option<usize> {
    let name = CString::new(symbol).ok()?;
    // SAFETY: it only looks.
    let global = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    Some(global.or_else(|| defined_in(library, symbol))?.as_ptr().expose_provenance())
}
