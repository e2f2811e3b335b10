//! What every transport must do. Each case runs between real processes with each mover, and on the
//! simulated fabric under several schedules. A new transport joins in [`on_every_transport`].

#[path = "../common/mod.rs"]
mod common;

mod endings;
mod matching;
mod player;

use common::{Job, Memory};
use nearwire::{Config, sim::Sim};
use player::Player;

/// Values of `NEARWIRE_MOVERS` and `NEARWIRE_EAGER_LIMIT`, and the memory that the cases use.
type Setup = (&'static str, &'static str, Memory);

const SCHEDULES: u64 = 3;
const SETUPS: [Setup; 7] = [
    ("auto", "auto", Memory::Heap),
    ("auto", "auto", Memory::Malloc),
    ("ring", "128", Memory::Malloc),
    ("ring", "256k", Memory::Heap),
    ("mapped", "128", Memory::Heap),
    ("cma", "128", Memory::Malloc),
    ("mapped,cma", "auto", Memory::Heap),
];

fn on_every_transport(ranks: usize, case: impl Fn(&mut Player)) {
    for setup in SETUPS {
        between_processes(ranks, setup, &case);
        if !Job::is_child() {
            simulated(ranks, setup, &case);
        }
    }
}

fn between_processes(ranks: usize, setup: Setup, case: &impl Fn(&mut Player)) {
    let (movers, eager_limit, memory) = setup;
    let job =
        Job::case(setup).env("NEARWIRE_MOVERS", movers).env("NEARWIRE_EAGER_LIMIT", eager_limit);
    let role = |rank: &mut common::Rank| {
        let peers = (0..ranks).map(|index| rank.peer(index)).collect();
        case(&mut Player { index: rank.index, peers, worker: &mut rank.worker, memory });
    };
    (0..ranks).fold(job, |job, _| job.rank(role)).run();
}

fn simulated(ranks: usize, setup: Setup, case: &impl Fn(&mut Player)) {
    let (movers, eager_limit, memory) = setup;
    let config = Config::default().set("NEARWIRE_MOVERS", movers);
    let config = config.and_then(|config| config.set("NEARWIRE_EAGER_LIMIT", eager_limit)).unwrap();
    for seed in 0..SCHEDULES {
        let run = Sim::new(ranks).seed(seed).config(config.clone()).run(|rank| {
            case(&mut Player {
                index: rank.index(),
                peers: rank.peers(),
                worker: &mut rank.worker,
                memory,
            });
            Ok(())
        });
        run.unwrap_or_else(|failure| panic!("{setup:?}: {failure}"));
    }
}
