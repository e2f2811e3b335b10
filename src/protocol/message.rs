//! The protocol's words for peers, operations and messages.

/// A peer's number in this worker: its place in the tables, and above that, how many have had the place
/// before. Numbers are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PeerId(pub(crate) u32);

impl PeerId {
    /// The worker itself.
    pub(crate) const OWN: Self = Self(0);
    /// What a free place holds. The last place is never used, so no peer has it.
    pub(crate) const NONE: Self = Self(Self::PLACES - 1);
    const PLACES: u32 = 1 << 20;

    /// `None` if there is no such place.
    pub(crate) fn first_at(index: usize) -> Option<Self> {
        (index < Self::NONE.index()).then_some(Self(index as u32))
    }

    /// The next to have this one's place. `None` once that has had all its numbers.
    pub(crate) fn successor(self) -> Option<Self> {
        self.0.checked_add(Self::PLACES).map(Self)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        (self.0 % Self::PLACES) as usize
    }
}

/// An unfinished send or receive, and so its buffer. Numbers are small, and reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OpId(pub(crate) u32);

impl OpId {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A send, as frames name it. It is the sender's [`OpId`], and a bit that asks for a receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(pub(crate) u32);

impl Ticket {
    const RECEIPT: u32 = 1 << 31;

    pub(super) fn new(op: OpId, wants_receipt: bool) -> Self {
        Self(op.0 | if wants_receipt { Self::RECEIPT } else { 0 })
    }

    pub(crate) fn op(self) -> OpId {
        OpId(self.0 & !Self::RECEIPT)
    }

    /// The receiver is to say `Done` once the last byte has come through the lane, matched or not.
    pub(super) fn wants_receipt(self) -> bool {
        self.0 & Self::RECEIPT != 0
    }
}

/// What a sender writes on a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    /// The user's 32 bits, and above them the [`Channel`](super::Channel). It has 56 in all.
    pub(crate) context: u64,
    pub(crate) tag: u64,
    /// Handed to the receiver, and not matched.
    pub(crate) data: u64,
}

/// A message, less its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arrival {
    pub(crate) source: PeerId,
    pub(crate) label: Label,
    pub(crate) len: usize,
}

/// One peer, or any. An `Option` would be written in halves and read whole, which stalls the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Source(u32);

impl Source {
    pub(crate) const ANY: Self = Self(u32::MAX);

    #[inline(always)]
    pub(crate) fn peer(self) -> Option<PeerId> {
        (self != Self::ANY).then_some(PeerId(self.0))
    }
}

impl Default for Source {
    fn default() -> Self {
        Self::ANY
    }
}

impl From<PeerId> for Source {
    #[inline(always)]
    fn from(peer: PeerId) -> Self {
        Self(peer.0)
    }
}

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub(crate) source: Source,
    pub(crate) context: u64,
    /// Has no bits outside the mask.
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl Pattern {
    #[inline]
    pub(crate) fn accepts(&self, message: &Arrival) -> bool {
        message.label.tag & self.mask == self.tag
            && message.label.context == self.context
            && (self.source == Source::ANY || self.source == message.source.into())
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        Shape { mask: self.mask, directed: self.source != Source::ANY }
    }
}

/// What a pattern looks at. Of all the patterns of one shape, exactly one accepts a given message,
/// so matching is a lookup for each shape in use. Programs use few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    mask: u64,
    directed: bool,
}

impl Shape {
    #[inline]
    pub(super) fn pattern_for(self, message: &Arrival) -> Pattern {
        Pattern {
            source: if self.directed { message.source.into() } else { Source::ANY },
            context: message.label.context,
            tag: message.label.tag & self.mask,
            mask: self.mask,
        }
    }
}

/// The ways in which a peer may reach a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Region {
    /// In the owner's address space.
    pub(crate) address: Option<u64>,
    /// In the owner's shared heap.
    pub(crate) heap_offset: Option<u64>,
}

impl Region {
    /// For memory that is not contiguous. Only the lane can carry it.
    pub(crate) const PACKED: Self = Self { address: Some(0), heap_offset: None };

    pub(crate) fn kind(&self) -> BufferKind {
        if self.heap_offset.is_some() { BufferKind::Heap } else { BufferKind::Private }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BufferKind {
    Private,
    Heap,
}

/// Messages that share a route: one kind of send buffer, and lengths within a factor of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    pub(crate) kind: BufferKind,
    /// The class holds lengths up to two to this power.
    power: u32,
}

impl Class {
    pub(crate) fn of(len: usize, kind: BufferKind) -> Self {
        Self { kind, power: usize::BITS - len.saturating_sub(1).leading_zeros() }
    }

    pub(crate) fn longest(self) -> usize {
        1 << self.power
    }
}

/// Messages up to this length are eager, whatever the receiver advises.
pub(crate) const EAGER_FLOOR: usize = 8 << 10;
/// No advice makes a longer message eager.
pub(crate) const EAGER_CEILING: usize = 256 << 10;

/// The classes above the floor that a receiver wants to be sent eagerly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Advice(pub(super) u64);

impl Advice {
    pub(crate) fn with(self, class: Class, eager: bool) -> Self {
        let bit = Self::bit(class);
        Self(if eager { self.0 | bit } else { self.0 & !bit })
    }

    pub(super) fn is_eager(self, class: Class) -> bool {
        self.0 & Self::bit(class) != 0
    }

    /// Zero for a class that is beyond advice.
    fn bit(class: Class) -> u64 {
        let advisable = (EAGER_FLOOR + 1..=EAGER_CEILING).contains(&class.longest());
        if advisable { 1 << (2 * class.power + class.kind as u32) } else { 0 }
    }
}
