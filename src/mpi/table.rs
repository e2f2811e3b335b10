//! Every function that we stand in for, by name. `scripts/build-libucp` reads the names from this file.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr::{self, NonNull},
    sync::OnceLock,
};

use super::{
    calls::{
        Arguments,
        Shape::{self, Counted, Each, Listed, One, Own},
        Side,
    },
    library::{self, ERR_COUNT, Library, Outcome, Word, ask},
    loaded, meeting,
    plan::Site,
    process::PROCESS,
};
use crate::collective::Kind;

macro_rules! table {
    ($($name:ident ($($word:ident)*; $comm:ident) $kind:ident, $send:expr, $receive:expr, $op:expr, $root:expr;)*) => {
        #[allow(non_camel_case_types)]
        enum Nth { $($name),* }

        const NAMES: &[&str] = &[$(stringify!($name)),*];

        $(#[allow(non_snake_case)]
        unsafe extern "C" fn $name<const WIDE: bool>($($word: Word,)* $comm: Word) -> c_int {
            static THEIRS: [OnceLock<Theirs>; 2] = [const { OnceLock::new() }; 2];
            let (name, send, receive) = (stringify!($name), side($send), side($receive));
            let arguments = Arguments { kind: Kind::$kind, send, receive, op: $op, root: $root };
            // SAFETY: the program calls it on MPI's terms. The library's function has the same arguments.
            unsafe {
                if let Some(code) = serve(Nth::$name as usize, $comm, WIDE, arguments) {
                    return code;
                }
                let theirs = THEIRS[usize::from(WIDE)].get_or_init(|| Theirs::find(name, WIDE));
                let mut words = [$($word,)* $comm];
                let names = [$(stringify!($word)),*];
                let Ok(_lists) = theirs.narrow(name, &names, &mut words) else { return ERR_COUNT };
                let [$($word,)* $comm] = words;
                let function: unsafe extern "C" fn($($word: Word,)* Word) -> c_int = std::mem::transmute(theirs.address);
                function($($word,)* $comm)
            }
        })*

        fn ours(name: &str) -> Option<*const ()> {
            Some(match name {
                $(stringify!($name) => $name::<false> as *const (),
                concat!(stringify!($name), "_c") => $name::<true> as *const (),)*
                "Comm_free" => free::<false> as *const (),
                "Comm_disconnect" => free::<true> as *const (),
                "Finalize" => finalize as *const (),
                _ => return None,
            })
        }
    };
}

// Each row has the function's words, and then its kind, what it sends, what it receives, its operation and its root.
table! {
    Barrier (; comm) Barrier, (0, One(0), 0), (0, One(0), 0), 0, 0;
    Bcast (buffer count datatype root; comm)
        Bcast, (buffer, One(count), datatype), (buffer, One(count), datatype), 0, root;
    Scatter (from count datatype to recvcount recvtype root; comm)
        Scatter, (from, Each(count), datatype), (to, One(recvcount), recvtype), 0, root;
    Scatterv (from counts displs datatype to recvcount recvtype root; comm)
        Scatter, (from, Listed(counts, displs), datatype), (to, One(recvcount), recvtype), 0, root;
    Gather (from count datatype to recvcount recvtype root; comm)
        Gather, (from, One(count), datatype), (to, Each(recvcount), recvtype), 0, root;
    Gatherv (from count datatype to counts displs recvtype root; comm)
        Gather, (from, One(count), datatype), (to, Listed(counts, displs), recvtype), 0, root;
    Allgather (from count datatype to recvcount recvtype; comm)
        Allgather, (from, One(count), datatype), (to, Each(recvcount), recvtype), 0, 0;
    Allgatherv (from count datatype to counts displs recvtype; comm)
        Allgather, (from, One(count), datatype), (to, Listed(counts, displs), recvtype), 0, 0;
    Alltoall (from count datatype to recvcount recvtype; comm)
        Alltoall, (from, Each(count), datatype), (to, Each(recvcount), recvtype), 0, 0;
    Alltoallv (from counts displs datatype to recvcounts rdispls recvtype; comm)
        Alltoall, (from, Listed(counts, displs), datatype), (to, Listed(recvcounts, rdispls), recvtype), 0, 0;
    Reduce (from to count datatype op root; comm)
        Reduce, (from, One(count), datatype), (to, One(count), datatype), op, root;
    Allreduce (from to count datatype op; comm)
        Allreduce, (from, One(count), datatype), (to, One(count), datatype), op, 0;
    Reduce_scatter_block (from to count datatype op; comm)
        ReduceScatter, (from, Each(count), datatype), (to, One(count), datatype), op, 0;
    Reduce_scatter (from to counts datatype op; comm)
        ReduceScatter, (from, Counted(counts), datatype), (to, Own(counts), datatype), op, 0;
}

#[inline(always)]
fn side((start, shape, datatype): (Word, Shape, Word)) -> Side {
    Side { start, shape, datatype }
}

