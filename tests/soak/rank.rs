//! One life of one rank.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use nearwire::{Context, Endpoint, Error, Worker};

use crate::{
    common::{machine, pattern},
    conversation::{Conversation, HANDLER, PART, PARTS, length, seed},
    roster,
};

const BETWEEN_ROLLS: Duration = Duration::from_millis(100);
/// A conversation that stands still for so long has hung.
const HANG: Duration = Duration::from_secs(60);

pub fn live(life: usize) {
    let mut worker = Context::new().unwrap().worker().unwrap();
    let window = match life % 2 {
        0 => worker.window(PARTS * PART),
        // SAFETY: the bytes are never freed, and only peers touch them.
        _ => unsafe {
            worker.expose(bytemuck::cast_slice_mut(vec![0u64; PARTS * PART / 8].leak()))
        },
    };
    let window = window.unwrap();
    let handled = check_active_messages(&mut worker, life);
    roster::publish(life, &window.key());

    let (mut conversations, mut ended, mut checked) = (BTreeMap::new(), Vec::new(), 0);
    while roster::is_listed(life) {
        ended.retain(|&(other, peer)| {
            let is_lost = worker.check(peer).is_err();
            checked += if is_lost { take_last_messages(&mut worker, peer, other, life) } else { 0 };
            !is_lost
        });
        for other in roster::listed().filter(|&other| other != life) {
            if !conversations.contains_key(&other)
                && let Some(key) = roster::key(other)
            {
                let window = worker.attach(&key).unwrap();
                conversations.insert(other, Conversation::new(life, other, window));
            }
        }
        // Some compute between rolls, so that the service thread works in the middle of everything.
        std::thread::sleep(BETWEEN_ROLLS / 4 * u32::from(life.is_multiple_of(3)));
        let start = Instant::now();
        while start.elapsed() < BETWEEN_ROLLS {
            let before = checked;
            conversations.retain(|&other, conversation| {
                let end = conversation.advance(&mut worker).map(|count| checked += count);
                if let Err(error) = &end {
                    let is_loss = matches!(error, Error::Peer { .. } | Error::Window(_));
                    let is_due = !roster::is_listed(other) || !roster::is_listed(life);
                    assert!(is_loss && is_due, "life {life} with life {other}: {error}");
                    ended.push((other, conversation.window.endpoint()));
                }
                let stood = conversation.moved.map(|moved| moved.elapsed());
                let has_hung = stood.iter().any(|&time| time > machine::stretch(HANG));
                assert!(!has_hung, "life {life} with {other}: {stood:?}\n{}", worker.report());
                end.is_ok()
            });
            let mut looks = 0;
            let patience = Duration::from_millis((checked == before).into());
            worker.wait_until(Some(patience), |worker| {
                looks += 1;
                looks > 1 && worker.progress()
            });
        }
    }
    drop((conversations, window, worker));
    println!("\nchecked {}", checked + handled.load(Relaxed));
}

/// A lost peer's messages are kept until they are received. Returns how many had come whole.
fn take_last_messages(worker: &mut Worker, peer: Endpoint, from: usize, to: usize) -> u64 {
    let mut checked = 0;
    while let Ok(Some(status)) = worker.probe(peer) {
        let mut bytes = vec![0; status.len];
        if worker.recv(peer, &mut bytes).is_ok() {
            pattern::check(seed(from, to, status.tag), &bytes);
            checked += 1;
        }
    }
    checked
}

/// Returns a count of those that it has checked.
fn check_active_messages(worker: &mut Worker, life: usize) -> Arc<AtomicU64> {
    let (handled, mut counts) = (Arc::<AtomicU64>::default(), HashMap::new());
    let checked = Arc::clone(&handled);
    worker.set_handler(HANDLER, move |message| {
        let [from, number]: [u64; 2] = bytemuck::pod_read_unaligned(message.header());
        let count = counts.entry(from).or_insert(0);
        // A life that ends takes its unfinished sends with it, and we may be leaving too.
        if number > *count && !(roster::is_listed(from as usize) && roster::is_listed(life)) {
            *count = number;
        }
        let seed = !seed(from as usize, life, *count);
        assert_eq!((number, message.payload().len()), (*count, length(seed, 16)), "from {from}");
        pattern::check(seed, message.payload());
        *count += 1;
        checked.fetch_add(1, Relaxed);
    });
    handled
}
