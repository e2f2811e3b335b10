//! A lane keeps to its own memory, whatever a peer writes there.

use std::{collections::VecDeque, os::fd::AsFd, sync::atomic::Ordering::Relaxed};

use super::Input;
use crate::shm::{
    LINE,
    claim::{Generation, MAX_CHUNKS},
    doorbell::{self, Doorbell},
    fence::Fences,
    lane::{Alarm, DoorbellHandle, Lane},
    ring::{self, Consumer, Producer, PushError},
    segment::{self, Segment},
};

struct NobodySleeps;

impl Alarm for NobodySleeps {
    fn wake(&self) {}
}

/// Drives a lane that leads back to itself, and overwrites words of its ring and doorbell.
pub fn ring(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let capacity = 256 << input.below(8);
    let (file, bell) = (ring::create(capacity).unwrap(), Doorbell::create().unwrap());
    let [memory, bell_memory] = [file.as_fd(), bell.as_fd()]
        .map(|file| Segment::map(file, 0, segment::sealed_len(file).unwrap() as usize).unwrap());
    let header = memory.len() - capacity;
    let doorbell = Doorbell::attach(bell.as_fd()).unwrap();
    let mut lane = Lane {
        outbound: Producer::attach_private(file.as_fd()).unwrap(),
        inbound: Consumer::attach_private(file.as_fd()).unwrap(),
        doorbell: DoorbellHandle { doorbell, lane: input.word() as usize, alarm: NobodySleeps },
        fences: Fences::register(),
    };
    lane.set_span(capacity);

    // What the ring holds, until a word that its two ends rely on is overwritten.
    let mut queue = Some(VecDeque::new());
    while input.has_more() {
        match input.below(9) {
            0 | 1 => {
                let frame = push(&mut lane, input);
                queue.iter_mut().zip(frame).for_each(|(queue, frame)| queue.push_back(frame));
            }
            2 | 3 => {
                let looked = lane.look(|_| ()).map(|frame| frame.map(<[u8]>::len));
                let before = lane.inbound.position();
                let frame = looked.ok().flatten().map(|len| lane.inbound.take(0..len));
                if let Some(queue) = &mut queue {
                    assert_eq!((looked.is_ok(), frame), (true, queue.pop_front().as_deref()));
                }
                if let Some(len) = frame.map(<[u8]>::len) {
                    assert!(looked.is_ok() && len <= lane.outbound.max_frame());
                    assert!(before as usize % capacity + 8 + len <= capacity);
                    assert!(lane.inbound.position() > before);
                }
            }
            4 => {
                let mark = input.word() << 32 ^ input.word();
                memory.word(header + input.below(capacity / LINE) * LINE).store(mark, Relaxed);
                queue = None;
            }
            5 => {
                let line = input.below(header / LINE);
                memory.word(line * LINE).store(input.word(), Relaxed);
                // Only the first holds a count. Flags and claim words must not affect the frames.
                queue = queue.filter(|_| line != 0);
            }
            6 => claim(&lane, input),
            7 => {
                lane.set_span(capacity >> input.below(3));
                lane.outbound.trim();
            }
            _ => {
                bell_memory
                    .word(input.below(bell_memory.len() / 8) * 8)
                    .store(input.word(), Relaxed);
                lane.doorbell.doorbell.answer(|bit| assert!(bit < doorbell::BITS));
                assert!(!lane.doorbell.doorbell.has_rung());
            }
        }
    }
}

/// Returns the frame, if it went in.
fn push(lane: &mut Lane<NobodySleeps>, input: &mut Input<'_>) -> Option<Vec<u8>> {
    let most = lane.outbound.max_frame();
    let (len, aligned) = (input.below(most + 2), input.below(2) == 0);
    let word = (input.word() << 32 ^ input.word()).to_ne_bytes();
    let frame = word.repeat(len / 8 + 1)[..len].to_vec();
    lane.outbound.let_wrap();
    let sent = lane.send(|ring| {
        let pushed = match frame.split_first_chunk() {
            Some((head, body)) if aligned => ring.push_aligned(head, body),
            _ => ring.push(&frame),
        };
        assert_eq!(pushed == Err(PushError::TooLong), len > most);
        pushed
    });
    sent.then_some(frame)
}

/// Each step keeps its promise, whatever the word held before.
fn claim(lane: &Lane<NobodySleeps>, input: &mut Input<'_>) {
    let (slot, generation) = (input.word() as u32, Generation::new(input.word() as u32));
    let (own, helper) = (lane.own_claim(slot), lane.peer_claim(slot));
    match input.below(5) {
        0 => {
            let count = input.word() as u32 & MAX_CHUNKS;
            own.open(generation, count / 2, count);
            assert_eq!(own.settled(), Some(count));
        }
        1 => {
            let before = own.settled();
            own.claim_front();
            assert_eq!(own.settled(), before);
        }
        2 => {
            own.close();
            assert_eq!(helper.claim_back(generation), None);
        }
        3 => {
            if let Some(index) = helper.claim_back(generation) {
                assert!(index < MAX_CHUNKS && own.settled().is_none());
            }
        }
        _ => {
            helper.let_go(input.below(2) == 0);
            assert!(own.settled().is_some_and(|first| first <= MAX_CHUNKS));
        }
    }
}
