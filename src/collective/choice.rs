//! Which algorithm a collective gets, and the direct ones. The choice rests only on what all ranks agree on.
#![allow(unsafe_code)]

use super::{
    Group, Result,
    arguments::{Collective, Kind},
    blocks::Blocks,
    call::Call,
    long, short,
    span::{Source, Target},
};
use crate::{engine::Turn, protocol::EAGER_FLOOR};

/// With more ranks than this, blocks of up to `SHORT_BLOCK` bytes travel in bundles.
const FEW_RANKS: usize = 8;
const SHORT_BLOCK: usize = 1 << 10;

/// One rank's part in a collective, as a task.
///
/// # Safety
/// It is [resumed](crate::engine::Engine::resume) by the group's engine, and once it has begun, until it ends or
/// that engine shuts down. No other task of the group is under way.
#[inline(always)]
pub(crate) async unsafe fn perform(group: &Group, collective: &Collective<'_>) -> Result<()> {
    // SAFETY: the caller's promise, and a call waits for nothing but its turns.
    let call = &mut Call::begin(unsafe { Turn::first() }.await, group, collective);
    let result = async {
        call.receive_notices()?;
        collective.flaw.map_or(Ok(()), |flaw| Err(crate::Error::from(flaw)))?;
        match collective.kind {
            _ if group.size() == 1 => call.output.fill(call.input),
            Kind::Barrier | Kind::Allreduce => allreduce(call).await?,
            Kind::Bcast => bcast(call, collective.root).await?,
            Kind::Scatter => scatter(call).await?,
            Kind::Gather => gather(call).await?,
            Kind::Allgather => allgather(call).await?,
            Kind::Alltoall => alltoall(call).await?,
            Kind::Reduce if call.input.len() <= EAGER_FLOOR => short::reduce(call).await?,
            Kind::Reduce => long::reduce(call).await?,
            Kind::ReduceScatter => reduce_scatter(call).await?,
        }
        call.finish_all().await
    };
    let result = match result.await {
        Ok(()) => Ok(()),
        Err(error) => Err(Box::pin(call.fail(*error)).await.into()),
    };
    call.end();
    result
}

fn is_bundled(group: &Group, block: Option<usize>) -> bool {
    group.size() > FEW_RANKS && block.is_some_and(|len| len <= SHORT_BLOCK)
}

/// The call's input must be its output.
#[inline(always)]
async fn bcast(call: &mut Call<'_>, root: usize) -> Result<()> {
    // With two ranks nothing is passed on, so there is nothing to overlap.
    if call.output.len() <= EAGER_FLOOR || call.group.size() <= 2 {
        short::bcast(call, root).await
    } else {
        long::bcast(call, root).await
    }
}

#[inline(always)]
async fn allreduce(call: &mut Call<'_>) -> Result<()> {
    if call.input.len() <= EAGER_FLOOR {
        short::allreduce(call).await
    } else {
        long::allreduce(call).await
    }
}

#[inline(always)]
async fn scatter(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, output, collective: Collective { root, blocks, .. }, .. } = *call;
    if is_bundled(group, blocks.each()) {
        return short::scatter(call, *root).await;
    } else if group.rank() != *root {
        return call.fill(*root, output).await;
    }
    call.register(input, Target::empty());
    group.others().for_each(|rank| _ = call.send(rank, 0, input.part(blocks.of(rank))));
    call.copy(output, input.part(blocks.of(*root))).await;
    Ok(())
}

#[inline(always)]
async fn gather(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, collective: Collective { root, blocks, .. }, .. } = *call;
    if is_bundled(group, blocks.each()) {
        short::gather(call, *root, blocks).await
    } else if group.rank() == *root {
        exchange(call, |_| None, input).await
    } else {
        call.send(*root, 0, input);
        Ok(())
    }
}

#[inline(always)]
async fn allgather(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, collective: Collective { blocks, .. }, .. } = *call;
    let total = blocks.total(group.size());
    let is_short = total <= SHORT_BLOCK * group.size();
    if is_short && group.size() > FEW_RANKS {
        allgather_in_bundles(call, total).await
    } else if is_short || group.size() <= 2 {
        exchange(call, |_| Some(input), input).await
    } else {
        long::by_blocks(call).await
    }
}

async fn allgather_in_bundles(call: &mut Call<'_>, total: usize) -> Result<()> {
    let Call { group, output, collective: Collective { blocks, .. }, .. } = *call;
    let bundle = call.scratch(total)?;
    let bundled = Blocks::back_to_back((0..group.size()).map(|rank| blocks.of(rank).len()));
    call.output = bundle;
    short::gather(call, 0, &bundled).await?;
    call.input = bundle.source();
    bcast(call, 0).await?;
    // The input may be one of the blocks, but the gather has copied it.
    for rank in 0..group.size() {
        output.part(blocks.of(rank)).fill(bundle.source().part(bundled.of(rank)));
    }
    Ok(())
}

#[inline(always)]
async fn alltoall(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, collective: Collective { blocks, outgoing, .. }, .. } = *call;
    // Bundles carry each block several times, so they pay only for shorter ones.
    if is_bundled(group, blocks.each().map(|len| len.saturating_mul(4))) {
        return short::alltoall(call).await;
    }
    call.register(input, call.output);
    let block = |rank| input.part(outgoing.of(rank));
    exchange(call, |rank| Some(block(rank)), block(group.rank())).await
}

async fn reduce_scatter(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, output, collective: Collective { blocks, .. }, .. } = *call;
    if input.len() > EAGER_FLOOR.max(SHORT_BLOCK * group.size()) {
        return long::by_blocks(call).await;
    } else if group.size() > FEW_RANKS && input.len() > SHORT_BLOCK {
        return short::reduce_scatter(call, blocks).await;
    }
    call.output = call.scratch(input.len())?;
    allreduce(call).await?;
    output.fill(call.output.source().part(blocks.of(group.rank())));
    Ok(())
}

/// Sends each other rank its `outgoing` block, if it has one, and receives one from each, all at
/// once. Every link is then busy until its last byte, and this rank's `own` block is copied meanwhile.
#[inline(always)]
async fn exchange<'c>(
    call: &mut Call<'c>,
    outgoing: impl Fn(usize) -> Option<Source<'c>>,
    own: Source<'c>,
) -> Result<()> {
    let Call { group, output, collective: Collective { blocks, .. }, .. } = *call;
    // A short message is best taken from its lane. A long one's receive has to be there first.
    let is_short = output.len() <= EAGER_FLOOR;
    let room = |rank| output.part(blocks.of(rank));
    if !is_short {
        call.register(Target::empty().source(), output);
        group.others().rev().for_each(|rank| _ = call.receive(rank, 0, room(rank)));
    }
    for (rank, block) in group.others().filter_map(|rank| Some((rank, outgoing(rank)?))) {
        call.send(rank, 0, block);
    }
    call.copy(room(group.rank()), own).await;
    if is_short {
        for rank in group.others().rev() {
            call.fill(rank, room(rank)).await?;
        }
    }
    Ok(())
}
