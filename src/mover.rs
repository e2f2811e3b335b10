//! The names of the ways in which a large message can travel.

/// A way to move the bytes of a large message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Mover {
    /// Two overlapped copies through the peer's ring. Always available.
    Ring,
    /// One plain copy, from a buffer of the library's shared heap.
    Mapped,
    /// One copy in the kernel (cross-memory attach). Needs ptrace permission.
    Cma,
    /// One plain copy, from any buffer, with the xpmem kernel module. It is used only if it is asked
    /// for, because a sender that dies under the copy raises SIGBUS in the receiver.
    Xpmem,
    /// No copy by a CPU: the receiver's HCAs read the sender's buffer. Between two ranks of one
    /// machine this is HCA loopback.
    Rdma,
}

impl Mover {
    /// Every mover.
    pub const ALL: &[Self] = &[Self::Ring, Self::Mapped, Self::Cma, Self::Xpmem, Self::Rdma];

    /// The name that settings and reports use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Mapped => "mapped",
            Self::Cma => "cma",
            Self::Xpmem => "xpmem",
            Self::Rdma => "rdma",
        }
    }
}

/// One value for each mover, indexed by `mover as usize`.
pub(crate) type ByMover<T> = [T; Mover::ALL.len()];

/// A set of movers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Movers(u8);

impl Movers {
    /// All that need not be asked for.
    pub(crate) const AUTO: Self = Self(((1 << Mover::ALL.len()) - 1) & !(1 << Mover::Xpmem as u8));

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
