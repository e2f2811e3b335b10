//! The names of the ways in which a large message can travel.

use std::fmt;

/// A way to move the bytes of a large message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mover {
    /// Two overlapped copies through the peer's ring. Always available.
    Ring,
    /// One plain copy, from a buffer of the library's shared heap.
    Mapped,
    /// One copy in the kernel (cross-memory attach). Needs ptrace permission.
    Cma,
}

impl Mover {
    /// Every mover.
    pub const ALL: &[Self] = &[Self::Ring, Self::Mapped, Self::Cma];

    /// The name that settings and reports use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Mapped => "mapped",
            Self::Cma => "cma",
        }
    }
}

impl fmt::Display for Mover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of movers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Movers(u8);

impl Movers {
    pub(crate) const ALL: Self = Self((1 << Mover::ALL.len()) - 1);

    pub(crate) fn contains(self, mover: Mover) -> bool {
        self.0 & (1 << mover as u8) != 0
    }

    pub(crate) fn without(self, mover: Mover) -> Self {
        Self(self.0 & !(1 << mover as u8))
    }
}

impl FromIterator<Mover> for Movers {
    fn from_iter<I: IntoIterator<Item = Mover>>(movers: I) -> Self {
        Self(movers.into_iter().fold(0, |set, mover| set | 1 << mover as u8))
    }
}
