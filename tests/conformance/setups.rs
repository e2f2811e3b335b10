//! The settings under which every case runs.

use std::{env, thread};

use nearwire::Mover;

use crate::common::{
    Memory::{self, Heap, Malloc},
    machine,
};

const RDMA: bool = cfg!(feature = "rdma");

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub lanes: &'static str,
    pub movers: &'static str,
    pub eager_limit: &'static str,
    /// Where the cases keep their messages.
    pub memory: Memory,
    /// Whether each rank has devices of its own, as if on another host.
    pub apart: bool,
}

impl Setup {
    const fn local(movers: &'static str, eager_limit: &'static str, memory: Memory) -> Self {
        Self { lanes: "auto", movers, eager_limit, memory, apart: false }
    }

    const fn network(memory: Memory, apart: bool) -> Self {
        Self { lanes: "rdma", apart, ..Self::local("auto", "auto", memory) }
    }

    const fn tcp(eager_limit: &'static str, memory: Memory, apart: bool) -> Self {
        Self { lanes: "tcp", apart, ..Self::local("ring", eager_limit, memory) }
    }

    pub fn needs_rails(self) -> bool {
        self.lanes.starts_with("rdma") || self.movers == "rdma"
    }

    /// The mover that long messages must take, if there is no choice.
    pub fn mover(self) -> Option<Mover> {
        let name = if self.movers == "auto" { self.lanes } else { self.movers };
        Mover::ALL.iter().copied().find(|mover| mover.name() == name)
    }

    pub fn settings(self) -> [(&'static str, &'static str); 3] {
        [
            ("NEARWIRE_LANES", self.lanes),
            ("NEARWIRE_MOVERS", self.movers),
            ("NEARWIRE_EAGER_LIMIT", self.eager_limit),
        ]
    }
}

const PLAIN: [Setup; 9] = [
    Setup::tcp("auto", Malloc, false),
    Setup::tcp("128", Heap, false),
    Setup::local("auto", "auto", Heap),
    Setup::local("auto", "auto", Malloc),
    Setup::local("ring", "128", Malloc),
    Setup::local("ring", "256k", Heap),
    Setup::local("mapped", "128", Heap),
    Setup::local("cma", "128", Malloc),
    Setup::local("mapped,cma", "auto", Heap),
];

const ON_DEVICES: [Setup; 7] = [
    Setup::network(Heap, true),
    Setup::network(Malloc, false),
    Setup::local("rdma", "auto", Heap),
    Setup::network(Heap, false),
    Setup::network(Malloc, true),
    Setup::local("rdma", "128", Malloc),
    Setup { movers: "ring", ..Setup::network(Malloc, true) },
];

/// Their faults break connections, and leave no rail.
const WITH_ETHERNET: [Setup; 2] =
    [Setup::tcp("auto", Heap, true), Setup { lanes: "rdma,tcp", ..Setup::network(Malloc, true) }];

const XPMEM: [Setup; 2] =
    [Setup::local("xpmem", "128", Malloc), Setup::local("xpmem", "auto", Heap)];

/// Whether to leave out what an ordinary run on the host covers.
fn devices_only() -> bool {
    machine::is_guest() || env::var_os("TEST_DEVICES_ONLY").is_some()
}

/// The guest is slow, so there the cases share the setups out by their names. In a full run, all
/// cases get the first `always` too.
fn share(all: &[Setup], always: usize) -> Vec<Setup> {
    let own = crc32fast::hash(thread::current().name().unwrap().as_bytes()) as usize % all.len();
    let always = if env::var_os("TEST_FULL").is_some() { always } else { 0 };
    let runs = |at: &usize| !machine::is_guest() || *at < always || *at == own;
    (0..all.len()).filter(runs).map(|at| all[at]).collect()
}

/// Those that real processes can run here.
pub fn real() -> Vec<Setup> {
    let offered = [
        (!devices_only(), PLAIN.to_vec()),
        (RDMA && !machine::devices().is_empty(), share(&ON_DEVICES, 3)),
        (machine::has_xpmem(), share(&XPMEM, 0)),
    ];
    offered.into_iter().filter(|(offered, _)| *offered).flat_map(|(_, all)| all).collect()
}

pub fn simulated() -> Vec<Setup> {
    if devices_only() {
        Vec::new()
    } else {
        [&PLAIN[..], &ON_DEVICES, &WITH_ETHERNET, &XPMEM[..1]].concat()
    }
}

#[test]
fn the_setups_with_rdma_devices_run_here() {
    if RDMA && machine::need_devices(1) {
        assert!(real().iter().any(|setup| setup.needs_rails()));
    }
}

#[test]
fn the_setups_with_xpmem_run_here() {
    if machine::need_xpmem() {
        assert!(real().iter().any(|setup| setup.movers == "xpmem"));
    }
}
