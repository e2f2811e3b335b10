//! The simulated cards, driven by hand: they must be as strict and as unkind as they claim.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use super::{Cause, Failure, Fault, Layout, Rail, Rank, Sim};
use crate::{
    Atomic, Error, WindowError, WindowKey,
    rdma::{
        nic::{
            self, Arrived, Completion, LONGEST_FRAME, Nic, QueuePair, RETRY_SPAN, SEND_QUEUE, Span,
            Work,
        },
        rail::{Path, pair},
        registry::{Access, Pinned},
    },
    transport::simulated::rails::Card,
};

const MOMENT: Duration = Duration::from_millis(1);

/// Two queue pairs on one card that are joined to each other, and some registered bytes.
struct Bench {
    card: Card,
    path: Path,
    from: QueuePair,
    to: QueuePair,
    pinned: Option<Arc<Pinned>>,
    bytes: Vec<u8>,
}

impl Bench {
    fn new(rank: &Rank) -> Self {
        let mut card = Card::new(rank.port.clone(), [1e9].into_iter(), false);
        let address = [card.rails()[0].address.clone()];
        let (path, bytes) = (pair(&address, &address, true)[0], vec![7; 4 << 20]);
        let (from, to) = join(&mut card, &path);
        let start = bytes.as_ptr().expose_provenance();
        let pinned = card.registry().pin(start, bytes.len(), Access::Buffer).ok();
        Self { card, path, from, to, pinned, bytes }
    }

    fn span(&self, len: usize) -> Span {
        self.pinned.as_ref().unwrap().span(0, self.bytes.as_ptr().addr(), len)
    }

    fn frame(&self, number: u32) -> Work {
        Work::Frame(self.span(8), number)
    }

    fn read(&self, len: usize) -> Work {
        let (to, key) = (self.span(len), self.pinned.as_ref().unwrap().keys[0].1);
        Work::Read(to, Span { key, ..to })
    }

    fn post(&mut self, count: usize, signal: bool, work: impl Fn(&Self, u32) -> Work) {
        for id in 0..count as u32 {
            let work = work(self, id);
            // SAFETY: the bytes outlive the card, which touches only what is registered.
            let _ = unsafe { self.card.post(self.from, id.into(), signal, work) };
        }
    }

    /// The numbers of the frames that have come, whose slots are released, and the results.
    fn poll(&mut self) -> (Vec<u32>, Vec<Result<(), nic::Fault>>) {
        let (mut all, mut frames, mut results) = (Vec::new(), Vec::new(), Vec::new());
        while self.card.poll(0, &mut all) {}
        for completion in all {
            match completion {
                Completion::Frame { frame, number, .. } => {
                    frames.push(number);
                    self.card.release(frame);
                }
                Completion::Done { result, .. } => results.push(result),
                Completion::Datagram { .. } => {}
            }
        }
        (frames, results)
    }
}

fn join(card: &mut Card, path: &Path) -> (QueuePair, QueuePair) {
    let [a, b] = [(); 2].map(|()| card.create(0, true).unwrap());
    card.connect(a, path, b.number, 0xff_fffe).unwrap();
    card.connect(b, path, a.number, 0xff_fffe).unwrap();
    (a, b)
}

fn run(faults: &[Fault], body: impl Fn(&mut Bench, &Rank)) -> Result<(), Failure> {
    // The worker's service would take the card's completions.
    let config = crate::Config::default().set("NEARWIRE_SERVICE", "off").unwrap();
    let sim = Sim::new(1).config(config).rails([Rail::gbps(8)]).faults(faults.iter().copied());
    let run = sim.run(|rank| {
        let mut bench = Bench::new(rank);
        body(&mut bench, rank);
        rank.work(MOMENT);
        Ok(())
    });
    run.map(drop)
}

#[test]
fn every_misuse_of_a_card_fails_the_run() {
    type Misuse = fn(&mut Bench, &Rank);
    let misuses: [(&str, Misuse); 11] = [
        ("send queue", |b, rank| {
            // Unsignalled requests keep their places, however long ago they were acknowledged.
            b.post(SEND_QUEUE, false, |_, _| Work::Probe);
            rank.work(MOMENT);
            b.post(1, true, |_, _| Work::Probe);
        }),
        ("completion queue", |b, _| {
            for _ in 0..b.card.rails()[0].requests / SEND_QUEUE + 1 {
                b.from = join(&mut b.card, &b.path).0;
                b.post(SEND_QUEUE, false, |_, _| Work::Probe);
            }
        }),
        ("more reads", |b, _| b.post(usize::from(b.path.reads) + 1, true, |b, _| b.read(8))),
        ("too long", |b, _| b.post(1, true, |b, _| b.read(b.card.rails()[0].longest + 1))),
        ("too long", |b, _| {
            b.post(1, true, |b, number| Work::Frame(b.span(LONGEST_FRAME + 1), number))
        }),
        ("too long", |b, _| _ = b.card.send_datagram(&b.path, &[0; 1025])),
        ("does not cover", |b, _| {
            b.post(1, true, |b, _| Work::Frame(Span { address: 64, ..b.span(8) }, 0));
        }),
        ("deregistered", |b, _| {
            b.post(1, true, |b, _| b.read(8));
            b.pinned = None;
        }),
        ("not connected", |b, _| {
            b.from = b.card.create(0, true).unwrap();
            b.post(1, true, |_, _| Work::Probe);
        }),
        ("does not hold", |b, _| b.card.release(Arrived { rail: 0, slot: 0, len: 0 })),
        ("lost a slot", |b, rank| {
            b.post(1, true, Bench::frame);
            rank.work(MOMENT);
            b.card.destroy(b.to);
            b.poll();
        }),
    ];
    for (expected, misuse) in misuses {
        let cause = run(&[], misuse).err().map(|failure| failure.cause().clone());
        let named =
            matches!(&cause, Some(Cause::Breach { message, .. }) if message.contains(expected));
        assert!(named, "{expected}: {cause:?}");
    }
}

