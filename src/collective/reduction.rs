//! The arithmetic of reductions.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{
    Result,
    arguments::Collective,
    failure::ABORTED,
    span::{Source, Target},
};
use crate::engine::Refusal;

/// The usual ways to combine two [`Number`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Integers wrap around.
    Sum,
    /// Integers wrap around.
    Product,
    /// A NaN counts only if all are NaN.
    Min,
    /// A NaN counts only if all are NaN.
    Max,
    /// Bitwise, for integers.
    And,
    /// Bitwise, for integers.
    Or,
    /// Bitwise, for integers.
    Xor,
}

/// An [`Op`], or a closure `Fn(T, T) -> T` over any plain data.
///
/// A closure must be associative and commutative, since the order of the ranks in the sum follows
/// their places. The order is the same on every run with the same ranks, places and lengths.
#[allow(private_bounds)]
pub trait Reduction<T>: Combine<T> {}

/// The primitive integers of up to 64 bits, `f32` and `f64`, and [`half`]'s `f16` and `bf16`.
///
/// A sum or product that is not a number is always the same NaN. Each step of one in 16 bits is rounded to 16 bits.
#[allow(private_bounds)]
pub trait Number: Pod + Arithmetic {}

pub(crate) trait Combine<T> {
    fn kernel(&self) -> Result<Kernel<'_>, Refusal>;
}

pub(crate) trait Arithmetic {
    /// Tells apart the types of one size.
    const FAMILY: u64;
    fn function(op: Op) -> Option<fn(Operands)>;
}

/// Three valid ranges of `len` bytes. An input is either the output, or apart from it.
pub(crate) struct Operands {
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
}

/// A reduction with its type erased, so that there is one copy of each algorithm.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<'a> {
    function: Function<'a>,
    /// The size of an item, or 1 if it has none.
    pub(crate) item: usize,
    /// What ranks compare, to see that they agree.
    pub(super) code: u64,
}

#[derive(Clone, Copy)]
enum Function<'a> {
    Builtin(fn(Operands)),
    /// The user's, and what calls one of its type.
    Closure(*const (), unsafe fn(*const (), Operands), PhantomData<&'a ()>),
}

impl Kernel<'_> {
    /// For a collective that has no arithmetic.
    pub(crate) const NONE: Self = Self { function: Function::Builtin(drop), item: 1, code: 0 };

    #[inline]
    pub(crate) fn builtin<T: Number>(op: Op) -> Result<Self, Refusal> {
        let function = Function::Builtin(T::function(op).ok_or(Refusal::BitwiseFloats)?);
        let code = (size_of::<T>() as u64) << 16 | T::FAMILY << 8 | op as u64;
        Ok(Self { function, item: size_of::<T>(), code })
    }

    pub(super) fn is_foreign(self) -> bool {
        matches!(self.function, Function::Closure(..))
    }
}

impl Collective<'_> {
    /// Sets each item of `out` to that of `left` combined with that of `right`.
    #[inline(always)]
    pub(crate) fn combine(&self, out: Target, left: Source, right: Source) -> Result<()> {
        assert!(left.len() == out.len() && right.len() == out.len());
        let (left, right) = (left.raw().cast(), right.raw().cast());
        let operands = Operands { out: out.raw().cast(), left, right, len: out.len() };
        match self.kernel.function {
            Function::Builtin(function) => function(operands),
            Function::Closure(..) => {
                self.call_closure(operands).ok_or_else(|| Box::new(ABORTED))?
            }
        }
        Ok(())
    }

    /// A panic that unwound through the engine would shut it down.
    #[inline(never)]
    fn call_closure(&self, operands: Operands) -> Option<()> {
        let Function::Closure(closure, call, _) = self.kernel.function else { return None };
        // SAFETY: the two belong together, and the closure outlives the kernel.
        let called = catch_unwind(AssertUnwindSafe(|| unsafe { call(closure, operands) }));
        called.map_err(|panic| self.panic.set(Some(panic))).ok()
    }
}

impl<T: Number> Reduction<T> for Op {}

impl<T: Number> Combine<T> for Op {
    #[inline]
    fn kernel(&self) -> Result<Kernel<'_>, Refusal> {
        Kernel::builtin::<T>(*self)
    }
}

impl<T: Pod, F: Fn(T, T) -> T> Reduction<T> for F {}

impl<T: Pod, F: Fn(T, T) -> T> Combine<T> for F {
    fn kernel(&self) -> Result<Kernel<'_>, Refusal> {
        // SAFETY: it is only called with the pointer beside it.
        let call = |it: *const (), operands: Operands| operands.each(unsafe { &*it.cast::<F>() });
        let function = Function::Closure(std::ptr::from_ref(self).cast(), call, PhantomData);
        let item = size_of::<T>().max(1);
        Ok(Kernel { function, item, code: (item as u64) << 16 })
    }
}

