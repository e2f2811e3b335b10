//! Algorithms for long messages. The buffer is cut into parts, whose trees are rotated relative to
//! each other, so that every link and core carries an equal share and no more than it must.

use std::ops::Range;

use super::{
    Group, Result,
    arguments::{Collective, Kind},
    call::Call,
    layout::{Shape, WIDEST_RADIX},
    pipeline::{Flow, Part, run},
    span::Target,
};

/// A shorter part would cost more in messages than it saves.
const LEAST_PART: usize = 32 << 10;
/// A tag that no pipeline has.
const GATHER: u32 = 1 << 31;

pub(super) async fn bcast(call: &mut Call<'_>, root: usize) -> Result<()> {
    let Call { input, output, .. } = *call;
    // The root only reads them.
    call.register(input, if root == call.group.rank() { Target::empty() } else { output });
    rooted(call, Flow { up: false, down: true }, root).await
}

pub(super) async fn reduce(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, output, .. } = *call;
    let (flow, root) = (Flow { up: true, down: false }, call.collective.root);
    if !group.layout.is_star(usize::MAX) || group.layout.spans_hosts {
        call.register(input, output);
        return rooted(call, flow, root).await;
    }
    // Within a socket the cores are the limit, and the root's would sum every byte. So each rank
    // sums a share, and the root only gathers them.
    let count = part_count(input.len(), group.size(), 1);
    // Of two ranks the root sums two thirds, since the other's share has to come back as well.
    let extra = usize::from(group.size() == 2);
    let ranks = [root].into_iter().chain((0..group.size()).filter(|&it| it != root));
    let mut shares =
        Vec::from_iter(ranks.zip(cut(input.len(), count + extra, call.grain()).skip(extra)));
    shares[0].1.start = 0;
    let own = shares.iter().find(|(rank, _)| *rank == group.rank()).map(|(_, share)| share.clone());
    let sum = match own.clone() {
        Some(share) if group.rank() == root => output.part(share),
        share => call.scratch(share.map_or(0, |share| share.len()))?,
    };
    let parts = shares.iter().map(|(rank, share)| Part {
        tree: group.layout.tree(*rank, shape(count, None)),
        len: share.len(),
        input: input.part(share.clone()),
        output: sum,
    });
    run(call, flow, &Vec::from_iter(parts)).await?;
    if group.rank() == root {
        for (rank, share) in &shares[1..] {
            call.receive(*rank, GATHER, output.part(share.clone()));
        }
    } else if own.is_some() {
        call.send(root, GATHER, sum.source());
    }
    Ok(())
}

/// Each part passes through another relay, so the root's link carries each byte just once.
async fn rooted(call: &mut Call<'_>, flow: Flow, root: usize) -> Result<()> {
    let Call { group: Group { layout, .. }, input, output, .. } = *call;
    let count = part_count(input.len(), call.group.size() - 1, layout.outermost().0 - 1);
    let parts = cut(input.len(), count, call.grain()).enumerate().map(|(turn, range)| Part {
        tree: layout.tree(root, shape(count, (count > 1).then_some(turn))),
        len: range.len(),
        output: if output.len() == 0 { output } else { output.part(range.clone()) },
        input: input.part(range),
    });
    run(call, flow, &Vec::from_iter(parts)).await
}

/// Each part is summed at another rank, and spread from there.
pub(super) async fn allreduce(call: &mut Call<'_>) -> Result<()> {
    let Call { group: Group { layout, .. }, input, output, .. } = *call;
    call.register(input, output);
    let flow = Flow { up: true, down: true };
    let count = part_count(input.len(), call.group.size(), layout.outermost().0).max(2);
    let parts = cut(input.len(), count, call.grain()).enumerate().map(|(turn, range)| Part {
        tree: layout.tree(layout.round_robin(turn), shape(count, None)),
        len: range.len(),
        output: output.part(range.clone()),
        input: input.part(range),
    });
    run(call, flow, &Vec::from_iter(parts)).await
}

/// A reduce-scatter or an allgather. Each rank's block is a part, with that
/// rank as its root.
pub(super) async fn by_blocks(call: &mut Call<'_>) -> Result<()> {
    let Call { group, input, output, collective: Collective { kind, blocks, .. }, .. } = *call;
    call.register(input, output);
    let flow = Flow { up: *kind == Kind::ReduceScatter, down: *kind == Kind::Allgather };
    let parts = (0..group.size()).map(|root| {
        let (input, output) = match flow.up {
            true => (input.part(blocks.of(root)), output),
            false => (input, output.part(blocks.of(root))),
        };
        let tree = group.layout.tree(root, shape(group.size(), None));
        Part { tree, len: blocks.of(root).len(), input, output }
    });
    run(call, flow, &Vec::from_iter(parts)).await
}

/// About one for each of `ranks`, and the same number for each of the outermost `clusters`.
fn part_count(len: usize, ranks: usize, clusters: usize) -> usize {
    let most = (len / LEAST_PART).max(1);
    if most < clusters {
        most
    } else {
        ranks.next_multiple_of(clusters).min(most - most % clusters)
    }
}

/// A wide tree is shallow, but only many parts can even out its load.
fn shape(parts: usize, relay: Option<usize>) -> Shape {
    Shape { radix: parts.next_power_of_two().clamp(2, WIDEST_RADIX), relay }
}

fn cut(len: usize, count: usize, grain: usize) -> impl Iterator<Item = Range<usize>> {
    let each = len.div_ceil(count).next_multiple_of(grain);
    (0..count).map(move |nth| len.min(nth * each)..len.min((nth + 1) * each))
}
