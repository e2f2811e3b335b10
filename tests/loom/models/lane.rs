//! Sleep and wake-up, over the shipped `Rings`. A missed wake-up is a deadlock, which loom reports.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed};

use loom::sync::atomic::AtomicU64;

use crate::{
    protocol::{PeerId, wire::Head},
    race::{Race, Reached, explore},
    rings::Rings,
    shm::{
        claim::Generation,
        fence::Fences,
        lane::{CloseReason, Lane},
        link::{Link, Socket},
    },
};

const PEER: PeerId = PeerId(0);
/// The smallest ring: four frames of one line.
const RING_BYTES: usize = 256;

/// The engine's part in waiting: its `round` and `sleep`.
struct Worker {
    rings: Rings,
    socket: Socket,
    sent: u8,
    /// Frames that wait for room.
    backlog: u8,
    /// What each frame carries after its head.
    payload: &'static [u8],
    received: u8,
    sleeps: usize,
}

impl Worker {
    fn pair() -> [Self; 2] {
        Self::pair_over(RING_BYTES)
    }

    /// Two workers that have found their lanes empty.
    fn pair_over(capacity: usize) -> [Self; 2] {
        Link::pair(capacity).map(|(link, doorbell, socket)| {
            let mut rings = Rings::new(doorbell, Fences);
            rings.open(PEER, link);
            let mut worker =
                Self { rings, socket, sent: 0, backlog: 0, payload: &[], received: 0, sleeps: 0 };
            worker.poll();
            worker
        })
    }

    fn lane(&self) -> &Lane<Socket> {
        &self.rings.link(PEER).unwrap().lane
    }

    fn send(&mut self, frames: u8) {
        self.backlog += frames;
        while self.backlog != 0
            && self.rings.get_mut(PEER).unwrap().send(&Head::Short([self.sent; 24]), self.payload)
        {
            self.backlog -= 1;
            self.sent += 1;
        }
    }

    /// Says whether anything happened.
    fn poll(&mut self) -> bool {
        let before = (self.sent, self.received);
        for at in 0..self.rings.poll().len() {
            let peer = self.rings.ready()[at];
            while let Some(frame) = self.rings.reader(peer).unwrap().peek(false).unwrap() {
                assert_eq!(frame[..24], [self.received; 24]);
                self.rings.link_mut(peer).unwrap().lane.inbound.pop();
                self.received += 1;
            }
        }
        self.send(0);
        before != (self.sent, self.received)
    }

    /// Goes straight to sleep whenever it may, which is the engine's worst case.
    fn wait_until(mut self, done: impl Fn(&Self) -> bool) -> Self {
        loop {
            self.rings.prepare_sleep(if self.backlog == 0 { &[] } else { &[PEER] });
            // The engine takes naps until it has done this.
            assert!(self.rings.make_sure());
            let busy = self.poll();
            if done(&self) {
                return self;
            }
            if !busy {
                self.rings.sleep(|| {
                    self.sleeps += 1;
                    self.socket.wait();
                });
            }
        }
    }

    /// Only a polled lane stays in the round once it has been found empty.
    fn is_polling(&mut self) -> bool {
        !self.rings.poll().is_empty()
    }
}

/// A sender, and a receiver that has been sent frames until it polls for them, or `most` frames.
fn warmed_up(most: u8) -> [Worker; 2] {
    let [mut sender, mut receiver] = Worker::pair();
    while !receiver.is_polling() && sender.sent < most {
        sender.send(1);
        receiver.poll();
    }
    [sender, receiver]
}

fn polling() -> [Worker; 2] {
    let [sender, mut receiver] = warmed_up(100);
    assert!(receiver.is_polling());
    [sender, receiver]
}

/// Sends two frames, while the receiver does `first` and then sleeps until it has both.
fn deliver(race: Race, [mut sender, mut receiver]: [Worker; 2], first: fn(&mut Worker)) -> Worker {
    let all = sender.sent + 2;
    let receive = move || {
        first(&mut receiver);
        receiver.wait_until(|receiver| receiver.received == all)
    };
    race.run(move || sender.send(2), receive).1
}

pub(super) fn a_frame_wakes_a_quiet_receiver() {
    static SLEPT: Reached = Reached::never();
    explore(Some(3), |race| SLEPT.note(deliver(race, Worker::pair(), |_| ()).sleeps != 0));
    SLEPT.check();
}

pub(super) fn a_frame_wakes_a_receiver_that_was_polling() {
    static SLEPT: Reached = Reached::never();
    explore(Some(3), |race| SLEPT.note(deliver(race, polling(), |_| ()).sleeps != 0));
    SLEPT.check();
}

pub(super) fn no_frame_is_missed_when_an_idle_lane_stops_being_polled() {
    static STOPPED: Reached = Reached::never();
    explore(Some(3), |race| {
        let [sender, mut receiver] = polling();
        receiver.rings.stop_polling_idle();
        deliver(race, [sender, receiver], |receiver| {
            receiver.rings.stop_polling_idle();
            receiver.poll();
            STOPPED.note(!receiver.is_polling());
        });
    });
    STOPPED.check();
}

