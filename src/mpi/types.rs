//! Datatypes: how their items lie in memory, and the arithmetic of the predefined ones.

use std::{ffi::c_char, sync::OnceLock};

use half::{bf16, f16};
use rustc_hash::FxHashMap;

use super::library::{Handle, Library, ask, check};
use crate::{
    Number, Op,
    collective::{Combine, Kernel},
};

/// The longest item of a derived type that is tried for whether it is dense.
const LONGEST_TRIED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    Byte,
    /// It is only moved. Fortran's `LOGICAL` is here, since each compiler has its own value for true.
    Other,
}

/// Each predefined type that has no gaps, by its name in Open MPI and the low half of its number in MPICH.
#[rustfmt::skip]
const NAMED: [(Class, &[(&str, usize)]); 9] = [
    (Class::Signed, &[
        ("signed_char", 0x118), ("short", 0x203), ("int", 0x405), ("long", 0x807), ("long_long_int", 0x809),
        ("int8_t", 0x137), ("int16_t", 0x238), ("int32_t", 0x439), ("int64_t", 0x83a),
        ("aint", 0x843), ("offset", 0x844), ("count", 0x845),
        ("integer", 0x41b), ("integer1", 0x12d), ("integer2", 0x22f), ("integer4", 0x430), ("integer8", 0x831),
    ]),
    (Class::Unsigned, &[
        ("unsigned_char", 0x102), ("unsigned_short", 0x204), ("unsigned", 0x406), ("unsigned_long", 0x808),
        ("unsigned_long_long", 0x819),
        ("uint8_t", 0x13b), ("uint16_t", 0x23c), ("uint32_t", 0x43d), ("uint64_t", 0x83e),
    ]),
    (Class::Float, &[
        ("float", 0x40a), ("double", 0x80b), ("short_float", 0x246),
        ("real", 0x41c), ("dblprec", 0x81f), ("real2", 0x226), ("real4", 0x427), ("real8", 0x829),
    ]),
    (Class::BrainFloat, &[("bfloat16", 0x24c)]),
    (Class::Complex, &[
        ("c_float_complex", 0x840), ("c_double_complex", 0x1041), ("cxx_cplex", 0x834), ("cxx_dblcplex", 0x1035),
        ("cplex", 0x81e), ("dblcplex", 0x1022), ("complex8", 0x828), ("complex16", 0x102a),
    ]),
    (Class::Bool, &[("c_bool", 0x13f), ("cxx_bool", 0x133)]),
    (Class::Byte, &[("byte", 0x10d)]),
    // The standard has no arithmetic for it, but the libraries do, and it is the OSU benchmarks' default.
    (if c_char::MIN == 0 { Class::Unsigned } else { Class::Signed }, &[("char", 0x101)]),
    (Class::Other, &[("packed", 0x10f), ("character", 0x11a), ("logical", 0x41d)]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operation {
    Arithmetic(Op),
    Bitwise(Op),
    Logical(Op),
}

/// In the order of their numbers in MPICH.
const OPERATIONS: [(&str, Operation); 10] = [
    ("op_max", Operation::Arithmetic(Op::Max)),
    ("op_min", Operation::Arithmetic(Op::Min)),
    ("op_sum", Operation::Arithmetic(Op::Sum)),
    ("op_prod", Operation::Arithmetic(Op::Product)),
    ("op_land", Operation::Logical(Op::And)),
    ("op_band", Operation::Bitwise(Op::And)),
    ("op_lor", Operation::Logical(Op::Or)),
    ("op_bor", Operation::Bitwise(Op::Or)),
    ("op_lxor", Operation::Logical(Op::Xor)),
    ("op_bxor", Operation::Bitwise(Op::Xor)),
];

struct Predefined {
    /// A size is asked for only once the program has used the type, since an optional one may be invalid.
    types: FxHashMap<Handle, (Class, OnceLock<Option<usize>>)>,
    operations: Vec<(Handle, Operation)>,
}

#[inline]
fn predefined(mpi: &Library) -> &'static Predefined {
    static PREDEFINED: OnceLock<Predefined> = OnceLock::new();
    PREDEFINED.get_or_init(|| {
        let types = NAMED.iter().flat_map(|&(class, names)| {
            let handles =
                names.iter().filter_map(|&(name, low)| mpi.constant((name, 0x4c00_0000 | low)));
            handles.map(move |handle| (handle, (class, OnceLock::new())))
        });
        let operations = OPERATIONS.into_iter().zip(0x5800_0001..);
        let operations =
            operations.filter_map(|((name, it), number)| Some((mpi.constant((name, number))?, it)));
        Predefined { types: types.collect(), operations: operations.collect() }
    })
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Datatype {
    pub(super) handle: Handle,
    /// The bytes of data in an item.
    pub(super) size: usize,
    /// From one item to the next.
    pub(super) extent: isize,
    /// Its items lie in memory as they would in a message.
    pub(super) is_dense: bool,
    class: Class,
}

impl Datatype {
    /// For a buffer with no items, whose type is not looked at.
    pub(super) fn unused(mpi: &Library) -> Self {
        Self { handle: mpi.byte, size: 0, extent: 0, is_dense: true, class: Class::Other }
    }

    /// # Safety
    /// MPI's terms.
    #[inline]
    pub(super) unsafe fn of(mpi: &Library, handle: Handle, comm: Handle) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::named(mpi, handle).or_else(|| Self::derived(mpi, handle, comm)) }
    }

    #[inline]
    pub(super) fn named(mpi: &Library, handle: Handle) -> Option<Self> {
        let (class, size) = predefined(mpi).types.get(&handle)?;
        // SAFETY: the handle is the library's own.
        let size = (*size.get_or_init(|| unsafe { size_of_item(mpi, handle) }))?;
        Some(Self { handle, size, extent: size as isize, is_dense: true, class: *class })
    }

    /// Nothing is remembered, since the handle may be freed and mean another type in the next call.
    ///
    /// # Safety
    /// MPI's terms.
    #[inline(never)]
    unsafe fn derived(mpi: &Library, handle: Handle, comm: Handle) -> Option<Self> {
        mpi.is_some(handle).then_some(())?;
        let (mut lower, mut extent) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            let size = size_of_item(mpi, handle)?;
            check((mpi.Type_get_extent_x)(handle, &raw mut lower, &raw mut extent)).ok()?;
            let is_full =
                (lower, extent) == (0, size as isize) && (1..=LONGEST_TRIED).contains(&size);
            let is_dense = size == 0 || (is_full && is_in_order(mpi, handle, size, comm));
            Some(Self { handle, size, extent, is_dense, class: Class::Other })
        }
    }

    /// `None` for what the library has to do: a user's operation, one on pairs, or one that is not allowed.
    #[inline]
    pub(super) fn kernel(self, mpi: &Library, op: Handle) -> Option<Kernel<'static>> {
        use {Class::*, Operation::*};
        let &(_, operation) =
            predefined(mpi).operations.iter().find(|(handle, _)| *handle == op)?;
        let builtin = match (self.class, operation, self.size) {
            (Signed | Unsigned | Bool, Logical(op), 1) => return logical::<u8>(op),
            (Signed | Unsigned, Logical(op), 2) => return logical::<u16>(op),
            (Signed | Unsigned, Logical(op), 4) => return logical::<u32>(op),
            (Signed | Unsigned, Logical(op), 8) => return logical::<u64>(op),
            (Signed, _, 1) => Kernel::builtin::<i8>,
            (Signed, _, 2) => Kernel::builtin::<i16>,
            (Signed, _, 4) => Kernel::builtin::<i32>,
            (Signed, _, 8) => Kernel::builtin::<i64>,
            (Unsigned, _, 1) | (Byte, Bitwise(_), 1) => Kernel::builtin::<u8>,
            (Unsigned, _, 2) => Kernel::builtin::<u16>,
            (Unsigned, _, 4) => Kernel::builtin::<u32>,
            (Unsigned, _, 8) => Kernel::builtin::<u64>,
            (Float, _, 2) => Kernel::builtin::<f16>,
            (BrainFloat, _, 2) => Kernel::builtin::<bf16>,
            (Float, _, 4) | (Complex, Arithmetic(Op::Sum), 8) => Kernel::builtin::<f32>,
            (Float, _, 8) | (Complex, Arithmetic(Op::Sum), 16) => Kernel::builtin::<f64>,
            _ => return None,
        };
        let (Arithmetic(op) | Bitwise(op) | Logical(op)) = operation;
        builtin(op).ok()
    }
}

