//! What a sender writes on a message, and what a receiver asks for.

use crate::{
    engine::{Engine, Memory, Posted, Refusal},
    protocol::{Arrival, Label, Pattern, Serial, Source},
    status::{Endpoint, Status},
};

/// A message's tag, and the rarer things that go with it. A bare `u64` is a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Envelope {
    pub(crate) label: Label,
    pub(crate) synchronous: bool,
}

impl Envelope {
    /// In context 0, with data 0.
    #[inline]
    pub fn new(tag: u64) -> Self {
        Self { label: Label { tag, ..Label::default() }, synchronous: false }
    }

    /// Only receives in the same context match, so libraries that share a worker can keep apart.
    #[inline]
    pub fn context(mut self, context: u32) -> Self {
        self.label.context = context.into();
        self
    }

    /// Immediate data: it arrives in [`Status::data`], and takes no part in matching.
    #[inline]
    pub fn data(mut self, data: u64) -> Self {
        self.label.data = data;
        self
    }

    /// The send finishes only once a receive has matched it.
    #[inline]
    pub fn synchronous(mut self) -> Self {
        self.synchronous = true;
        self
    }

    #[inline(always)]
    pub(crate) fn post(
        self,
        engine: &mut Engine,
        to: Endpoint,
        memory: Memory,
    ) -> Result<Posted, Refusal> {
        engine.prepare_send();
        engine.send(engine.peer(to)?, self.label, self.synchronous, memory)
    }
}

impl From<u64> for Envelope {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}

/// Which messages a receive accepts.
///
/// Where a filter is wanted, a `u64` means that tag from anyone, an [`Endpoint`] means any tag from
/// that peer, and `(endpoint, tag)` means both. A [`Claimed`] means that one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) source: Option<Endpoint>,
    pub(crate) context: u32,
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    /// A claimed message, and the worker that holds it. It overrides the rest.
    pub(crate) claimed: Option<(Serial, u32)>,
}

impl Filter {
    /// Any tag from any source, in context 0.
    #[inline]
    pub fn any() -> Self {
        Self { source: None, context: 0, tag: 0, mask: 0, claimed: None }
    }

    /// Only from this peer. The receive then fails if the peer is lost.
    #[inline]
    pub fn source(self, source: Endpoint) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Only this tag.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        self.masked(tag, u64::MAX)
    }

    /// Only tags that agree with `tag` in the bits that are set in `mask`.
    #[inline]
    pub fn masked(self, tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask, ..self }
    }

    /// In this context instead of 0.
    #[inline]
    pub fn context(self, context: u32) -> Self {
        Self { context, ..self }
    }

    #[inline(always)]
    pub(crate) fn post(self, engine: &mut Engine, memory: Memory) -> Result<Posted, Refusal> {
        match self.claimed {
            None => engine.receive(self.pattern(engine)?, memory),
            Some((serial, owner)) if owner == engine.id() => {
                engine.receive_stored(serial, memory).map(Posted::Pending)
            }
            Some(_) => Err(Refusal::StaleClaim),
        }
    }

    /// The stored message that it accepts.
    pub(super) fn probe(self, engine: &mut Engine) -> Result<Option<(Serial, Arrival)>, Refusal> {
        match self.claimed {
            None => Ok(engine.seek(&self.pattern(engine)?)),
            Some(claim) => Ok(Some((claim.0, claimed(engine, claim)?))),
        }
    }

    #[inline(always)]
    pub(crate) fn pattern(self, engine: &Engine) -> Result<Pattern, Refusal> {
        let Self { source, context, tag, mask, .. } = self;
        let source = source.map_or(Ok(Source::ANY), |it| engine.peer(it).map(Source::from))?;
        Ok(Pattern { source, context: context.into(), tag, mask })
    }
}

pub(super) fn claimed(
    engine: &mut Engine,
    (serial, owner): (Serial, u32),
) -> Result<Arrival, Refusal> {
    if owner == engine.id() { engine.stored(serial) } else { Err(Refusal::StaleClaim) }
}

impl From<u64> for Filter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::any().tag(tag)
    }
}

impl From<Endpoint> for Filter {
    #[inline]
    fn from(source: Endpoint) -> Self {
        Self::any().source(source)
    }
}

impl From<(Endpoint, u64)> for Filter {
    #[inline]
    fn from((source, tag): (Endpoint, u64)) -> Self {
        Self::any().source(source).tag(tag)
    }
}

impl From<Claimed> for Filter {
    fn from(Claimed { serial, status }: Claimed) -> Self {
        Self { claimed: Some((serial, status.source.owner)), ..Self::any() }
    }
}

/// A message that no other receive can match. Pass it as the filter of any kind of receive.
#[derive(Debug)]
#[must_use = "the worker keeps the message, and its sender may wait, until it is received"]
pub struct Claimed {
    pub(crate) serial: Serial,
    pub(super) status: Status,
}

impl Claimed {
    /// Describes the message.
    pub fn status(&self) -> Status {
        self.status
    }
}
