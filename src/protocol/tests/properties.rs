//! Random calls and deliveries, checked against the [`Model`].

use std::cell::Cell;

use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::{
    model::{Arrived, Fate, Model},
    *,
};

const LENS: &[usize] = &[0, 1, 32, 33, FRAME, FRAME + 1, MEDIUM, LIMIT, LIMIT + 1, LARGE];
/// With and without a source, these make more shapes than are indexed at once.
const MASKS: &[u64] = &[u64::MAX, u64::MAX, u64::MAX, 0, 1, 6, 7, 12];

#[derive(Clone, Debug)]
enum Step {
    Send { from: Rank, to: Rank, message: Message, at_once: bool },
    Post { me: Rank, pattern: Pattern, capacity: usize },
    InLane { me: Rank, from: Rank, pattern: Pattern, capacity: usize },
    EmptyQueues { me: Rank },
    Claim { me: Rank, pattern: Pattern },
    ReceiveClaimed { capacity: usize },
    Cancel { nth_newest: usize },
    Deliver { from: Rank, to: Rank, frames: usize },
    Fetch { me: Rank, direct: usize },
    Lose { me: Rank, other: Rank },
    Lend { me: Rank },
}

const PAIRS: [(Rank, Rank); 6] = [(A, B), (A, C), (B, A), (B, C), (C, A), (C, B)];

/// The weights of the steps that set a property apart.
#[derive(Clone, Copy)]
struct Mix {
    sends: u32,
    posts: u32,
    deliveries: u32,
    losses: u32,
    in_lane: u32,
    /// With none, the terms allow no loans.
    loans: u32,
}

const EVEN: Mix = Mix { sends: 50, posts: 50, deliveries: 60, losses: 0, in_lane: 0, loans: 0 };

fn steps(mix: Mix) -> impl Strategy<Value = Vec<Step>> {
    // Most traffic goes to one worker, so that its queues grow.
    let (rank, receiver) = (|| select(&RANKS), || select(&[B, B, B, B, A, C]));
    let context = || select(&[0, 0, 0, 1]);
    let pattern = || {
        (0..6u32, context(), 0..16u64, select(MASKS)).prop_map(|(source, context, tag, mask)| {
            let source = if source < 3 { PeerId(source).into() } else { Source::ANY };
            Pattern { source, context, tag: tag & mask, mask }
        })
    };
    let send = (rank(), receiver(), context(), 0..16u64, select(LENS), 0..4).prop_map(
        |(from, to, context, tag, len, how)| {
            let message = Message { context, synchronous: how == 0, ..message(tag, len) };
            Step::Send { from, to, message, at_once: how == 1 }
        },
    );
    let mostly_any = prop_oneof![5 => Just(ANY), 1 => pattern()];
    let look = (Just(B), select(&[A, C]), mostly_any, prop_oneof![Just(LARGE), select(LENS)])
        .prop_map(|(me, from, pattern, capacity)| Step::InLane { me, from, pattern, capacity });
    let step = prop_oneof![
        mix.sends => send,
        mix.posts => (receiver(), pattern(), select(LENS))
            .prop_map(|(me, pattern, capacity)| Step::Post { me, pattern, capacity }),
        6 => (receiver(), pattern()).prop_map(|(me, pattern)| Step::Claim { me, pattern }),
        3 => select(LENS).prop_map(|capacity| Step::ReceiveClaimed { capacity }),
        10 => (0..20usize).prop_map(|nth_newest| Step::Cancel { nth_newest }),
        mix.deliveries => (rank(), rank(), 1..9usize)
            .prop_map(|(from, to, frames)| Step::Deliver { from, to, frames }),
        8 => (receiver(), select(LENS)).prop_map(|(me, direct)| Step::Fetch { me, direct }),
        mix.losses => (rank(), rank()).prop_map(|(me, other)| Step::Lose { me, other }),
        mix.loans => receiver().prop_map(|me| Step::Lend { me }),
        // The queues would otherwise seldom be empty enough for a receive in the lane.
        mix.in_lane => prop_oneof![look, Just(Step::EmptyQueues { me: B })],
    ];
    vec(step, 0..400)
}

/// What the frames that have been delivered say should be so.
#[derive(Default)]
struct Witness {
    models: [Model; 3],
    /// By sender and receiver: the last message to arrive.
    last: [[Option<Op>; 3]; 3],
    /// By sender and receiver: charges that have arrived, less credits that have come back.
    owed: [[usize; 3]; 3],
    /// How many loans have arrived.
    loans: usize,
}