/// The result of a call of the `nth` function, unless it is to be passed on.
///
/// # Safety
/// MPI's terms.
#[inline(always)]
unsafe fn serve(nth: usize, comm: Word, is_wide: bool, arguments: Arguments) -> Option<c_int> {
    let mpi = Library::get()?;
    let comm = mpi.handle(comm);
    // SAFETY: the caller's promise, by which the communicator also outlives the call.
    let outcome = unsafe {
        match meeting::find(mpi, comm) {
            Ok(Some(ours)) => {
                let ours = ours.as_ref();
                let site = Site { mpi, comm, group: &ours.group, ours, is_wide };
                let outcome = site.run_plain(arguments).or_else(|| site.run_planned(arguments));
                outcome.inspect(|_| ours.runs[nth].set(ours.runs[nth].get() + 1))
            }
            found => found.err().map(Err),
        }
    };
    if outcome.is_none() {
        *PROCESS.lock().passed[nth].get_mut() += 1;
    }
    Some(outcome?.err().unwrap_or(0))
}

/// One of the library's functions.
struct Theirs {
    address: usize,
    /// It has `int` counts, where the program has called the form with large ones.
    is_narrower: bool,
}

impl Theirs {
    fn find(name: &str, is_wide: bool) -> Self {
        let find = |suffix| loaded::defined_in(&library::file()?, &format!("PMPI_{name}{suffix}"));
        let wide = is_wide.then(|| find("_c")).flatten();
        let address = wide
            .or_else(|| find(""))
            .unwrap_or_else(|| crate::log::abort("no MPI library is loaded"));
        Self {
            address: address.as_ptr().expose_provenance(),
            is_narrower: is_wide && wide.is_none(),
        }
    }

    /// A program such as mpi4py looks for the large forms as it runs, and finds ours though the library has none. So
    /// this makes `int`s of the arguments whose `names` show them to be counts, and gives the new lists.
    ///
    /// # Safety
    /// MPI's terms, and a list that means nothing on this rank is null.
    unsafe fn narrow(
        &self,
        function: &str,
        names: &[&str],
        words: &mut [Word],
    ) -> Outcome<Vec<Vec<c_int>>> {
        let Some(mpi) = Library::get().filter(|_| self.is_narrower) else { return Ok(Vec::new()) };
        let (comm, mut lists) = (mpi.handle(words[names.len()]), Vec::new());
        let narrow = |count: isize| c_int::try_from(count).or(Err(ERR_COUNT));
        for (name, word) in names.iter().zip(words) {
            if name.ends_with("count") {
                narrow(*word as isize)?;
            } else if (name.ends_with("counts") || name.ends_with("displs"))
                && *word != 0
                && mpi.is_some(comm)
            {
                // SAFETY: the caller's promise.
                let wide = unsafe {
                    let is_remote = function != "Reduce_scatter"
                        && ask(|it| (mpi.Comm_test_inter)(comm, it))? != 0;
                    let size = if is_remote { mpi.Comm_remote_size } else { mpi.Comm_size };
                    std::slice::from_raw_parts(
                        ptr::with_exposed_provenance(*word),
                        ask(|it| size(comm, it))? as usize,
                    )
                };
                let list = wide.iter().copied().map(narrow).collect::<Outcome<Vec<_>>>()?;
                *word = list.as_ptr().expose_provenance();
                lists.push(list);
            }
        }
        Ok(lists)
    }
}

unsafe extern "C" fn free<const DISCONNECTS: bool>(comm: *mut u32) -> c_int {
    static THEIRS: [OnceLock<Theirs>; 2] = [const { OnceLock::new() }; 2];
    let name = if DISCONNECTS { "Comm_disconnect" } else { "Comm_free" };
    let theirs = THEIRS[usize::from(DISCONNECTS)].get_or_init(|| Theirs::find(name, false));
    // SAFETY: the program calls it on MPI's terms. The library's function has the same argument.
    unsafe {
        let function: unsafe extern "C" fn(*mut u32) -> c_int = std::mem::transmute(theirs.address);
        let handle = Library::get().filter(|_| !comm.is_null()).map(|mpi| mpi.read_handle(comm));
        meeting::while_freeing(handle, || function(comm))
    }
}

/// The library's comes first, since the program's hooks may run collectives in it.
extern "C" fn finalize() -> c_int {
    // SAFETY: it has no arguments.
    let function: extern "C" fn() -> c_int =
        unsafe { std::mem::transmute(Theirs::find("Finalize", false).address) };
    let code = meeting::while_freeing(Library::get().map(|mpi| mpi.world), || function());
    meeting::retire_all(NAMES);
    code
}

/// Fortran's bindings call the `PMPI_` names, and so do profilers. A profiler that defines the `MPI_` name after us,
/// or a stand-in for MPI in a serial program, gets the call as it would have.
fn find(name: &str) -> Option<*const ()> {
    if let Some(name) = name.strip_prefix("PMPI_") {
        return ours(name);
    }
    let other = loaded::next_with(name).filter(|it| Some(it) != library::file().as_ref());
    let theirs = other.and_then(|it| loaded::defined_in(&it, name)).map(NonNull::<c_void>::as_ptr);
    theirs.map(|it| it.cast_const().cast()).or_else(|| ours(name.strip_prefix("MPI_")?))
}

/// The function of UCP's or MPI's with this name, or null.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_find_function(name: *const c_char) -> *const () {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    if name.starts_with("ucp_") {
        crate::ucp::find(&name)
    } else {
        find(&name).unwrap_or(ptr::null())
    }
}
