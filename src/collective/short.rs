//! Algorithms for short messages, whose steps grow as the logarithm of the number of ranks.

use super::{
    Group, Result,
    blocks::Blocks,
    call::Call,
    layout::{Shape, Tree, WIDEST_RADIX},
    span::{Source, Target},
};

/// A short send's overhead is far less than its latency, so trees are wide.
const SHAPE: Shape = Shape { radix: 4, relay: None };

#[inline(always)]
pub(super) async fn bcast(call: &mut Call<'_>, root: usize) -> Result<()> {
    if !call.group.layout.is_star(SHAPE.radix) {
        return bcast_down(call, &call.group.layout.tree(root, SHAPE)).await;
    } else if root != call.group.rank() {
        return call.fill(root, call.output).await;
    }
    call.group.others().for_each(|rank| _ = call.send(rank, 0, call.output.source()));
    Ok(())
}

#[inline(always)]
pub(super) async fn reduce(call: &mut Call<'_>) -> Result<()> {
    let tree = call.group.layout.tree(call.collective.root, SHAPE);
    let is_inner = tree.parent.is_some() && tree.children().len() != 0;
    let sum = if is_inner { call.scratch(call.input.len())? } else { call.output };
    reduce_up(call, &tree, sum).await.map(drop)
}

/// Sums each host, or each socket of the only host. Their first ranks then swap sums by recursive
/// doubling. Both of a pair put the lower one's on the left, so all get the same bits.
#[inline(always)]
pub(super) async fn allreduce(call: &mut Call<'_>) -> Result<()> {
    let Call { group: Group { layout, .. }, input, output, .. } = *call;
    if call.group.is_crowded {
        return allreduce_oversubscribed(call).await;
    }
    let tree = layout.inner_tree(SHAPE);
    let mut sum = reduce_up(call, &tree, output).await?;
    if tree.parent.is_some() {
        return bcast_down(call, &tree).await;
    }

    let (count, own) = layout.outermost();
    let paired = 1 << count.ilog2();
    if own >= paired {
        let proxy = layout.round_robin(own - paired);
        call.send(proxy, 0, sum);
        call.fill(proxy, output).await?;
        return bcast_down(call, &tree).await;
    }
    let incoming_sum = call.scratch(input.len())?;
    let unpaired = (own + paired < count).then(|| layout.round_robin(own + paired));
    if let Some(unpaired) = unpaired {
        call.fill(unpaired, incoming_sum).await?;
        call.combine(output, sum, incoming_sum.source())?;
        sum = output.source();
    }
    for other in (0..paired.ilog2()).map(|bit| own ^ 1 << bit) {
        let partner = layout.round_robin(other);
        let send = call.send(partner, 0, sum);
        let is_sent = call.is_over(send)?;
        call.fill(partner, incoming_sum).await?;
        // The sum must not change under the send, which may have been waiting for that receive.
        if !is_sent {
            call.finish(send).await?;
        }
        match own < other {
            true => call.combine(output, sum, incoming_sum.source())?,
            false => call.combine(output, incoming_sum.source(), sum)?,
        }
        sum = output.source();
    }
    unpaired.into_iter().for_each(|unpaired| _ = call.send(unpaired, 0, sum));
    bcast_down(call, &tree).await
}

/// With oversubscribed cores each step waits for a time slice, so the widest tree is fastest.
async fn allreduce_oversubscribed(call: &mut Call<'_>) -> Result<()> {
    let tree = call.group.layout.tree(0, Shape { radix: WIDEST_RADIX, relay: None });
    reduce_up(call, &tree, call.output).await?;
    bcast_down(call, &tree).await
}

/// Each rank holds sums for the ranks after it, round the circle. In each step it hands on the far
/// half, so that it sends every block once.
pub(super) async fn reduce_scatter(call: &mut Call<'_>, blocks: &Blocks) -> Result<()> {
    let Call { group, input, output, .. } = *call;
    let (own, ranks, len) = (group.rank(), group.size(), input.len());
    let start = blocks.of(own).start;
    let offset = |distance: usize| {
        (own + distance) / ranks * len + blocks.of((own + distance) % ranks).start - start
    };
    let (sums, incoming_sum) = (call.scratch(len)?, call.scratch(offset(ranks / 2))?);
    sums.part(0..len - start).fill(input.part(start..len));
    sums.part(len - start..len).fill(input.part(0..start));
    let mut held = ranks;
    while held > 1 {
        let kept = held.div_ceil(2);
        call.send((own + kept) % ranks, 0, sums.source().part(offset(kept)..offset(held)));
        let near = sums.part(0..offset(held - kept));
        let theirs = incoming_sum.part(0..near.len());
        call.fill((own + ranks - kept) % ranks, theirs).await?;
        call.combine(near, near.source(), theirs.source())?;
        held = kept;
    }
    output.fill(sums.source().part(0..output.len()));
    Ok(())
}

