//! Pipelined tree collectives. Each part of a buffer has a tree, and moves through it in segments.
//!
//! A `Pipeline` takes one segment at a time through this rank: up the tree to be reduced, down it
//! to be broadcast, or both. All pipelines run at once, so transfers overlap each other and the
//! arithmetic. They share nothing and have a tag each, so none can block another. A pipeline adds
//! its children in a fixed order, whatever order they arrive in.

use std::{ops::Range, task::Poll};

use super::{
    Result,
    call::{Call, Transfer},
    layout::Tree,
    span::{Source, Target},
};

/// A part is cut into about this many segments, within these lengths, and `DEPTH` are under way.
/// The share that is under way is about the time that the pipeline takes to fill.
const SEGMENTS: usize = 32;
const REMOTE_SEGMENT: Range<usize> = 32 << 10..1 << 20;
/// Short enough to be in the cache still when it is passed on.
const LOCAL_SEGMENT: Range<usize> = 128 << 10..256 << 10;
const DEPTH: usize = 4;
/// Fewer are under way if together they would pass this many bytes.
const MOST_IN_FLIGHT: usize = 8 << 20;

/// Which way the parts go through their trees.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    /// They are summed towards the root.
    pub(super) up: bool,
    /// The root's result goes to all.
    pub(super) down: bool,
}

pub(super) struct Part<'c> {
    pub(super) tree: Tree,
    pub(super) len: usize,
    /// Each is empty on a rank that has no use for it.
    pub(super) input: Source<'c>,
    pub(super) output: Target<'c>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Start,
    /// This many children have been added.
    Reduce(usize),
    Broadcast,
    WaitSends,
}

struct Pipeline<'p, 'c> {
    part: &'p Part<'c>,
    tag: u32,
    /// The current segment. It is empty once the pipeline has ended.
    segment: Range<usize>,
    /// From one of its segments to the next.
    stride: usize,
    stage: Stage,
    /// The subtree's sum, unless that goes to the output.
    sum: Target<'c>,
    /// The nearest first.
    children: Vec<Child<'c>>,
    result: Transfer,
    sends: Vec<Transfer>,
}

struct Child<'c> {
    rank: usize,
    buffer: Target<'c>,
    arrival: Option<Transfer>,
}

/// Moves `parts` in segments, with several of each on their way.
pub(super) async fn run<'c>(call: &mut Call<'c>, flow: Flow, parts: &[Part<'c>]) -> Result<()> {
    let lengths = if call.group.layout.spans_hosts { REMOTE_SEGMENT } else { LOCAL_SEGMENT };
    let longest = parts.iter().map(|part| part.len).max().unwrap_or(0);
    let segment = (longest / SEGMENTS).clamp(lengths.start, lengths.end);
    let segment = segment.next_multiple_of(call.grain());
    let depth = (MOST_IN_FLIGHT / (segment * parts.len())).clamp(2, DEPTH);
    let starts = || {
        let round = |nth| parts.iter().map(move |part| (part, nth * segment));
        (0..depth).flat_map(round).filter(|(part, start)| *start < part.len)
    };
    let sums = |part: &Part| if flow.up { part.tree.children().len() } else { 0 };
    // A leaf copies ordinary memory to the heap, where a local parent can add it in place.
    let in_heap = |part: &Part| call.engine.is_in_heap(part.input.raw());
    let stages = flow.up && !parts.first().is_none_or(in_heap);
    let group = call.group;
    let has_sum = |part: &Part| {
        part.tree
            .parent
            .is_some_and(|parent| sums(part) != 0 || (stages && group.is_beside(parent)))
    };
    let rooms = |part: &Part| sums(part) + usize::from(has_sum(part));
    let room = |part: &Part| part.len.min(segment).next_multiple_of(crate::shm::LINE);
    let mut spare = call.scratch(starts().map(|(part, _)| rooms(part) * room(part)).sum())?;
    let mut pipelines = Vec::from_iter(starts().zip(0..).map(|((part, start), tag)| {
        let mut carve = |is_needed: bool| {
            let len = if is_needed { room(part) } else { 0 };
            let carved = spare.part(0..len);
            spare = spare.part(len..spare.len());
            carved
        };
        let child = |rank| Child { rank, buffer: carve(flow.up), arrival: None };
        Pipeline {
            part,
            tag,
            segment: start..part.len.min(start + segment),
            stride: segment * depth,
            stage: Stage::Start,
            children: part.tree.children().rev().map(child).collect(),
            sum: carve(has_sum(part)),
            result: Transfer::default(),
            sends: Vec::new(),
        }
    }));

    for pipeline in pipelines.iter_mut().filter(|_| flow.up) {
        pipeline.post_child_receives(call, pipeline.segment.len());
    }

    loop {
        let mut moved = false;
        for pipeline in &mut pipelines {
            while !pipeline.segment.is_empty() && pipeline.advance(call, flow)? {
                moved = true;
            }
        }
        pipelines.retain(|pipeline| !pipeline.segment.is_empty());
        if pipelines.is_empty() {
            return Ok(());
        } else if moved {
            call.engine.stay_busy();
        } else {
            call.check()?;
        }
        call.engine.next().await;
    }
}