#[test]
fn a_receiver_with_no_slots_is_waited_for_however_long() -> Result<(), Failure> {
    run(&[Fault::TinyRings { bytes: 256 }], |b, rank| {
        b.post(6, true, Bench::frame);
        rank.work(100 * RETRY_SPAN);
        assert_eq!(b.poll(), (vec![0, 1, 2, 3], vec![Ok(()); 4]));
        rank.work(MOMENT);
        assert_eq!(b.poll(), (vec![4, 5], vec![Ok(()); 2]));
    })
}

#[test]
fn a_card_repeats_what_was_lost_and_its_peer_drops_the_duplicate() -> Result<(), Failure> {
    (0..4).try_for_each(|packet| {
        run(&[Fault::LostPacket { from: 0, to: 0, packet }], |b, rank| {
            b.post(2, true, Bench::frame);
            rank.work(RETRY_SPAN);
            assert_eq!(b.poll(), (vec![0, 1], vec![Ok(()); 2]));
        })
    })
}

#[test]
fn a_cut_exceeds_the_retries_and_flushes_even_what_has_arrived() -> Result<(), Failure> {
    // The first acknowledgement.
    let cut = Fault::CutRail { host: 0, rail: 0, packet: 2, lasting: Duration::MAX };
    run(&[cut], |b, rank| {
        b.post(2, false, Bench::frame);
        rank.work(RETRY_SPAN - MOMENT);
        assert_eq!(b.poll(), (vec![0], vec![]));
        rank.work(2 * MOMENT);
        let faults = ["transport retry counter exceeded", "Work Request Flushed Error"];
        assert_eq!(b.poll().1, faults.map(|why| Err(nic::Fault::Link(why))));
    })
}

#[test]
fn a_late_packet_holds_up_its_own_queue_pair_and_no_other() -> Result<(), Failure> {
    run(&[Fault::LatePacket { from: 0, to: 0, packet: 0, by: MOMENT }], |b, rank| {
        b.post(2, true, Bench::frame);
        b.from = join(&mut b.card, &b.path).0;
        b.post(1, true, |b, _| b.frame(9));
        rank.work(2 * MOMENT);
        assert_eq!(b.poll().0, [9, 0, 1]);
    })
}

#[test]
fn a_read_of_bytes_that_are_no_longer_registered_is_refused() -> Result<(), Failure> {
    run(&[], |b, rank| {
        let theirs = b.card.registry().pin(b.bytes.as_ptr().addr(), 8, Access::Source).unwrap();
        let (to, key) = (b.span(8), theirs.keys[0].1);
        b.post(1, true, |_, _| Work::Read(to, Span { key, ..to }));
        drop(theirs);
        rank.work(MOMENT);
        assert_eq!(b.poll().1, [Err(nic::Fault::Access)]);
    })
}

#[test]
fn a_port_that_gets_a_new_lid_is_found_again() -> Result<(), Failure> {
    let sim = Sim::new(2).layout(Layout::default().ranks_per_host(1)).rails([Rail::gbps(8)]);
    let run = sim.run(|rank| {
        let other = rank.peer(1 - rank.index());
        for round in 0..2 {
            rank.worker.send(other, round, &[])?;
            rank.worker.recv((other, round), &mut [])?;
            if (rank.index(), round) == (0, 0) {
                rank.port.medium.lock().cards.renumber(0);
            }
        }
        Ok(rank.worker.stats(other)?.rails[0].reconnects)
    })?;
    assert_eq!(run.results[0], Some(1));
    Ok(())
}

#[test]
fn a_card_that_fails_under_its_owners_atomic_gives_its_words_back() -> Result<(), Failure> {
    let sim = Sim::new(2).layout(Layout::default().ranks_per_host(1)).rails([Rail::gbps(8)]);
    let run = sim.run(|rank| {
        let (other, worker) = (rank.peer(1 - rank.index()), &mut rank.worker);
        if rank.port.rank == 0 {
            let window = worker.window(8)?;
            worker.send(other, 0, &window.key().to_bytes())?;
            worker.recv(other, &mut [])?;
            rank.port.medium.lock().cards.break_loopback(0);
            let unknown = window.fetch(0, Atomic::Add(100u64));
            assert!(matches!(unknown, Err(Error::Window(WindowError::Interrupted))), "{unknown:?}");
            assert_eq!(window.fetch(0, Atomic::Add(100u64))?, 110);
            worker.send(other, 0, &[])?;
            worker.recv(other, &mut [])?;
            return Ok(window.load::<u64>(0)?);
        }
        let key = worker.recv_with(other, |_, key| WindowKey::from_bytes(key))??;
        let window = worker.attach(&key)?;
        (0..10).try_for_each(|_| worker.fetch(&window, 0, Atomic::Add(1u64)).map(drop))?;
        worker.send(other, 0, &[])?;
        worker.recv(other, &mut [])?;
        // The card refuses these. They take effect only in their order.
        for expected in 210u64..250 {
            worker.atomic(&window, 0, Atomic::CompareSwap { expected, new: expected + 1 })?;
        }
        worker.flush_all()?;
        worker.send(other, 0, &[])?;
        Ok(worker.stats(other)?.rails[0].failures)
    })?;
    assert_eq!(run.results, [Some(250), Some(1)]);
    Ok(())
}