fn logical<T: Number + From<bool> + PartialEq>(op: Op) -> Option<Kernel<'static>> {
    fn is<T: Number + PartialEq>(item: T) -> bool {
        item != T::zeroed()
    }
    match op {
        Op::And => Combine::kernel(&|a: T, b: T| T::from(is(a) & is(b))),
        Op::Or => Combine::kernel(&|a: T, b: T| T::from(is(a) | is(b))),
        _ => Combine::kernel(&|a: T, b: T| T::from(is(a) ^ is(b))),
    }
    .ok()
}

/// # Safety
/// MPI's terms.
unsafe fn size_of_item(mpi: &Library, handle: Handle) -> Option<usize> {
    // SAFETY: the caller's promise.
    ask(|size| unsafe { (mpi.Type_size_x)(handle, size) }).ok()?.try_into().ok()
}

/// A type as long as its extent may still have its fields in another order, or outside that extent. So this packs an
/// item whose bytes tell their places, and sees whether each has stayed in its own.
///
/// # Safety
/// MPI's terms.
unsafe fn is_in_order(mpi: &Library, handle: Handle, size: usize, comm: Handle) -> bool {
    static PLACES: OnceLock<[Vec<u8>; 2]> = OnceLock::new();
    let places = PLACES.get_or_init(|| {
        [0, 8].map(|shift| (0..LONGEST_TRIED).map(|at| (at >> shift) as u8).collect())
    });
    let (mut lower, mut extent, mut packed) = (0, 0, vec![0; size]);
    // SAFETY: the caller's promise. An item is packed only if all its bytes lie within the places.
    unsafe {
        (mpi.Type_get_true_extent_x)(handle, &raw mut lower, &raw mut extent) == 0
            && (lower, extent) == (0, size as isize)
            && places.iter().take(size.div_ceil(256)).all(|places| {
                (mpi.Pack)(
                    places.as_ptr(),
                    1,
                    handle,
                    packed.as_mut_ptr(),
                    size as i32,
                    &mut 0,
                    comm,
                ) == 0
                    && packed == places[..size]
            })
    }
}