impl<'c> Pipeline<'_, 'c> {
    /// Goes one stage on, if it can without waiting.
    fn advance(&mut self, call: &mut Call<'c>, flow: Flow) -> Result<bool> {
        let parent = self.part.tree.parent;
        self.stage = match (self.stage, flow.up) {
            (Stage::Start, _) => {
                // The output may be the input, but no result can come before that has been read.
                if let Some(parent) = parent.filter(|_| flow.down) {
                    self.result = call.receive(parent, self.tag, self.output());
                }
                Stage::Reduce(0)
            }
            (Stage::Reduce(added), true) if added < self.children.len() => {
                if !self.add(call, added)? {
                    return Ok(false);
                }
                Stage::Reduce(added + 1)
            }
            (Stage::Reduce(added), up) => {
                if let (Some(parent), true) = (parent, up) {
                    let sum = if self.sum.len() == 0 { self.input() } else { self.sum().source() };
                    if added == 0 && self.sum.len() != 0 {
                        self.sum().fill(self.input());
                    }
                    // A leaf that ran ahead would fill its link, and its own sums would queue behind.
                    self.sends.push(call.offer(parent, self.tag, sum));
                }
                // Receive the next segment while this sum is sent, so that both directions are
                // busy.
                if up {
                    self.post_child_receives(call, self.next_segment().len());
                }
                if flow.down { Stage::Broadcast } else { Stage::WaitSends }
            }
            (Stage::Broadcast, up) => {
                if !call.is_over(self.result)? {
                    return Ok(false);
                }
                let is_origin = parent.is_none() && !up;
                let result = if is_origin { self.input() } else { self.output().source() };
                let sends =
                    self.children.iter().rev().map(|it| call.send(it.rank, self.tag, result));
                self.sends.extend(sends);
                self.output().fill(result);
                Stage::WaitSends
            }
            (Stage::WaitSends, _) => {
                while let Some(&send) = self.sends.last() {
                    if !call.is_over(send)? {
                        return Ok(false);
                    }
                    self.sends.pop();
                }
                self.segment = self.next_segment();
                Stage::Start
            }
        };
        Ok(true)
    }

    fn next_segment(&self) -> Range<usize> {
        let next = |at: usize| self.part.len.min(at + self.stride);
        next(self.segment.start)..next(self.segment.end)
    }

    fn post_child_receives(&mut self, call: &mut Call<'c>, len: usize) {
        for child in self.children.iter_mut().filter(|_| len != 0) {
            let buffer = child.buffer.part(0..len);
            // A local child's bytes may be read where they are, so no receive is posted for them.
            let is_remote = !call.group.is_beside(child.rank);
            child.arrival = is_remote.then(|| call.receive(child.rank, self.tag, buffer));
        }
    }

    /// Adds the segment of the `nth` child, if it has come.
    fn add(&mut self, call: &mut Call<'c>, nth: usize) -> Result<bool> {
        let sum = self.sum();
        let so_far = if nth == 0 { self.input() } else { sum.source() };
        let collective = call.collective;
        let combine = |theirs: Source| collective.combine(sum, so_far, theirs);
        let child = &mut self.children[nth];
        let buffer = child.buffer.part(0..self.segment.len());
        let arrival = match child.arrival {
            Some(arrival) => arrival,
            None => match call.take(child.rank, self.tag, buffer, combine)? {
                Poll::Pending => return Ok(false),
                Poll::Ready(None) => return Ok(true),
                Poll::Ready(Some(arrival)) => *child.arrival.insert(arrival),
            },
        };
        Ok(call.is_over(arrival)?.then(|| combine(buffer.source())).transpose()?.is_some())
    }

    fn sum(&self) -> Target<'c> {
        match self.part.tree.parent {
            Some(_) => self.sum.part(0..self.segment.len()),
            None => self.output(),
        }
    }

    fn input(&self) -> Source<'c> {
        self.part.input.part(self.segment.clone())
    }

    fn output(&self) -> Target<'c> {
        self.part.output.part(self.segment.clone())
    }
}