impl Witness {
    fn see(&mut self, from: Rank, to: Rank, header: Header) {
        let source = peer(to, from);
        let (label, held, ticket) = match header {
            Header::Eager { label, len, ack, .. } => {
                if from != to {
                    self.owed[from][to] += len + OVERHEAD;
                    assert!(self.owed[from][to] <= BUDGET, "the budget was overspent");
                }
                (label, len, ack)
            }
            Header::Offer { label, ticket, .. } => (label, 0, Some(ticket)),
            Header::Control(Control::Withdraw(ticket)) => {
                return self.models[to].withdraw(source, ticket);
            }
            Header::Control(Control::Credit(bytes)) => return self.owed[to][from] -= bytes,
            Header::Control(Control::Loan(bytes)) => {
                self.loans += 1;
                return self.owed[to][from] -= bytes;
            }
            _ => return,
        };
        let send = Op(label.data as usize);
        assert!(self.last[from][to].replace(send) < Some(send), "{send:?} came twice, or late");
        self.models[to].arrive(Arrived { send, source, label, held, ticket });
    }
}

struct Run {
    net: Net,
    witness: Witness,
    claimed: Vec<(Rank, Serial, Arrived)>,
    synchronous: Vec<Op>,
    /// The sends that were asked to cancel, or could not go at once.
    given_up: Vec<Op>,
    /// How many receives took their message from the front of its lane.
    in_lane: usize,
}

impl Run {
    fn new(eager_limit: Option<usize>, room: usize, terms: Terms) -> Self {
        let mut net = Net::with(eager_limit, terms);
        net.lanes.iter_mut().flatten().for_each(|lane| lane.room = room);
        let (witness, claimed, synchronous, given_up, in_lane) = Default::default();
        Self { net, witness, claimed, synchronous, given_up, in_lane }
    }

    fn step(&mut self, step: Step) {
        let (net, models) = (&mut self.net, &mut self.witness.models);
        match step {
            Step::Send { from, to, message, at_once } => self.send(from, to, message, at_once),
            Step::Post { me, pattern, capacity } => {
                models[me].post(pattern, net.post(me, pattern, capacity));
            }
            Step::InLane { me, from, pattern, capacity } => {
                net.flush(from);
                if let Some((receive, header)) = net.receive_in_lane(me, from, pattern, capacity) {
                    models[me].post(pattern, receive);
                    self.in_lane += 1;
                    self.witness.see(from, me, header);
                } else if let Some(header) = net.deliver(from, me) {
                    self.witness.see(from, me, header);
                }
            }
            Step::EmptyQueues { me } => self.empty_queues(me),
            Step::Claim { me, pattern } => {
                let message = models[me].claim(pattern);
                assert_eq!(net.probe(me, pattern), message.map(|message| message.send));
                self.claimed.extend(message.map(|message| (me, net.claim(me, pattern), message)));
            }
            Step::ReceiveClaimed { capacity } => {
                if let Some((me, serial, message)) = self.claimed.pop() {
                    let receive = net.receive_stored(me, serial, capacity);
                    models[me].fates.push((receive, Fate::Gets(message.send)));
                }
            }
            Step::Cancel { nth_newest } => {
                let ops = (0..net.buffers.records.len()).rev().map(Op);
                if let Some(op) = ops.filter(|&op| net.outcome(op).is_none()).nth(nth_newest) {
                    self.cancel(op);
                }
            }
            Step::Deliver { from, to, frames } => {
                for _ in 0..frames {
                    net.flush(from);
                    let Some(header) = net.deliver(from, to) else { break };
                    self.witness.see(from, to, header);
                }
            }
            Step::Fetch { me, direct } => {
                if let Some(fetch) = net.next_fetch(me) {
                    net.fetch(me, fetch, direct);
                }
            }
            Step::Lose { me, other } if me != other => {
                net.lose(me, other);
                models[me].lose(peer(me, other));
            }
            Step::Lose { .. } => {}
            Step::Lend { me } => _ = net.lend(me),
        }
    }

    fn send(&mut self, from: Rank, to: Rank, message: Message, at_once: bool) {
        if at_once {
            if self.net.send_at_once(from, to, message).is_some() {
                return;
            }
            self.given_up.push(Op(self.net.buffers.records.len() - 1));
        }
        let send = self.net.send(from, to, message);
        self.synchronous.extend(message.synchronous.then_some(send));
        if from == to {
            let Arrival { label, len, .. } = self.net.arrival(send);
            let ack = message.synchronous.then_some(self.net.ticket(send));
            let header = Header::Eager { label, len, kind: BufferKind::Private, ack };
            self.witness.see(from, to, header);
        }
    }