const SIGNED: u64 = 1;
const UNSIGNED: u64 = 2;
const FLOAT: u64 = 3;
const BRAIN_FLOAT: u64 = 4;

/// Each type's family, and the method of [`Operands`] that runs the functions on it.
macro_rules! numbers {
    ($($family:ident $each:ident: $($type:ty),*);+ => $table:tt) => {
        $($(numbers!($family, $each, $type, $table);)*)+
    };
    ($family:ident, $each:ident, $type:ty, {$($op:pat => $function:expr,)*}) => {
        impl Number for $type {}

        impl Arithmetic for $type {
            const FAMILY: u64 = $family;

            #[inline]
            #[allow(unreachable_patterns)]
            fn function(op: Op) -> Option<fn(Operands)> {
                match op {
                    $($op => Some(|operands| operands.$each::<Self>($function)),)*
                    _ => None,
                }
            }
        }
    };
}

numbers!(SIGNED each: i8, i16, i32, i64, isize; UNSIGNED each: u8, u16, u32, u64, usize => {
    Op::Sum => Self::wrapping_add,
    Op::Product => Self::wrapping_mul,
    Op::Min => Self::min,
    Op::Max => Self::max,
    Op::And => |a, b| a & b,
    Op::Or => |a, b| a | b,
    Op::Xor => |a, b| a ^ b,
});
// Not `min` and `max`, which may give either zero for 0.0 and -0.0, and differ with the processor.
numbers!(FLOAT each: f32, f64; FLOAT each_as_f32: f16; BRAIN_FLOAT each_as_f32: bf16 => {
    Op::Sum => |a, b| (a + b).canonical(),
    Op::Product => |a, b| (a * b).canonical(),
    Op::Min => |a, b| if b < a || a.is_nan() { b } else { a },
    Op::Max => |a, b| if b > a || a.is_nan() { b } else { a },
});

/// Which NaN an instruction gives depends on the processor, and on the order in which the compiler has put its operands.
trait Canonical {
    fn canonical(self) -> Self;
}

impl Canonical for f32 {
    #[inline(always)]
    fn canonical(self) -> Self {
        if self.is_nan() { Self::from_bits(0x7fc0 << 16) } else { self }
    }
}

impl Canonical for f64 {
    #[inline(always)]
    fn canonical(self) -> Self {
        if self.is_nan() { Self::from_bits(0x7ff8 << 48) } else { self }
    }
}

impl Operands {
    /// Converts runs of items, which the processor can do several at a time. An `f32` has more than twice their
    /// digits, so rounding twice gives what rounding once would.
    fn each_as_f32<T: Pod>(self, function: impl Fn(f32, f32) -> f32)
    where
        [T]: HalfFloatSliceExt,
    {
        const RUN: usize = 256;
        let (mut narrow, mut wide) = ([T::zeroed(); RUN], [[0.0; RUN]; 2]);
        for start in (0..self.len).step_by(size_of_val(&narrow)) {
            let len = (self.len - start).min(size_of_val(&narrow));
            let narrow = &mut narrow[..len / size_of::<T>()];
            for (input, wide) in [self.left, self.right].into_iter().zip(&mut wide) {
                // SAFETY: the run lies within the input, and fits. Any bytes are a `T`.
                unsafe { input.add(start).copy_to(narrow.as_mut_ptr().cast(), len) };
                narrow.convert_to_f32_slice(&mut wide[..narrow.len()]);
            }
            let [left, right] = wide.each_mut().map(|it| &mut it[..narrow.len()]);
            left.iter_mut().zip(right).for_each(|(left, right)| *left = function(*left, *right));
            narrow.convert_from_f32_slice(left);
            // SAFETY: the run lies within the output.
            unsafe { self.out.add(start).copy_from(narrow.as_ptr().cast(), len) };
        }
    }

    #[inline]
    fn each<T: Pod>(self, function: impl Fn(T, T) -> T) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has just been asked.
            return unsafe { self.each_with_avx2(function) };
        }
        self.each_plainly(function);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn each_with_avx2<T: Pod>(self, function: impl Fn(T, T) -> T) {
        self.each_plainly(function);
    }

    #[inline(always)]
    fn each_plainly<T: Pod>(self, function: impl Fn(T, T) -> T) {
        let count = self.len.checked_div(size_of::<T>()).unwrap_or(0);
        let (out, left, right) = (self.out.cast::<T>(), self.left.cast(), self.right.cast());
        // SAFETY: all three hold `count` items, and any bytes are a `T`.
        let one = |at, left: *const T, right: *const T| unsafe {
            let value = function(left.add(at).read_unaligned(), right.add(at).read_unaligned());
            out.add(at).write_unaligned(value);
        };
        // The compiler vectorises a loop over its own output only if it can see that it is one.
        if left == out.cast_const() {
            (0..count).for_each(|at| one(at, out, right));
        } else {
            (0..count).for_each(|at| one(at, left, right));
        }
    }
}
