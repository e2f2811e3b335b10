//! What every transport must do. Each case runs between real processes with each mover, and on the
//! simulated fabric under several schedules. A new transport joins in [`setups`].

#[path = "../common/mod.rs"]
mod common;

mod active;
mod collectives;
mod endings;
mod handlers;
mod layouts;
mod matching;
mod packed;
mod player;
mod put_lists;
mod rma;
mod runtime;
mod setups;
mod stats;
mod streams;

use std::time::Duration;

use common::{Job, machine, skip};
use nearwire::{
    Config, Group,
    sim::{Fault, Layout, Rail, Sim},
};
use player::Player;
use setups::Setup;

const SCHEDULES: u64 = 3;

fn on_every_transport(ranks: usize, case: impl Fn(&mut Player)) {
    everywhere(ranks, true, &case);
}

/// For cases with long puts, which fail if their link is cut under them.
fn on_sound_links(ranks: usize, case: impl Fn(&mut Player)) {
    everywhere(ranks, false, &case);
}

fn everywhere(ranks: usize, cuts: bool, case: &dyn Fn(&mut Player)) {
    let real = setups::real();
    if real.is_empty() {
        skip("there is no RDMA device and no /dev/xpmem");
    }
    real.into_iter().for_each(|setup| between_processes(ranks, setup, case));
    setups::simulated().into_iter().for_each(|setup| simulated(ranks, setup, cuts, case));
}

fn between_processes(ranks: usize, setup: Setup, case: &dyn Fn(&mut Player)) {
    let role = |rank: &mut common::Rank| {
        let peers = (0..ranks).map(|index| rank.peer(index)).collect();
        let addresses = Vec::from_iter((0..ranks).map(common::Rank::address_of));
        let group = Group::new(rank, &addresses).unwrap();
        let (index, worker) = (rank.index, &mut rank.worker);
        case(&mut Player { index, peers, group, worker, setup, faulty: false });
    };
    let mut job = Job::case(setup);
    for (name, value) in setup.settings() {
        job = job.env(name, value);
    }
    for index in 0..ranks {
        job = job.rank(role);
        if setup.apart {
            job = job.env_of(index, "NEARWIRE_DEVICES", machine::devices_of(index, ranks));
        } else if machine::is_guest() {
            // Each device costs the emulator a tenth of a second.
            job = job.env_of(index, "NEARWIRE_DEVICES", "rxe0,rxe1");
        }
    }
    job.run();
}

/// None for the first schedule. Then the nearest rail is cut for good, and then both for a while.
fn link_faults(schedule: u64) -> Vec<Fault> {
    let cut = |rail, packet, lasting| Fault::CutRail { host: 0, rail, packet, lasting };
    let time = Duration::from_secs(6);
    match schedule {
        0 => vec![],
        1 => vec![cut(0, 9, Duration::MAX)],
        _ => vec![cut(0, 6, time), cut(1, 5, time), cut(0, 40, time), cut(1, 200, time)],
    }
}

/// None for the first schedule. Then connections keep breaking, and then a cut outlasts them too.
fn connection_faults(schedule: u64) -> Vec<Fault> {
    let break_both = |segment| {
        [(0, 1), (1, 0)].map(|(from, to)| Fault::BrokenConnection {
            from,
            to,
            segment: segment + from as u64,
        })
    };
    let cut = Fault::CutEthernet { host: 0, segment: 14, lasting: Duration::from_secs(20) };
    let breaks = [1, 7, 16, 40, 90, 300].into_iter().flat_map(break_both).filter(|_| schedule != 0);
    breaks.chain((schedule == 2).then_some(cut)).collect()
}

fn simulated(ranks: usize, setup: Setup, cuts: bool, case: &dyn Fn(&mut Player)) {
    let set = |config: Config, (name, value)| config.set(name, value).unwrap();
    let config = setup.settings().into_iter().fold(Config::default(), set);
    for seed in 0..SCHEDULES {
        let mut sim = Sim::new(ranks).seed(seed).config(config.clone());
        sim = sim.layout(Layout::default().ranks_per_host(if setup.apart { 1 } else { u32::MAX }));
        if setup.needs_rails() {
            sim = sim.rails([Rail::gbps(100), Rail::gbps(25)]).faults(link_faults(if cuts {
                seed
            } else {
                0
            }));
        }
        if setup.lanes.ends_with("tcp") {
            sim = sim.ethernet().faults(connection_faults(if setup.apart && ranks > 1 {
                seed
            } else {
                0
            }));
            let last_rail =
                Fault::CutRail { host: 0, rail: 1, packet: 12, lasting: Duration::from_secs(20) };
            sim = sim.faults((setup.needs_rails() && cuts && seed == 1).then_some(last_rail));
        }
        let run = sim.run(|rank| {
            case(&mut Player {
                index: rank.index(),
                peers: rank.peers(),
                group: rank.world()?,
                worker: &mut rank.worker,
                setup,
                faulty: (setup.needs_rails() && cuts || setup.apart) && seed != 0,
            });
            Ok(())
        });
        run.unwrap_or_else(|failure| panic!("{setup:?}: {failure}"));
    }
}
