//! Rank 0's part: it gives the orders, and waits only so long for each answer.

use std::{
    collections::{BTreeMap, HashMap},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use nearwire::{Job, Request};

use super::{
    Budget,
    agent::{ANSWER, Agent, Answer, LONGEST, ORDER, Order},
    host::Host,
    judge,
    plan::{self, Trial},
    trial::Outcome,
};

const NO_ANSWER: &str = "no answer came in time";

/// All that a check has found out.
#[derive(Debug, Default)]
pub struct Record {
    pub ranks: usize,
    pub host_count: usize,
    /// Those whose first rank has described them.
    pub hosts: Vec<Host>,
    pub outcomes: Vec<(Trial, Outcome)>,
    /// The ranks that have stopped answering, and why.
    pub silent: BTreeMap<usize, String>,
    /// The trials for which no time was left.
    pub untried: usize,
}

pub struct Leader<'a> {
    job: &'a mut Job,
    /// To and from this rank's own agent. It has a thread, so that it can hang as any other may.
    orders: Sender<Order>,
    answers: Receiver<Answer>,
    budget: Budget,
    silent: BTreeMap<usize, String>,
}

impl<'a> Leader<'a> {
    pub fn new(job: &'a mut Job, mut agent: Agent, budget: Budget) -> Result<Self> {
        let ((orders, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let waker = job.waker()?;
        thread::spawn(move || {
            for answer in inbox.into_iter().map_while(|order| agent.obey(order)) {
                _ = outbox.send(answer);
                waker.wake_by_ref();
            }
        });
        Ok(Self { job, orders, answers, budget, silent: BTreeMap::new() })
    }

    pub fn run(&mut self, teams: &[Vec<usize>]) -> Record {
        let mut record =
            Record { ranks: self.job.size(), host_count: teams.len(), ..Record::default() };
        let surveys = self.ask(teams.iter().map(|team| (team[0], Order::Survey)), Duration::ZERO);
        for (rank, answer) in surveys {
            match answer {
                Answer::Host(host) => record.hosts.push(*host),
                Answer::Ended(Err(fault)) => _ = self.silent.insert(rank, fault.to_string()),
                _ => {}
            }
        }
        let absent = record.hosts.iter().flat_map(|host| &host.absent);
        self.silent.extend(absent.map(|&rank| (rank, NO_ANSWER.into())));
        self.run_all(plan::first(&record.hosts), &mut record);
        let second = plan::second(&record.hosts, &record.outcomes, judge::slow_trials(&record));
        self.run_all(second, &mut record);
        Record { silent: self.silent.clone(), ..record }
    }

    /// Lets the others go. It comes after the report, since a launcher may end the job with any rank.
    pub fn dismiss(mut self, teams: &[Vec<usize>]) {
        let ranks = teams.iter().flat_map(|team| [team[0], team[team.len() - 1]]).dedup();
        let ranks = Vec::from_iter(ranks.filter(|rank| !self.silent.contains_key(rank)));
        let deadline = Instant::now() + self.budget.for_answer();
        let left = || deadline.saturating_duration_since(Instant::now());
        for sent in Vec::from_iter(ranks.iter().filter_map(|&it| self.send(it, Order::Leave))) {
            self.job.wait_until(Some(left()), |worker| worker.is_done(&sent));
        }
        if ranks.contains(&0) {
            // The channel closes as the agent's thread ends.
            _ = self.answers.recv_timeout(left());
        }
    }

    fn run_all(&mut self, trials: Vec<Trial>, record: &mut Record) {
        let rounds = plan::rounds(trials);
        for (left, mut round) in (1..=rounds.len()).rev().zip(rounds) {
            round.retain(|it| it.ends().iter().all(|end| !self.silent.contains_key(&end.rank)));
            match self.run_round(&round, &record.hosts, left) {
                Some(outcomes) => record.outcomes.extend(outcomes),
                None => record.untried += round.len(),
            }
        }
    }

    /// `None` if time has run out. A trial whose rank falls silent has no outcome, since it says
    /// nothing of its path.
    fn run_round(
        &mut self,
        round: &[Trial],
        hosts: &[Host],
        rounds_left: usize,
    ) -> Option<Vec<(Trial, Outcome)>> {
        self.budget.for_trial(rounds_left)?;
        let open =
            |trial: &Trial| trial.ends().map(|it| (it.rank, Order::Open(trial.setup(it, hosts))));
        let mut answers = self.ask(round.iter().flat_map(open), Duration::ZERO);
        let timeout = self.budget.for_trial(rounds_left)?;
        let run = |peer: &Vec<u8>, receives| Order::Run { peer: peer.clone(), receives, timeout };
        let start = |Trial { from, to, .. }: &Trial| match (
            answers.get(&from.rank)?,
            answers.get(&to.rank)?,
        ) {
            (Answer::Opened(sender), Answer::Opened(receiver)) => {
                Some([(from.rank, run(receiver, false)), (to.rank, run(sender, true))])
            }
            _ => None,
        };
        let ended = self.ask(round.iter().filter_map(start).flatten(), timeout);
        answers.extend(ended);
        answers.retain(|rank, _| !self.silent.contains_key(rank));
        let outcome =
            |trial: &Trial| match (answers.get(&trial.from.rank)?, answers.get(&trial.to.rank)?) {
                (_, Answer::Ended(outcome)) | (Answer::Ended(outcome), _) => {
                    Some((*trial, outcome.clone()))
                }
                _ => None,
            };
        Some(round.iter().filter_map(outcome).collect())
    }

    /// Gives each rank its order, which may take the time `work`. One that does not answer is given up.
    fn ask(
        &mut self,
        orders: impl Iterator<Item = (usize, Order)>,
        work: Duration,
    ) -> BTreeMap<usize, Answer> {
        let deadline = Instant::now() + work + self.budget.for_answer();
        let mut asked = HashMap::new();
        for (rank, order) in orders {
            // A send goes on when it is dropped, and if it fails, so does the receive.
            drop(self.send(rank, order));
            let endpoint = self.job.endpoint(rank).ok().filter(|_| rank != 0);
            asked.insert(
                rank,
                endpoint.map(|it| self.job.start_recv((it, ANSWER), vec![0; LONGEST])),
            );
        }
        let mut answers = BTreeMap::new();
        for (rank, request) in asked {
            match self.answer(request, deadline.saturating_duration_since(Instant::now())) {
                Ok(answer) => _ = answers.insert(rank, answer),
                Err(why) => {
                    self.silent.insert(rank, why);
                    // Otherwise this rank would wait for it as it ends.
                    _ = self.job.endpoint(rank).and_then(|it| self.job.abort(it));
                }
            }
        }
        answers
    }

    fn send(&mut self, rank: usize, order: Order) -> Option<Request<Vec<u8>>> {
        if rank == 0 {
            _ = self.orders.send(order);
            return None;
        }
        let (to, bytes) = (self.job.endpoint(rank).ok()?, serde_json::to_vec(&order).ok()?);
        Some(self.job.start_send(to, ORDER, bytes))
    }

    /// With no request, the answer is that of this rank's own agent.
    fn answer(
        &mut self,
        request: Option<Request<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Answer, String> {
        let Some(request) = request else {
            let mut answer = None;
            self.job.wait_until(Some(timeout), |_| {
                answer = self.answers.try_recv().ok();
                answer.is_some()
            });
            return answer.ok_or(NO_ANSWER.into());
        };
        if !self.job.wait_until(Some(timeout), |worker| worker.is_done(&request)) {
            return Err(NO_ANSWER.into());
        }
        let (status, bytes) = self.job.wait(request).map_err(|failed| failed.to_string())?;
        // The parser's error could quote an address.
        serde_json::from_slice(&bytes[..status.len])
            .map_err(|_| "it runs another version of nearwire".into())
    }
}