    fn cancel(&mut self, op: Op) {
        let Record { rank, sent, .. } = self.net.buffers.records[op.0];
        let model = &mut self.witness.models[rank];
        match sent {
            None => model.cancel(op),
            Some((to, _)) if to == rank => model.withdraw(PeerId::OWN, self.net.ticket(op)),
            Some(_) => {}
        }
        self.given_up.push(op);
        self.net.cancel(op);
    }

    fn settle(&mut self) {
        loop {
            self.net.settle_with(|from, to, header| self.witness.see(from, to, header));
            if !RANKS.into_iter().any(|me| self.net.lend(me)) {
                break;
            }
        }
    }

    /// What holds at any moment.
    fn check(&self) {
        for me in RANKS {
            let Model { posted, unexpected, .. } = &self.witness.models[me];
            assert_eq!(self.net.protocols[me].has_posted(), !posted.is_empty());

            let mut held = [0; 3];
            let claimed = self.claimed.iter().filter(|claim| claim.0 == me).map(|claim| &claim.2);
            for message in unexpected.iter().chain(claimed) {
                held[message.source.index()] += message.held;
                let early = self.net.outcome(message.send) == Some(Outcome::Sent)
                    && self.synchronous.contains(&message.send);
                assert!(!early, "{:?} ended before it was matched", message.send);
            }
            for (source, held) in (0..).map(PeerId).zip(held) {
                assert_eq!(self.net.protocols[me].counts(source).held_bytes, held as u64);
                assert!(held <= BUDGET + self.net.protocols[me].lent() || source == PeerId::OWN);
            }
        }
    }

    /// Tells each peer that has been lost, receives every message, and cancels every other receive.
    fn wind_down(&mut self) {
        for (me, other) in PAIRS {
            if self.net.lost[other][me] {
                self.step(Step::Lose { me, other });
            }
        }
        self.settle();
        self.check();
        while !self.claimed.is_empty() {
            self.step(Step::ReceiveClaimed { capacity: LARGE });
        }
        for me in RANKS {
            self.empty_queues(me);
        }
        self.settle();
    }

    fn empty_queues(&mut self, me: Rank) {
        // The newest first, so that each is searched for.
        while let Some(&Arrived { label, .. }) = self.witness.models[me].unexpected.last() {
            let pattern = Pattern { context: label.context, ..tagged(label.tag) };
            self.step(Step::Post { me, pattern, capacity: LARGE });
        }
        while let Some(&(_, receive)) = self.witness.models[me].posted.last() {
            self.cancel(receive);
        }
    }

    /// What holds once nothing is left to do.
    fn check_ending(&self) {
        let net = &self.net;
        let mut matched = vec![false; net.buffers.records.len()];
        for &(receive, fate) in self.witness.models.iter().flat_map(|model| &model.fates) {
            match fate {
                Fate::Ends(outcome) => assert_eq!(net.outcome(receive), Some(outcome)),
                Fate::Gets(send) => {
                    matched[send.0] = true;
                    let [me, from] = [receive, send].map(|op| net.buffers.records[op.0].rank);
                    let lost = Some(Outcome::Lost(peer(me, from)));
                    if !(net.lost[me][from] && net.outcome(receive) == lost) {
                        net.assert_received(receive, send);
                    }
                }
            }
        }
        for (op, record) in (0..).map(Op).zip(&net.buffers.records) {
            let outcome = record.outcome.unwrap_or_else(|| panic!("{op:?} never ended"));
            let Some((to, _)) = record.sent else { continue };
            let cut_off = net.lost[record.rank][to];
            let allowed = match outcome {
                Outcome::Sent => matched[op.0] || cut_off,
                Outcome::Cancelled => !matched[op.0] && self.given_up.contains(&op),
                _ => cut_off && outcome == Outcome::Lost(peer(record.rank, to)),
            };
            assert!(allowed, "{op:?} ended as {outcome:?}");
        }
        for (from, to) in PAIRS.into_iter().filter(|&(from, to)| !net.lost[from][to]) {
            let owed = self.witness.owed[from][to];
            assert!(owed < BUDGET / 8, "credit has leaked");
            let lacks = |len| net.protocols[from].lacks_credit(peer(from, to), len);
            let longest = BUDGET - owed - OVERHEAD;
            assert_eq!(net.protocols[to].lent(), 0, "a loan was never paid back");
            assert!(!lacks(longest) && lacks(longest + 1), "the two accounts disagree");
        }
    }
}

/// `PROPTEST_CASES` asks for more cases.
fn runner(cases: u32, seed: u64) -> TestRunner {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    config.rng_seed = RngSeed::Fixed(seed);
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    TestRunner::new(config)
}

