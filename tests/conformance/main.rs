//! What every transport must do. Each case runs between real processes with each mover, and on the
//! simulated fabric under several schedules. A new transport joins in [`on_every_transport`].

#[path = "../common/mod.rs"]
mod common;

mod endings;
mod matching;
mod player;

use common::{Job, Memory};
use player::Player;

/// Values of `NEARWIRE_MOVERS` and `NEARWIRE_EAGER_LIMIT`, and the memory that the cases use.
const SETUPS: [(&str, &str, Memory); 7] = [
    ("auto", "auto", Memory::Heap),
    ("auto", "auto", Memory::Malloc),
    ("ring", "128", Memory::Malloc),
    ("ring", "256k", Memory::Heap),
    ("mapped", "128", Memory::Heap),
    ("cma", "128", Memory::Malloc),
    ("mapped,cma", "auto", Memory::Heap),
];

fn on_every_transport(ranks: usize, case: impl Fn(&mut Player)) {
    for (movers, eager_limit, memory) in SETUPS {
        let job = Job::case((movers, eager_limit, memory))
            .env("NEARWIRE_MOVERS", movers)
            .env("NEARWIRE_EAGER_LIMIT", eager_limit);
        let role = |rank: &mut common::Rank| {
            let peers = (0..ranks).map(|index| rank.peer(index)).collect();
            case(&mut Player { index: rank.index, peers, worker: &mut rank.worker, memory });
        };
        (0..ranks).fold(job, |job, _| job.rank(role)).run();
    }
}