/// Sums the subtree, and sends that to the parent. Returns where it is: `sum`, or for a leaf, the input.
#[inline(always)]
async fn reduce_up<'c>(call: &mut Call<'c>, tree: &Tree, sum: Target<'c>) -> Result<Source<'c>> {
    let mut so_far = call.input;
    let incoming_sum = call.scratch(if tree.children().len() == 0 { 0 } else { so_far.len() })?;
    for child in tree.children().rev() {
        call.fill(child, incoming_sum).await?;
        call.combine(sum, so_far, incoming_sum.source())?;
        so_far = sum.source();
    }
    tree.parent.into_iter().for_each(|parent| _ = call.send(parent, 0, so_far));
    Ok(so_far)
}

#[inline(always)]
async fn bcast_down(call: &mut Call<'_>, tree: &Tree) -> Result<()> {
    if let Some(parent) = tree.parent {
        call.fill(parent, call.output).await?;
    }
    tree.children().for_each(|child| _ = call.send(child, 0, call.output.source()));
    Ok(())
}

/// Each rank passes on the blocks of half of the ranks that it holds them for.
pub(super) async fn scatter(call: &mut Call<'_>, root: usize) -> Result<()> {
    let Call { group: Group { layout, .. }, input, output, .. } = *call;
    let len = output.len();
    let (parent, children) = layout.bisection_tree(root);
    let held = parent.as_ref().map_or(0..layout.ranks.len(), |parent| parent.positions.clone());
    let store = call.scratch(held.len() * len)?;
    let blocks = |start, end| store.part((start - held.start) * len..(end - held.start) * len);
    match parent {
        Some(parent) => call.fill(parent.rank, store).await?,
        None => (0..).zip(&layout.ranks).for_each(|(position, rank)| {
            blocks(position, position + 1).fill(input.part(rank * len..(rank + 1) * len));
        }),
    }
    for child in children {
        call.send(child.rank, 0, blocks(child.positions.start, child.positions.end).source());
    }
    let own = layout.positions[call.group.rank()];
    output.fill(blocks(own, own + 1).source());
    Ok(())
}

/// A [`scatter`] backwards.
pub(super) async fn gather(call: &mut Call<'_>, root: usize, blocks: &Blocks) -> Result<()> {
    let Call { group: Group { layout, .. }, input, output, .. } = *call;
    let (parent, children) = layout.bisection_tree(root);
    let held = parent.as_ref().map_or(0..layout.ranks.len(), |parent| parent.positions.clone());
    let len = |ranks: &[usize]| ranks.iter().map(|&rank| blocks.of(rank).len()).sum::<usize>();
    let offset = |position| len(&layout.ranks[held.start..position]);
    let store = call.scratch(offset(held.end))?;
    let own = layout.positions[call.group.rank()];
    store.part(offset(own)..offset(own + 1)).fill(input);
    for child in children.into_iter().rev() {
        let room = store.part(offset(child.positions.start)..offset(child.positions.end));
        call.fill(child.rank, room).await?;
    }
    if let Some(parent) = parent {
        call.send(parent.rank, 0, store.source());
        return Ok(());
    }
    let mut start = 0;
    for block in layout.ranks.iter().map(|&rank| output.part(blocks.of(rank))) {
        block.fill(store.source().part(start..start + block.len()));
        start += block.len();
    }
    Ok(())
}

/// Bruck's algorithm. In step `k`, the blocks whose distance to their rank has bit `k` set go that far.
pub(super) async fn alltoall(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, output, .. } = *call;
    let (own, ranks) = (group.rank(), group.size());
    let len = input.len() / ranks;
    let block = |index: usize| index * len..(index + 1) * len;
    // The block with `distance` to go lies where it will end up: at its sender's place.
    let held = |distance| output.part(block((own + ranks - distance) % ranks));
    (0..ranks)
        .for_each(|distance| held(distance).fill(input.part(block((own + distance) % ranks))));
    let (outgoing, incoming) = (call.scratch(ranks / 2 * len)?, call.scratch(ranks / 2 * len)?);
    for hop in (0..=(ranks - 1).ilog2()).map(|bit| 1 << bit) {
        let moving = || (0..ranks).filter(|distance| distance & hop != 0).enumerate();
        moving().for_each(|(at, distance)| outgoing.part(block(at)).fill(held(distance).source()));
        let used = 0..moving().count() * len;
        call.send((own + hop) % ranks, 0, outgoing.source().part(used.clone()));
        call.fill((own + ranks - hop) % ranks, incoming.part(used)).await?;
        moving().for_each(|(at, distance)| held(distance).fill(incoming.source().part(block(at))));
        call.finish_all().await?;
    }
    Ok(())
}
