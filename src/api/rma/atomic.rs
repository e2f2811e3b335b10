//! Atomic changes to one word of a window.

use crate::protocol::rma::{Operator, Update, Width};

/// An atomic change to a word, which must be aligned to its size. All of a window's atomics are
/// atomic with respect to each other, whoever does them and from however far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<T> {
    /// Adds, and wraps around.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Stores the value.
    Swap(T),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: T,
        /// What it then becomes.
        new: T,
    },
}

/// What a put does once its bytes are in place: an atomic at this offset of the same window.
pub type Signal = (usize, Atomic<u64>);

/// `u32` or `u64`.
pub trait Word: Copy + Into<u64> + sealed::Narrow {}

impl Word for u32 {}
impl Word for u64 {}

pub(super) mod sealed {
    pub trait Narrow {
        fn narrow(value: u64) -> Self;
    }

    impl Narrow for u32 {
        #[inline(always)]
        fn narrow(value: u64) -> Self {
            value as u32
        }
    }

    impl Narrow for u64 {
        #[inline(always)]
        fn narrow(value: u64) -> Self {
            value
        }
    }
}

#[inline(always)]
pub(super) fn width<T: Word>() -> Width {
    if size_of::<T>() == 4 { Width::Four } else { Width::Eight }
}

impl<T: Word> Atomic<T> {
    #[inline(always)]
    pub(crate) fn update(self) -> Update {
        let (operator, operand, expected) = match self {
            Self::Add(value) => (Operator::Add, value, 0),
            Self::And(value) => (Operator::And, value, 0),
            Self::Or(value) => (Operator::Or, value, 0),
            Self::Xor(value) => (Operator::Xor, value, 0),
            Self::Swap(value) => (Operator::Swap, value, 0),
            Self::CompareSwap { expected, new } => (Operator::CompareSwap, new, expected.into()),
        };
        Update { operator, width: width::<T>(), operand: operand.into(), expected }
    }
}