pub(super) fn no_frame_is_missed_when_a_lane_starts_being_polled() {
    static RINGS_TO_POLL: std::sync::OnceLock<u8> = std::sync::OnceLock::new();
    explore(None, |_| _ = RINGS_TO_POLL.set(polling()[0].sent));
    explore(Some(3), |race| {
        deliver(race, warmed_up(RINGS_TO_POLL.get().unwrap() - 1), |receiver| _ = receiver.poll());
    });
}

/// Sends one frame more than the ring holds, sleeping for room, while the receiver does `receive`.
fn overfill(race: Race, receive: fn(Worker)) -> Worker {
    let [mut sender, receiver] = Worker::pair();
    sender.send(5);
    assert_eq!(sender.backlog, 1);
    race.run(|| sender.wait_until(|sender| sender.backlog == 0), move || receive(receiver)).0
}

/// The receiver hands room back just once, so there is no second chance.
pub(super) fn room_wakes_a_blocked_sender() {
    static SLEPT: Reached = Reached::never();
    explore(None, |race| {
        let sender = overfill(race, |mut receiver| {
            receiver.rings.reader(PEER).unwrap().peek(false).unwrap().unwrap();
            receiver.rings.link_mut(PEER).unwrap().lane.inbound.pop();
            receiver.rings.reader(PEER).unwrap().peek(false).unwrap().unwrap();
        });
        SLEPT.note(sender.sleeps != 0);
    });
    SLEPT.check();
}

/// The first release uses up the request for room, and its ring may be answered by the last poll.
pub(super) fn a_frame_that_needs_two_releases_wakes_its_sender() {
    static SLEPT: Reached = Reached::never();
    explore(Some(2), |race| {
        let [mut sender, mut receiver] = Worker::pair_over(512);
        // Leaves the ring full from its last line on. One release makes room only for a wrap mark.
        let (one_line, two_lines): (&[u8], &[u8]) = (&[], &[0; 64]);
        for (payload, frames) in [(one_line, 1), (two_lines, 3), (one_line, 8), (two_lines, 1)] {
            sender.payload = payload;
            sender.send(frames);
            if sender.sent == 4 {
                receiver.poll();
            }
        }
        assert_eq!(sender.backlog, 1);
        let release_twice = move || {
            for _ in 0..4 {
                receiver.rings.reader(PEER).unwrap().peek(false).unwrap().unwrap();
                receiver.rings.link_mut(PEER).unwrap().lane.inbound.pop();
            }
        };
        let (sender, ()) =
            race.run(|| sender.wait_until(|sender| sender.backlog == 0), release_twice);
        SLEPT.note(sender.sleeps != 0);
    });
    SLEPT.check();
}

pub(super) fn a_sender_and_a_receiver_never_both_stay_asleep() {
    explore(Some(2), |race| {
        overfill(race, |receiver| _ = receiver.wait_until(|receiver| receiver.received == 5));
    });
}

/// The receiver has read too little to hand any room back, until it passes the wrap mark.
pub(super) fn a_wrap_mark_alone_wakes_the_receiver() {
    explore(Some(2), |race| {
        let [mut sender, mut receiver] = Worker::pair_over(1024);
        let ring = &mut sender.rings.link_mut(PEER).unwrap().lane.outbound;
        ring.set_span(128);
        ring.let_wrap();
        sender.send(2);
        receiver.poll();
        let send = move || {
            sender.send(1);
            assert_eq!(sender.backlog, 1);
            sender.wait_until(|sender| sender.backlog == 0)
        };
        race.run(send, || receiver.wait_until(|receiver| receiver.received == 3));
    });
}

pub(super) fn a_helper_that_lets_go_wakes_the_receiver() {
    for workers in [Worker::pair, polling] {
        explore(None, move |race| {
            let [helper, receiver] = workers();
            receiver.lane().own_claim(0).open(Generation::new(1), 1, 2);
            assert_eq!(helper.lane().peer_claim(0).claim_back(Generation::new(1)), Some(1));
            race.run(
                move || {
                    helper.lane().peer_claim(0).let_go(true);
                    helper.lane().notify();
                },
                || receiver.wait_until(|receiver| receiver.lane().own_claim(0).settled().is_some()),
            );
        });
    }
}

pub(super) fn a_copy_from_a_reused_buffer_sees_the_close() {
    static TRUSTED: Reached = Reached::never();
    static CHANGED: Reached = Reached::never();
    explore(None, |race| {
        let [mut sender, receiver] = Worker::pair();
        // The copy races with the change by design, as a seqlock's reader does.
        let buffer = Rc::new(AtomicU64::new(0));
        let source = Rc::clone(&buffer);
        let ((), (changed, reason)) = race.run(
            move || {
                sender.rings.leave(PEER, CloseReason::Closed);
                buffer.store(1, Relaxed);
            },
            move || (source.load(Relaxed) != 0, receiver.lane().close_reason()),
        );
        assert!(!changed || reason == Some(CloseReason::Closed));
        TRUSTED.note(reason.is_none());
        CHANGED.note(changed);
    });
    TRUSTED.check();
    CHANGED.check();
}
