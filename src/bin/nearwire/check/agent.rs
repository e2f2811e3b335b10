//! What the ranks do on rank 0's orders.
//!
//! Only the first and last rank of a host take orders, so that rank 0 needs two connections for each
//! host. The others answer their first rank's roll call, and leave.

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use nearwire::{Address, Config, Job};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::{
    Budget,
    host::Host,
    trial::{Fault, Outcome, Setup, Side},
};

pub const ORDER: u64 = 1;
pub const ANSWER: u64 = 2;
const ROLL_CALL: u64 = 3;
/// Far more than the description of a host, which is the longest message.
pub const LONGEST: usize = 256 << 10;

/// Neither this nor [`Answer`] has `Debug`, since an address holds its worker's secret.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Survey,
    Open(Setup),
    Run { peer: Vec<u8>, receives: bool, timeout: Duration },
    Leave,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Host(Box<Host>),
    Opened(Vec<u8>),
    Ended(Outcome),
}

/// The ranks of each host.
pub fn teams(job: &Job) -> Result<Vec<Vec<usize>>> {
    let members = (0..job.size()).map(|rank| Ok((job.host(rank)?, rank)));
    let teams = members.collect::<Result<Vec<_>>>()?.into_iter().into_group_map();
    Ok(teams.into_values().sorted().collect())
}

pub struct Agent {
    config: Config,
    team: Vec<usize>,
    absent: Vec<usize>,
    /// The limit as the launcher set it. Rank 0 goes on to raise its own.
    open_files: Option<u64>,
    side: Option<Side>,
}

impl Agent {
    /// Holds the roll call of this rank's host.
    pub fn new(
        job: &mut Job,
        config: Config,
        teams: &[Vec<usize>],
        budget: Budget,
    ) -> Result<Self> {
        let team = teams.iter().find(|team| team.contains(&job.rank())).cloned();
        let (team, mut absent) = (team.expect("every rank has a host"), Vec::new());
        let (rank, deadline) = (job.rank(), Instant::now() + budget.for_answer() / 2);
        if rank == team[0] {
            for &other in &team[1..] {
                let other_end = job.endpoint(other)?;
                let call = job.start_recv((other_end, ROLL_CALL), Vec::new());
                let left = deadline.saturating_duration_since(Instant::now());
                if !(job.wait_until(Some(left), |it| it.is_done(&call)) && job.wait(call).is_ok()) {
                    absent.push(other);
                }
            }
        } else {
            // If the first rank hangs, rank 0 reports that.
            let first = job.endpoint(team[0])?;
            let call = job.start_send(first, ROLL_CALL, Vec::new());
            job.wait_until(Some(budget.for_answer()), |it| it.is_done(&call));
        }
        Ok(Self {
            config,
            team,
            absent,
            open_files: getrlimit(Resource::Nofile).current,
            side: None,
        })
    }

    /// For any rank but 0.
    pub fn serve(mut self, job: &mut Job) -> Result<()> {
        if ![self.team.first(), self.team.last()].contains(&Some(&job.rank())) {
            return Ok(());
        }
        let (leader, mut bytes) = (job.endpoint(0)?, vec![0; LONGEST]);
        // Naming rank 0 as the source would have every host call it at once.
        while let len = job.recv(ORDER, &mut bytes)?.len
            && let Some(answer) = self.obey(serde_json::from_slice(&bytes[..len])?)
        {
            job.send(leader, ANSWER, &serde_json::to_vec(&answer)?)?;
        }
        Ok(())
    }

    /// `None` once it has been told to leave.
    pub fn obey(&mut self, order: Order) -> Option<Answer> {
        // A worker stays until the next order, when its peer is known to be done with it.
        let side = self.side.take().filter(|_| matches!(order, Order::Run { .. }));
        let answer = match (order, side) {
            (Order::Leave, _) => return None,
            (Order::Survey, _) => self.survey(),
            (Order::Open(setup), _) => Side::open(&self.config, setup)
                .map(|side| Answer::Opened(self.side.insert(side).address().to_bytes()))
                .map_err(Into::into),
            (Order::Run { peer, receives, timeout }, side) => {
                let side = self.side.insert(side.expect("`Open` comes first"));
                let outcome = Address::from_bytes(&peer).map(|it| side.run(&it, receives, timeout));
                outcome.map(Answer::Ended).map_err(Into::into)
            }
        };
        Some(answer.unwrap_or_else(|error| Answer::Ended(Err(Fault::Error(error.to_string())))))
    }

    fn survey(&self) -> Result<Answer> {
        let (ranks, absent, open_files) = (self.team.clone(), self.absent.clone(), self.open_files);
        Ok(Answer::Host(Box::new(Host {
            ranks,
            absent,
            open_files,
            ..Host::survey(&self.config)?
        })))
    }
}
