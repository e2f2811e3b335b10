//! What a worker tells its user about peers and messages.

/// A peer, as one worker knows it. Other workers refuse it.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Debug, derive_more::Display,
)]
#[debug("Endpoint({number})")]
#[display("peer {number}")]
pub struct Endpoint {
    /// Tells the workers of this process apart.
    pub(crate) owner: u32,
    pub(crate) number: u32,
}

/// Describes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Who sent it. It can be sent to, even if it was never passed to `connect`.
    pub source: Endpoint,
    /// The whole tag, whatever the mask.
    pub tag: u64,
    /// The context in which it was sent.
    pub context: u32,
    /// The sender's immediate data.
    pub data: u64,
    /// Its length in bytes.
    pub len: usize,
}
