//! The comparisons, and their targets.

mod cliffs;
mod collectives;
mod exec;
mod mpi;
mod node;
mod runtime;
mod scale;
mod tcp;
mod ucx;

use std::path::Path;

use anyhow::Result;

use crate::{contender::Traffic, sampler::Sampler, table::Table};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Section {
    /// Against UCX's best setting and the bare machine
    Ucx,
    /// The automatic route against each forced mover
    Cliffs,
    /// Idle peers, many posted receives, and receiving in place
    Scale,
    /// Many receives, active messages, streams, one-sided operations and sleeping, against UCX
    Runtime,
    /// Collectives between local ranks, against Open MPI
    Collectives,
    /// Open MPI under `nearwire exec`, against its other transports
    Mpi,
    /// All-to-alls on 64 to 512 ranks, against UCX: time, memory and descriptors
    Node,
    /// UCX's own perftest under `nearwire exec`, against ours
    Exec,
    /// TCP between two network namespaces, against UCX and a bare socket; and round trips on tokio
    Tcp,
}

impl Section {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Cliffs => "cliffs",
            Self::Scale => "scale",
            Self::Runtime => "runtime",
            Self::Collectives => "collectives",
            Self::Mpi => "mpi",
            Self::Node => "node",
            Self::Exec => "exec",
            Self::Tcp => "tcp",
        }
    }

    pub fn run(self, sampler: &mut Sampler, out: &Path) -> Result<Table> {
        match self {
            Self::Ucx => ucx::run(sampler, out),
            Self::Cliffs => cliffs::run(sampler),
            Self::Scale => scale::run(sampler),
            Self::Runtime => runtime::run(sampler, out),
            Self::Collectives => collectives::run(sampler, out),
            Self::Mpi => mpi::run(sampler, out),
            Self::Node => node::run(sampler, out),
            Self::Exec => exec::run(sampler, out),
            Self::Tcp => tcp::run(sampler, out),
        }
    }
}

/// Their time over ours.
fn speed(ours: Option<f64>, theirs: Option<f64>) -> Option<f64> {
    Some(theirs? / ours?)
}

/// The speed of the first over the second, and both figures.
fn row(traffic: Traffic, times: [Option<f64>; 2]) -> (Option<f64>, Vec<String>) {
    let figures = times.map(|time| cell(time.map(|time| traffic.figure(time))));
    (speed(times[0], times[1]), figures.into())
}

fn cell(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}
