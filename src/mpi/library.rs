//! The MPI library's own functions and constants. It has Open MPI's binary interface, or MPICH's.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    ptr::NonNull,
    sync::OnceLock,
};

use super::loaded;

/// An argument. The upper half is garbage if it is an `int`.
pub(super) type Word = usize;

/// A pointer in Open MPI, and an `int` in MPICH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct Handle(usize);

impl Handle {
    /// No library has it.
    pub(super) const NEVER: Self = Self(usize::MAX);
}

/// What an MPI function has failed with.
pub(super) type Outcome<T = ()> = Result<T, c_int>;
pub(super) const ERR_COUNT: c_int = 2;

pub(super) fn check(code: c_int) -> Outcome {
    if code == 0 { Ok(()) } else { Err(code) }
}

type CopyHook = unsafe extern "C" fn(Word, c_int, Word, Word, Word, *mut c_int) -> c_int;
type DeleteHook = unsafe extern "C" fn(Word, c_int, Word, Word) -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Functions { $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> c_int,)* }

        impl Functions {
            #[allow(clippy::missing_transmute_annotations)]
            fn find(file: &CStr) -> Option<Self> {
                // SAFETY: the types are the standard's. An `int` handle is the lower half of a word.
                unsafe {
                    Some(Self {
                        $($name: std::mem::transmute(loaded::defined_in(file, concat!("PMPI_", stringify!($name)))?),)*
                    })
                }
            }
        }
    };
}

functions! {
    Allgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    Allreduce(*const c_int, *mut c_int, c_int, Handle, Handle, Handle);
    Comm_call_errhandler(Handle, c_int);
    Comm_create_keyval(CopyHook, DeleteHook, *mut c_int, Word);
    Comm_group(Handle, *mut Handle);
    Comm_rank(Handle, *mut c_int);
    Comm_remote_size(Handle, *mut c_int);
    Comm_set_attr(Handle, c_int, Word);
    Comm_size(Handle, *mut c_int);
    Comm_test_inter(Handle, *mut c_int);
    Finalized(*mut c_int);
    Group_free(*mut Handle);
    Group_translate_ranks(Handle, c_int, *const c_int, Handle, *mut c_int);
    Initialized(*mut c_int);
    Iprobe(c_int, c_int, Handle, *mut c_int, *mut c_void);
    Pack(*const u8, c_int, Handle, *mut u8, c_int, *mut c_int, Handle);
    Type_get_extent_x(Handle, *mut isize, *mut isize);
    Type_get_true_extent_x(Handle, *mut isize, *mut isize);
    Type_size_x(Handle, *mut isize);
    Unpack(*const u8, c_int, *mut c_int, *mut u8, c_int, Handle, Handle);
}

#[derive(derive_more::Deref)]
pub(super) struct Library {
    #[deref]
    functions: Functions,
    /// Open MPI's own poll. Over UCX, only one `Iprobe` in 100 calls it.
    pub(super) opal_progress: Option<unsafe extern "C" fn()>,
    file: CString,
    is_mpich: bool,
    /// The bits of a word that make a handle.
    mask: usize,
    pub(super) in_place: Word,
    pub(super) err_other: c_int,
    pub(super) world: Handle,
    pub(super) no_comm: Handle,
    pub(super) no_type: Handle,
    pub(super) byte: Handle,
    pub(super) int: Handle,
    pub(super) max: Handle,
}

/// The file of the MPI library, whatever its interface.
pub(super) fn file() -> Option<CString> {
    loaded::next_with("PMPI_Comm_rank")
}

impl Library {
    /// `None` if its interface is another.
    #[inline]
    pub(super) fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::find).as_ref()
    }

    fn find() -> Option<Self> {
        let file = file()?;
        let has = |symbol| loaded::defined_in(&file, symbol).is_some();
        let is_mpich = has("MPIR_Err_create_code") || has("MPIR_Dup_fn");
        (!has_standard_interface(&file)).then_some(())?;
        let constant = |name, number| constant(&file, is_mpich, (name, number));
        let in_any = |symbol| loaded::names().iter().find_map(|it| loaded::defined_in(it, symbol));
        let opal_progress = if is_mpich { None } else { in_any("opal_progress") };
        Some(Self {
            functions: Functions::find(&file)?,
            // SAFETY: it takes nothing, and from version 5 on returns a count that is not needed.
            opal_progress: opal_progress.map(|it| unsafe {
                std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn()>(it)
            }),
            is_mpich,
            mask: if is_mpich { u32::MAX as usize } else { usize::MAX },
            in_place: if is_mpich { usize::MAX } else { 1 },
            err_other: if is_mpich { 15 } else { 16 },
            world: constant("comm_world", 0x4400_0000)?,
            no_comm: constant("comm_null", 0x0400_0000)?,
            no_type: constant("datatype_null", 0x0c00_0000)?,
            byte: constant("byte", 0x4c00_010d)?,
            int: constant("int", 0x4c00_0405)?,
            max: constant("op_max", 0x5800_0001)?,
            file,
        })
    }

    /// A predefined handle, by its name in Open MPI and its number in MPICH.
    pub(super) fn constant(&self, names: (&str, usize)) -> Option<Handle> {
        constant(&self.file, self.is_mpich, names)
    }

    #[inline(always)]
    pub(super) fn handle(&self, word: Word) -> Handle {
        Handle(word & self.mask)
    }

    /// # Safety
    /// There is a handle at that address.
    pub(super) unsafe fn read_handle(&self, at: *const u32) -> Handle {
        // SAFETY: the caller's promise.
        Handle(unsafe {
            if self.is_mpich { at.read() as usize } else { at.cast::<usize>().read() }
        })
    }

    /// Whether it could be a handle at all. The library refuses the others in its own way.
    #[inline(always)]
    pub(super) fn is_some(&self, handle: Handle) -> bool {
        ![Handle(0), self.no_comm, self.no_type].contains(&handle)
    }
}

/// Calls a function that answers with one value.
pub(super) fn ask<T: Default>(function: impl FnOnce(*mut T) -> c_int) -> Outcome<T> {
    let mut answer = T::default();
    check(function(&raw mut answer)).map(|()| answer)
}

fn constant(file: &CStr, is_mpich: bool, (name, number): (&str, usize)) -> Option<Handle> {
    if is_mpich { Some(number) } else { loaded::variable(file, &format!("ompi_mpi_{name}")) }
        .map(Handle)
}

/// Both libraries can be built for the interface of MPI 5, whose constants are others.
fn has_standard_interface(file: &CStr) -> bool {
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    loaded::defined_in(file, "PMPI_Abi_get_version").is_some_and(|function| {
        // SAFETY: the type is the standard's, and it may be called at any time.
        unsafe {
            let version: Version = std::mem::transmute(function);
            ask(|major| version(major, &mut 0)).is_ok_and(|major| major > 0)
        }
    })
}
