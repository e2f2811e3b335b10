//! Who takes part in a collective, and where each of them is.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::layout::Layout;
use crate::{
    Address, Endpoint, Error, Result, Worker,
    engine::{Engine, Refusal},
    numa::Place,
    protocol::PeerId,
};

pub(super) const MOST_RANKS: usize = 1 << 24;
/// So many ranks can run on one core at once.
pub(crate) const THREADS_IN_CORE: usize = 2;

/// Some workers in rank order, as one of them knows them. Its methods are the collectives.
///
/// Every member makes its own, from the same list. That sends nothing and connects nobody. Values
/// made from the same list are the same group.
///
/// ```
/// use nearwire::{Job, Op};
///
/// let mut job = Job::from_env()?;
/// let world = job.world()?;
/// let mut sum = [0.0];
/// world.allreduce(&mut job, &[1.5], &mut sum, Op::Sum)?;
/// assert_eq!(sum, [1.5 * world.size() as f64]);
/// # Ok::<(), nearwire::Error>(())
/// ```
///
/// All ranks make the same calls in the same order, with the same root and matching lengths. A call
/// blocks until this rank's part is done, unless its name has `start_`. Its messages never match the
/// program's own receives.
///
/// # Errors
/// [`Error::Peer`] names a rank that was lost, and [`Error::Misuse`] says that the ranks' calls
/// disagree. Either ends the group: this and every later call fails on each rank that would
/// otherwise wait, and the output has no meaning. Survivors can go on in a
/// [`subgroup`](Self::subgroup), or [in another context](Self::with_context).
///
/// Arguments that make no sense by themselves are refused before anything is sent, and the call may
/// be made again. Those that only the root gives end the group, since the others have begun.
#[derive(Clone, Debug)]
pub struct Group {
    members: Arc<[Member]>,
    rank: usize,
    /// A digest of the list, so the same on every rank.
    pub(super) id: u64,
    /// A digest of the places, on which the ranks must agree too.
    pub(super) shape: u64,
    pub(super) layout: Arc<Layout>,
    /// The ranks are on one host, and oversubscribe its cores.
    pub(crate) is_crowded: bool,
}

#[derive(Clone, Debug)]
struct Member {
    address: Address,
    endpoint: Endpoint,
    place: Place,
}

impl Group {
    /// The workers at `addresses`, of which `worker` is one. Their sockets count as unknown.
    pub fn new(worker: &mut Worker, addresses: &[Address]) -> Result<Self> {
        let members = addresses.iter().map(|address| (address.clone(), Place::default()));
        Self::with_places(worker, members)
    }

    /// The same, with each worker's [place](crate::numa::Topology::here) in its host, so that data
    /// crosses between sockets only once.
    pub fn with_places(
        worker: &mut Worker,
        members: impl IntoIterator<Item = (Address, Place)>,
    ) -> Result<Self> {
        let members = members.into_iter().map(|(address, place)| {
            Ok(Member { endpoint: worker.connect(&address)?, address, place })
        });
        let members = members.collect::<Result<Vec<_>>>()?;
        if members.len() > MOST_RANKS {
            return Err(Error::Misuse("a group has at most 16,777,216 ranks; split it"));
        }
        if !members.iter().map(|member| member.endpoint).all_unique() {
            return Err(Error::Misuse("a worker is in the group twice; list each once"));
        }
        let own = worker.connect(&worker.address())?;
        let rank = members
            .iter()
            .position(|member| member.endpoint == own)
            .ok_or(Error::Misuse("this worker is not in the group; only members make one"))?;
        let id = digest(members.iter().map(|member| member.address.worker));
        let layout = Layout::new(members.iter().map(|it| (&it.address, it.place.socket)), rank);
        let cores: Option<FxHashSet<_>> = members.iter().map(|it| it.place.core).collect();
        let is_crowded = !layout.spans_hosts
            && cores.is_some_and(|cores| members.len() > THREADS_IN_CORE * cores.len());
        let sockets = members.iter().map(|it| it.place.socket.map_or(u64::MAX, u64::from));
        let shape = digest(sockets.chain([is_crowded.into()]));
        Ok(Self { members: members.into(), rank, id, shape, layout: layout.into(), is_crowded })
    }

    /// A group of the same ranks, whose calls and failures are apart from this one's. Give each
    /// library its own `context`, or start afresh with a new one after a disagreement.
    pub fn with_context(&self, context: u32) -> Self {
        Self { id: digest([self.id, context.into()]), ..self.clone() }
    }

    /// The group of these `ranks`, numbered in the order given. Only they call this, on the same group.
    ///
    /// It works after a failure too, so survivors can go on without the dead.
    pub fn subgroup(&self, worker: &mut Worker, ranks: &[usize]) -> Result<Self> {
        let members = ranks.iter().map(|&rank| {
            self.members.get(rank).map(|member| (member.address.clone(), member.place))
        });
        let members: Option<Vec<_>> = members.collect();
        let group = Self::with_places(worker, members.ok_or(Refusal::NoSuchRank)?)?;
        Ok(Self { id: digest([self.id, group.id]), ..group })
    }

    /// This worker's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The endpoint of a rank, which may be this one.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        Ok(self.members.get(rank).ok_or(Refusal::NoSuchRank)?.endpoint)
    }

    /// The rank behind an endpoint, such as the one that an error names, if it is a member.
    pub fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.members.iter().position(|member| member.endpoint == endpoint)
    }

    /// For a group that will make no more calls, under any value.
    pub(crate) fn forget(&self, engine: &mut Engine) {
        engine.groups.calls.remove(&self.id);
        engine.groups.endings.remove(&self.id);
    }

    #[inline]
    pub(super) fn check_root(&self, root: usize) -> Result<(), Refusal> {
        if root < self.size() { Ok(()) } else { Err(Refusal::NoSuchRank) }
    }

    /// Makes sure that the group was made with this engine's worker.
    #[inline]
    pub(super) fn check_owner(&self, engine: &Engine) -> Result<(), Refusal> {
        engine.peer(self.members[self.rank].endpoint).map(drop)
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> PeerId {
        PeerId(self.members[rank].endpoint.number)
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.layout.spans_hosts
    }

    /// Whether another rank shares memory with this one.
    pub(super) fn is_beside(&self, rank: usize) -> bool {
        self.members[self.rank].address.is_beside(&self.members[rank].address)
    }

    /// The other ranks, cyclically from the next one, so that no two ranks start with the same.
    #[inline]
    pub(crate) fn others(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }
}

/// A hash that is the same in every build.
#[inline]
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    words.into_iter().fold(ODD, |sum, word| {
        let product = u128::from(sum ^ word) * u128::from(ODD);
        product as u64 ^ (product >> 64) as u64
    })
}