/// Returns the most receives, and the most messages, that waited at `B`, the receives in the lane, and the loans.
fn agrees_with_the_model(cases: u32, seed: u64, mix: Mix) -> ((usize, usize), usize, usize) {
    let (most, in_lane, loans) = (Cell::new((0, 0)), Cell::new(0), Cell::new(0));
    let inputs = (select(&[Some(LIMIT), Some(0), None]), select(&[1, 3, 50]), steps(mix));
    let result = runner(cases, seed).run(&inputs, |(eager_limit, room, steps)| {
        let mut run = Run::new(eager_limit, room, if mix.loans == 0 { TERMS } else { LENDING });
        for (at, step) in steps.into_iter().enumerate() {
            run.step(step);
            if at % 8 == 0 {
                run.check();
            }
            let (Model { posted, unexpected, .. }, so_far) = (&run.witness.models[B], most.get());
            most.set((posted.len().max(so_far.0), unexpected.len().max(so_far.1)));
        }
        run.wind_down();
        run.check();
        run.check_ending();
        loans.set(loans.get() + run.witness.loans);
        in_lane.set(in_lane.get() + run.in_lane);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    (most.get(), in_lane.get(), loans.get())
}

#[test]
fn a_flood_of_unexpected_messages_agrees_with_the_model() {
    let ((_, unexpected), ..) = agrees_with_the_model(10, 1, Mix { sends: 70, posts: 20, ..EVEN });
    assert!(unexpected > 40, "{unexpected} messages are too few to exercise the indexes");
}

#[test]
fn a_crowd_of_posted_receives_agrees_with_the_model() {
    let ((posted, _), ..) = agrees_with_the_model(10, 2, Mix { sends: 40, posts: 80, ..EVEN });
    assert!(posted > 40, "{posted} receives are too few to exercise the index");
}

#[test]
fn traffic_with_lost_peers_agrees_with_the_model() {
    agrees_with_the_model(10, 3, Mix { losses: 1, ..EVEN });
}

#[test]
fn receives_in_the_lane_agree_with_the_model() {
    let mix = Mix { sends: 200, posts: 5, deliveries: 20, in_lane: 400, ..EVEN };
    let (_, taken, _) = agrees_with_the_model(25, 5, mix);
    assert!(taken >= 10, "{taken} receives in the lane are too few");
}

#[test]
fn senders_that_wait_for_credit_and_loans_to_them_agree_with_the_model() {
    for losses in [0, 1] {
        let mix = Mix { sends: 200, posts: 20, deliveries: 150, loans: 10, losses, ..EVEN };
        let (.., loans) = agrees_with_the_model(15, 6, mix);
        assert!(loans >= 5, "{loans} loans are too few");
    }
}

/// A garbled frame may pass for a good one, so this asks less: no panic, no breach of the host's
/// contract, bounded memory, and an end to every operation.
#[test]
fn garbled_frames_break_no_contract() {
    // A turn, a byte of `A`'s frame, and bits to flip.
    let garbling = (0..24usize, select(&[0, 0, 0, 4, 8, 16, 24, 25, 31, 32, 39]), 1..16u8);
    let result = runner(60, 4).run(&vec(garbling, 1..4), |garblings| {
        let mut net = Net::new();
        for (me, other) in [(A, B), (B, A)] {
            for capacity in [SMALL, LARGE, LARGE] {
                net.post(me, directed(me, other), capacity);
            }
            let messages = [message(1, MEDIUM), synchronous(1, SMALL), message(1, LARGE)];
            let sends = [messages, messages].concat().into_iter().map(|m| net.send(me, other, m));
            let last = sends.last().unwrap();
            net.cancel(last);
        }
        // A turn moves a frame each way.
        for turn in 0..24 {
            for (from, to) in [(A, B), (B, A)] {
                net.pull_all(from);
                net.flush(from);
                let Some(mut frame) = net.lanes[from][to].frames.pop_front() else { continue };
                for &(_, at, bits) in garblings.iter().filter(|g| (g.0, from) == (turn, A)) {
                    frame[at] ^= bits;
                }
                if !net.lost[to][from] && net.inject(from, to, &frame).is_err() {
                    net.lose(to, from);
                }
            }
            assert!(net.counts(B, A).held_bytes <= BUDGET as u64);
        }
        for (me, other) in [(A, B), (B, A)] {
            net.lose(me, other);
            for _ in 0..8 {
                net.post(me, directed(me, other), LARGE);
            }
            net.pull_all(me);
        }
        assert!(net.buffers.records.iter().all(|record| record.outcome.is_some()));
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}
