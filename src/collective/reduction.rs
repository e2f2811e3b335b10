//! The arithmetic of reductions.
#![allow(unsafe_code)]

use bytemuck::Pod;

use super::span::{Source, Target};
use crate::error::{Error, Result};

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
pub trait Reduction<T>: sealed::Reduction<T> {}

/// The primitive integers of up to 64 bits, `f32` and `f64`.
pub trait Number: Pod + sealed::Number {}

mod sealed {
    pub trait Reduction<T> {
        /// What ranks compare, to see that they agree. `None` if it makes no sense for `T`.
        fn code(&self) -> Option<u64>;
        fn apply(&self, operands: Operands);
    }

    pub trait Number {
        /// Tells apart the types of one size.
        const FAMILY: u64;
        fn apply(op: super::Op, operands: Operands);
    }

    /// Three valid ranges of `len` bytes. An input is either the output, or apart from it.
    pub struct Operands {
        pub(super) out: *mut u8,
        pub(super) left: *const u8,
        pub(super) right: *const u8,
        pub(super) len: usize,
    }
}

use sealed::Operands;

/// A reduction with its type erased, so that there is one copy of each algorithm.
#[derive(Clone, Copy)]
pub(super) struct Kernel<'a> {
    apply: &'a dyn Fn(Operands),
    /// The size of an item, or 1 if it has none.
    pub(super) item: usize,
    pub(super) code: u64,
}

impl Kernel<'_> {
    /// Calls `body` with the kernel of `reduction`.
    #[inline]
    pub(super) fn with<T: Pod>(
        reduction: impl Reduction<T>,
        body: impl FnOnce(Kernel) -> Result<()>,
    ) -> Result<()> {
        let Some(code) = reduction.code() else {
            return Err(Error::Misuse("And, Or and Xor are for integers; use another operation"));
        };
        let (item, apply) = (size_of::<T>().max(1), &|operands| reduction.apply(operands));
        body(Kernel { apply, item, code: code | (item as u64) << 16 })
    }

    /// Sets each item of `out` to that of `left` combined with that of `right`.
    #[inline]
    pub(super) fn combine(self, out: Target, left: Source, right: Source) {
        assert!(left.len() == out.len() && right.len() == out.len());
        let (left, right) = (left.raw().cast(), right.raw().cast());
        (self.apply)(Operands { out: out.raw().cast(), left, right, len: out.len() });
    }
}

impl<T: Number> Reduction<T> for Op {}

impl<T: Number> sealed::Reduction<T> for Op {
    #[inline]
    fn code(&self) -> Option<u64> {
        let bitwise = matches!(self, Self::And | Self::Or | Self::Xor);
        (!bitwise || T::FAMILY != FLOAT).then_some(T::FAMILY << 8 | *self as u64)
    }

    fn apply(&self, operands: Operands) {
        T::apply(*self, operands);
    }
}

impl<T: Pod, F: Fn(T, T) -> T> Reduction<T> for F {}

impl<T: Pod, F: Fn(T, T) -> T> sealed::Reduction<T> for F {
    fn code(&self) -> Option<u64> {
        Some(0)
    }

    fn apply(&self, operands: Operands) {
        operands.each(self);
    }
}

const SIGNED: u64 = 1;
const UNSIGNED: u64 = 2;
const FLOAT: u64 = 3;

macro_rules! numbers {
    ($($family:ident: $($type:ty),*);+ => $table:tt) => {$($(numbers!($family, $type, $table);)*)+};
    ($family:ident, $type:ty, {$($op:pat => $function:expr,)*}) => {
        impl Number for $type {}

        impl sealed::Number for $type {
            const FAMILY: u64 = $family;

            #[inline]
            fn apply(op: Op, operands: Operands) {
                match op {$($op => operands.each::<Self>($function),)*}
            }
        }
    };
}

numbers!(SIGNED: i8, i16, i32, i64, isize; UNSIGNED: u8, u16, u32, u64, usize => {
    Op::Sum => Self::wrapping_add,
    Op::Product => Self::wrapping_mul,
    Op::Min => Self::min,
    Op::Max => Self::max,
    Op::And => |a, b| a & b,
    Op::Or => |a, b| a | b,
    Op::Xor => |a, b| a ^ b,
});
// Not `min` and `max`, which may give either zero for 0.0 and -0.0, and differ with the processor.
numbers!(FLOAT: f32, f64 => {
    Op::Sum => |a, b| a + b,
    Op::Product => |a, b| a * b,
    Op::Min => |a, b| if b < a || a.is_nan() { b } else { a },
    Op::Max => |a, b| if b > a || a.is_nan() { b } else { a },
    Op::And | Op::Or | Op::Xor => |_, _| unreachable!("it has no code, and so no kernel"),
});

impl Operands {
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
