use std::{collections::VecDeque, os::fd::AsFd, panic::AssertUnwindSafe, thread};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// Payload that would pass for a mark, were it left at the start of a line.
fn decoy(len: usize, seed: u8) -> Vec<u8> {
    (WHOLE | u64::from(seed % 8)).to_ne_bytes().into_iter().cycle().take(len).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Default::default() })]

    #[test]
    fn behaves_like_a_queue(
        capacity in prop::sample::select(vec![16384, 65536, 262144]),
        uses_strings: bool,
        steps in prop::collection::vec((0..3usize, prop_oneof![0..57usize, 0..4088usize, 0..16376usize], 0..200u32), 0..400),
    ) {
        let (mut producer, mut consumer) = channel(capacity).unwrap();
        producer.uses_strings = uses_strings;
        let mut model = VecDeque::new();
        for (n, (step, len, change)) in steps.into_iter().enumerate() {
            match change {
                0..6 => producer.set_span(8192 << change),
                6..16 => _ = producer.trim(),
                _ => {}
            }
            if step < n / 100 % 2 + 1 {
                let frame = decoy(len % producer.max_frame(), n as u8);
                let push_once = |producer: &mut Producer| match frame.split_first_chunk() {
                    Some((head, body)) if n % 2 == 0 => producer.push_aligned(head, body),
                    _ if producer.push_line(&frame, &[]) => Ok(()),
                    _ => producer.push(&frame),
                };
                let mut push = || push_once(&mut producer).or_else(|error| {
                    let end = producer.take_lap_end().ok_or(error)?;
                    producer.set_span(if n % 5 == 0 { end.to_go_on } else { end.least.max(8192 << (n / 50)) });
                    producer.let_wrap();
                    push_once(&mut producer)
                });
                match push() {
                    Ok(()) => model.push_back(frame),
                    Err(_) if model.is_empty() => {
                        prop_assert_eq!(consumer.peek().unwrap(), None);
                        push().unwrap();
                        model.push_back(frame);
                    }
                    Err(error) => prop_assert_eq!(error, PushError::Full),
                }
            } else {
                prop_assert_eq!(consumer.peek().unwrap().map(<[u8]>::to_vec), model.pop_front());
                consumer.pop();
            }
        }
    }
}

#[test]
fn frames_cross_threads_in_order() {
    let (mut producer, mut consumer) = channel(4096).unwrap();
    let frame = |n: usize| decoy(n * 37 % 1000, n as u8);
    let writer = thread::spawn(move || {
        for n in 0..20_000 {
            while producer.push(&frame(n)).is_err() {
                thread::yield_now();
            }
        }
    });
    for n in 0..20_000 {
        while consumer.peek().unwrap().is_none() {
            thread::yield_now();
        }
        assert_eq!(consumer.peek().unwrap().unwrap(), frame(n));
        consumer.pop();
    }
    writer.join().unwrap();
}

#[test]
fn a_frame_that_can_never_fit_is_told_from_a_full_ring() {
    let (mut producer, _consumer) = channel(256).unwrap();
    assert_eq!(producer.push(&[0; 57]), Err(PushError::TooLong));
    assert_eq!(producer.push_with(usize::MAX, |_| ()), Err(PushError::TooLong));
    (0..4).for_each(|_| producer.push(&[0; 56]).unwrap());
    assert_eq!(producer.push(&[]), Err(PushError::Full));
}

#[test]
fn a_full_ring_stays_full_until_an_eighth_is_free() {
    let (mut producer, mut consumer) = channel(1 << 20).unwrap();
    let frame = [0; 4088];
    while producer.push(&frame).is_ok() {}
    let mut taken = 0;
    while producer.push(&frame).is_err() {
        assert!(consumer.peek().unwrap().is_some());
        consumer.pop();
        taken += footprint(frame.len());
    }
    // The last frame is handed back only by the next look.
    assert_eq!(taken, (1 << 17) + footprint(frame.len()));
}

#[test]
fn each_end_is_taken_once() {
    let file = create(256).unwrap();
    let _ends = (
        Producer::attach_private(file.as_fd()).unwrap(),
        Consumer::attach_private(file.as_fd()).unwrap(),
    );
    assert!(Producer::attach_private(file.as_fd()).is_err());
    assert!(Consumer::attach_private(file.as_fd()).is_err());
}

#[test]
fn odd_capacities_and_foreign_files_are_refused() {
    for capacity in [0, 128, 1000, 1 << 31, usize::MAX] {
        assert!(create(capacity).unwrap_err().to_string().contains("power of two"));
    }
    assert!(Consumer::attach_private(std::fs::File::open("/dev/null").unwrap().as_fd()).is_err());
}

#[test]
fn a_writer_that_panics_leaves_nothing_behind() {
    let (mut producer, mut consumer) = channel(4096).unwrap();
    let interrupted = std::panic::catch_unwind(AssertUnwindSafe(|| {
        producer.push_with(512, |room| {
            room.copy_from_slice(&decoy(512, 1));
            panic!("half written");
        })
    }));
    assert!(interrupted.is_err());
    producer.push(b"next").unwrap();
    assert_eq!(consumer.peek().unwrap(), Some(&b"next"[..]));
    consumer.pop();
    assert_eq!(consumer.peek().unwrap(), None);
}

#[test]
fn marks_that_no_producer_writes_are_corrupt() {
    for mark in [1, WRAP, WHOLE | 2000, PARTIAL | 2000, 4 << 32, u64::MAX] {
        let (producer, mut consumer) = channel(4096).unwrap();
        producer.segment().word(FRAMES).store(mark, Relaxed);
        assert_eq!(consumer.peek(), Err(Corrupt), "{mark:#x}");
    }
}
