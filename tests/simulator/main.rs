//! The simulator itself: its faults, reports, replays, and how it treats the ranks' code.

mod atomics;
mod budget;
mod busy;
mod ethernet;
mod faults;
mod flow;
mod loopback;
#[path = "../common/pattern.rs"]
#[allow(dead_code)]
mod pattern;
mod rails;
mod replay;
mod reports;
mod stacks;
mod time;
mod waits;

use nearwire::{
    Filter,
    sim::{Rank, RankResult},
};

/// Every other rank sends to rank 0, which returns the order of their messages.
fn race(rank: &mut Rank) -> RankResult<Vec<usize>> {
    if rank.index() != 0 {
        rank.worker.send(rank.peer(0), 7, b"here")?;
        return Ok(Vec::new());
    }
    let mut order = Vec::new();
    for _ in 1..rank.size() {
        let status = rank.worker.recv(Filter::any(), &mut [0; 4])?;
        order.push(rank.index_of(status.source));
    }
    Ok(order)
}

#[track_caller]
fn assert_says(text: &impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}
