//! Windows: what arrives, in which order, and what is refused.
#![allow(unsafe_code)]

use std::{ops::DerefMut, time::Duration};

use nearwire::{Atomic, Error, RemoteWindow, Result, Window, WindowError, WindowKey, Word};

use crate::{
    active::Notes,
    common::{KIB, MIB, pattern},
    on_every_transport, on_sound_links,
    player::{Player, SIZES},
};

const KEY: u64 = 77;
/// Whether a window is of its owner's own memory.
pub const KINDS: [bool; 2] = [false, true];

/// A window, and then the memory that it was lent.
pub struct Owned(pub Window, pub Option<Box<dyn DerefMut<Target = [u8]>>>);

fn open(p: &mut Player, len: usize, lent: bool) -> Owned {
    if !lent {
        return Owned(p.window(len).unwrap(), None);
    }
    let mut room = p.room(len);
    // SAFETY: `Owned` drops the window first, and the cases touch the room only after that.
    Owned(unsafe { p.expose(&raw mut **room) }.unwrap(), Some(room))
}

/// Rank 0 opens a window, and every rank attaches to it.
pub fn share(p: &mut Player, len: usize, lent: bool) -> (Option<Owned>, RemoteWindow) {
    let owned = (p.index == 0).then(|| open(p, len, lent));
    let key = match &owned {
        Some(Owned(window, _)) => {
            for peer in p.peers.clone().into_iter().skip(1) {
                p.send(peer, KEY, &window.key().to_bytes()).unwrap();
            }
            window.key()
        }
        None => p.recv_with(KEY, |_, bytes| WindowKey::from_bytes(bytes)).unwrap().unwrap(),
    };
    let remote = p.attach(&key).unwrap();
    assert_eq!((remote.endpoint(), remote.len()), (p.peers[0], len));
    (owned, remote)
}

#[test]
fn accesses_and_active_messages_share_a_lane() {
    const ROUNDS: usize = 20;
    on_every_transport(2, |p| {
        let notes = Notes::of(p, 1, |message| message.payload().len());
        let (owned, remote) = share(p, 8, true);
        if p.index == 1 {
            for len in 0..ROUNDS {
                p.send_active(remote.endpoint(), 1, &[], &[0; ROUNDS][..len]).unwrap();
                p.atomic(&remote, 0, Atomic::Add(1u64)).unwrap();
            }
            p.flush(remote.endpoint()).unwrap();
        }
        p.meet(p.other());
        if let Some(Owned(window, _)) = &owned {
            assert_eq!(notes.take(p, ROUNDS), Vec::from_iter(0..ROUNDS));
            assert_eq!(contents(window, 0, 8), (ROUNDS as u64).to_ne_bytes());
        }
    });
}

pub fn contents(window: &Window, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    window.read(offset, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, expected: WindowError) {
    match result {
        Err(Error::Window(error)) => assert_eq!(error, expected),
        other => panic!("expected {expected:?}, and got {:?}", other.map(drop)),
    }
}

#[test]
fn puts_and_gets_of_every_size_touch_their_bytes_and_no_others() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (lent, (n, len)) in
            KINDS.into_iter().flat_map(|l| (0..).zip(SIZES).map(move |s| (l, s)))
        {
            let (owned, remote) = share(p, len + 6, lent);
            let whole = [&[0; 3], &pattern::new(n, len)[..], &[0; 3]].concat();
            if let Some(Owned(window, _)) = &owned {
                p.meet(other);
                assert!(contents(window, 0, len + 6) == whole);
                window.write(3, &pattern::new(n + 100, len)).unwrap();
                p.meet(other);
            } else {
                let mut bytes = p.message(n, len);
                p.worker.put(&remote, 3, &bytes).unwrap();
                bytes.fill(0xff);
                p.flush(other).unwrap();
                p.meet(other);
                p.meet(other);
                p.worker.get(&remote, 3, &mut bytes).unwrap();
                pattern::check(n + 100, &bytes);
            }
            p.meet(other);
        }
    });
}

/// Each atomic, and what it leaves of the one before. The first finds zero.
fn script<T: Word>(word: impl Fn(u64) -> T) -> [(Atomic<T>, T); 8] {
    [
        (Atomic::Swap(word(u64::MAX - 1)), word(u64::MAX - 1)),
        (Atomic::Add(word(14)), word(12)),
        (Atomic::Or(word(0xff << 28 | 5)), word(0xff << 28 | 13)),
        (Atomic::And(word(!(1 << 32 | 1))), word(0xef << 28 | 12)),
        (Atomic::Xor(word(6)), word(0xef << 28 | 10)),
        (Atomic::CompareSwap { expected: word(10), new: word(1) }, word(0xef << 28 | 10)),
        (Atomic::CompareSwap { expected: word(0xef << 28 | 10), new: word(7) }, word(7)),
        (Atomic::Swap(word(0)), word(0)),
    ]
}

fn play<T: Word>(p: &mut Player, remote: &RemoteWindow, word: impl Fn(u64) -> T) {
    let mut old = 0;
    for (atomic, new) in script(&word) {
        assert_eq!(p.fetch(remote, 8, atomic).unwrap().into(), old);
        old = new.into();
    }
    for (atomic, new) in script(&word) {
        p.atomic(remote, 8, atomic).unwrap();
        let request = p.start_fetch(remote, 8, Atomic::Or(word(0)));
        assert_eq!(p.wait(request).unwrap().0.data, new.into());
    }
    let mut whole = [1; 24];
    p.worker.get(remote, 0, &mut whole).unwrap();
    assert_eq!(whole, [0; 24], "an atomic has spilled");
}

#[test]
fn every_atomic_does_what_it_says_at_both_widths_for_a_peer_and_the_owner() {
    on_every_transport(2, |p| {
        for lent in KINDS {
            let (_owned, remote) = share(p, 24, lent);
            for turn in 0..2 {
                if p.index == turn {
                    play(p, &remote, |word| word);
                    play(p, &remote, |word| word as u32);
                }
                p.meet(p.other());
            }
        }
    });
}

#[test]
fn atomics_from_every_rank_lose_nothing_and_a_lock_made_of_them_excludes() {
    const EACH: u64 = 20;
    on_every_transport(3, |p| {
        for lent in KINDS {
            let (owned, remote) = share(p, 32, lent);
            let target = remote.endpoint();
            for _ in 0..EACH {
                p.atomic(&remote, 0, Atomic::Add(1u64)).unwrap();
                let take = Atomic::CompareSwap { expected: 0u32, new: 1 };
                while p.fetch(&remote, 8, take).unwrap() != 0 {
                    std::thread::yield_now();
                }
                let mut count = [0; 8];
                p.worker.get(&remote, 16, &mut count).unwrap();
                p.worker.put(&remote, 16, &(u64::from_ne_bytes(count) + 1).to_ne_bytes()).unwrap();
                p.fence(target).unwrap();
                p.atomic(&remote, 8, Atomic::Swap(0u32)).unwrap();
            }
            p.flush_all().unwrap();
            let Some(Owned(window, _)) = &owned else {
                p.meet(target);
                continue;
            };
            (1..3).for_each(|rank| p.meet(p.peers[rank]));
            assert_eq!([0, 16].map(|at| window.load::<u64>(at).unwrap()), [3 * EACH; 2]);
        }
    });
}

#[test]
fn whoever_sees_a_signal_sees_its_bytes() {
    on_every_transport(2, |p| {
        let other = p.other();
        for lent in KINDS {
            let (owned, remote) = share(p, 2 * MIB, lent);
            for (n, len) in (1..).zip(SIZES) {
                if let Some(Owned(window, _)) = &owned {
                    let seen = p.wait_signal(window, 0, other, None, |count| count >= n);
                    assert_eq!(seen.unwrap(), Some(n));
                    pattern::check(n, &contents(window, 64, len));
                } else {
                    p.put_signal(&remote, 64, &pattern::new(n, len), (0, Atomic::Add(1))).unwrap();
                }
                p.meet(other);
            }
        }
    });
}

#[test]
fn a_signal_ends_a_sleep_and_a_timeout_ends_a_wait_for_none() {
    const LONG_ENOUGH_TO_SLEEP: Option<Duration> = Some(Duration::from_millis(3));
    on_every_transport(2, |p| {
        let other = p.other();
        let (owned, remote) = share(p, 8, false);
        if let Some(Owned(window, _)) = &owned {
            for timeout in [Some(Duration::ZERO), LONG_ENOUGH_TO_SLEEP] {
                assert_eq!(p.wait_signal(window, 0, None, timeout, |v| v == 9).unwrap(), None);
            }
            p.meet(other);
            assert_eq!(p.wait_signal(window, 0, None, None, |v| v > 0).unwrap(), Some(1));
            p.send(other, 1, &[]).unwrap();
            p.wait_until(None, |_| {
                window.watch();
                window.load::<u64>(0).unwrap() == 2
            });
            p.send(other, 1, &[]).unwrap();
        } else {
            p.meet(other);
            for _ in 0..2 {
                p.wait_until(LONG_ENOUGH_TO_SLEEP, |_| false);
                p.atomic(&remote, 0, Atomic::Add(1u64)).unwrap();
                p.recv(1, &mut []).unwrap();
            }
        }
    });
}

#[test]
fn a_fence_orders_puts_gets_and_atomics_whatever_carries_them() {
    const LEN: usize = 600 * KIB;
    const END: usize = LEN - 8;
    on_sound_links(2, |p| {
        let other = p.other();
        for lent in KINDS {
            let (_owned, remote) = share(p, LEN, lent);
            if p.index == 1 {
                let (long, mut before, mut word) = (pattern::new(1, LEN), vec![0; LEN], [0; 8]);
                p.scope(|scope| {
                    let _ = scope.start_put(&remote, 0, &long, None);
                    scope.fence(other)?;
                    let _ = scope.start_get(&remote, 0, &mut before);
                    scope.fence(other)?;
                    drop(scope.start_fetch(&remote, END, Atomic::Swap(u64::MAX)));
                    scope.fence(other)?;
                    let _ = scope.start_put(&remote, END, &[2; 8], None);
                    scope.fence(other)?;
                    scope.atomic(&remote, END, Atomic::Add(u64::from_ne_bytes([1; 8])))?;
                    scope.fence(other)?;
                    scope.get(&remote, END, &mut word)
                })
                .unwrap();
                pattern::check(1, &before);
                assert_eq!(word, [3; 8]);
            }
            p.meet(other);
        }
    });
}

#[test]
fn many_started_accesses_end_beside_messages_even_if_their_requests_are_dropped() {
    const PART: usize = 40 * KIB;
    const PARTS: u64 = 32;
    on_sound_links(2, |p| {
        let other = p.other();
        let at = |n: u64| n as usize * PART;
        let (_owned, remote) = share(p, at(PARTS), true);
        if p.index == 0 {
            p.get(1, MIB);
        } else {
            let message = p.start_send(other, 1, pattern::new(0, MIB));
            (0..PARTS).for_each(|n| drop(p.start_put(&remote, at(n), pattern::new(n, PART), None)));
            let flush = p.start_flush(other);
            drop(p.start_get(&remote, 0, vec![0; PART]));
            let gets: Vec<_> =
                (0..PARTS).map(|n| p.start_get(&remote, at(n), vec![0; PART])).collect();
            for (n, get) in (0..).zip(gets) {
                let (status, bytes) = p.wait(get).unwrap();
                assert_eq!((status.source, status.len), (other, PART));
                pattern::check(n, &bytes);
            }
            assert!(p.is_done(&flush) && p.wait(flush).is_ok() && p.wait(message).is_ok());
            p.flush(other).unwrap();
        }
        p.meet(other);
    });
}

#[test]
fn an_access_out_of_bounds_or_misaligned_fails_and_changes_nothing() {
    use WindowError::{Misaligned, OutOfBounds};
    on_every_transport(2, |p| {
        for lent in KINDS {
            let (owned, remote) = share(p, 20, lent);
            for offset in [13, 21, usize::MAX - 3] {
                assert_fails(p.worker.put(&remote, offset, &[1; 8]), OutOfBounds);
                assert_fails(p.worker.get(&remote, offset, &mut [1; 8]), OutOfBounds);
                assert_fails(p.fetch(&remote, offset, Atomic::Add(1u64)), OutOfBounds);
                assert_fails(p.put_signal(&remote, 0, &[1], (offset, Atomic::Add(1))), OutOfBounds);
            }
            assert_fails(p.atomic(&remote, 4, Atomic::Add(1u64)), Misaligned);
            assert_fails(p.fetch(&remote, 2, Atomic::Add(1u32)), Misaligned);
            assert_fails(p.put_signal(&remote, 0, &[1], (4, Atomic::Add(1))), Misaligned);
            let unwaited = p.scope(|scope| {
                drop(scope.start_put(&remote, 20, &[1], None));
                Ok(())
            });
            assert_fails(unwaited, OutOfBounds);
            p.worker.put(&remote, 20, &[]).unwrap();
            p.flush_all().unwrap();
            p.meet(p.other());
            if let Some(Owned(window, _)) = &owned {
                assert_fails(window.write(20, &[1]), OutOfBounds);
                assert_fails(window.load::<u32>(1), Misaligned);
                assert_fails(p.wait_signal(window, 16, None, None, |_| true), OutOfBounds);
                assert_eq!(contents(window, 0, 20), [0; 20]);
            }
        }
    });
}

#[test]
fn a_stale_key_fails_touches_nothing_and_harms_no_other_traffic() {
    const LEN: usize = 100 * KIB;
    on_sound_links(2, |p| {
        let (other, target) = (p.other(), p.peers[0]);
        for lent in KINDS {
            let (owned, stale) = share(p, LEN, lent);
            p.worker.get(&stale, 0, &mut [0; 8]).unwrap();
            p.meet(other);
            let room = owned.and_then(|Owned(_window, room)| room);
            // It takes over the stale one's gate.
            let (fresh, remote) = share(p, 2 * LEN, lent);

            let own_part = p.index * LEN;
            let good = p.start_put(&remote, own_part, pattern::new(1, LEN), None);
            for len in [8, LEN] {
                let put = p.worker.put(&stale, 0, &vec![1; len]);
                assert_fails(put.and_then(|()| p.flush(target)), WindowError::Stale);
                assert_fails(p.worker.get(&stale, 0, &mut vec![0; len]), WindowError::Stale);
            }
            let atomic = p.atomic(&stale, 0, Atomic::Add(1u32));
            assert_fails(atomic.and_then(|()| p.flush_all()), WindowError::Stale);
            assert_fails(p.fetch(&stale, 0, Atomic::Add(1u64)), WindowError::Stale);
            p.wait(good).unwrap();
            p.flush(target).unwrap();
            p.meet(other);
            if let Some(Owned(window, _)) = &fresh {
                (0..2).for_each(|rank| pattern::check(1, &contents(window, rank * LEN, LEN)));
                assert!(room.is_none_or(|room| room.iter().all(|&byte| byte == 0)));
            }
        }
    });
}

/// Where a key has its flags, its gate's block, and each of its words.
const FLAGS: usize = 3;
const BLOCK: usize = 4;
const ID: usize = 5;
const LENGTH: usize = 13;
const ADDRESS: usize = 21;
const GATE: usize = 29;
const HEAP_OFFSET: usize = 37;

fn word(key: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(key[at..at + 8].try_into().unwrap())
}

/// The key with other words, and the checksum to match.
fn forge(key: &[u8], words: &[(usize, u64)]) -> Vec<u8> {
    let mut body = key[..key.len() - 4].to_vec();
    words.iter().for_each(|&(at, word)| body[at..at + 8].copy_from_slice(&word.to_le_bytes()));
    [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()
}

/// Edits of the window's key. Most of them aim at `victim`.
fn forgeries(window: &Window, victim: &Window) -> Vec<Vec<u8>> {
    let (key, victim) = (window.key().to_bytes(), victim.key().to_bytes());
    let aim = [ADDRESS, HEAP_OFFSET].map(|at| (at, word(&victim, at)));
    let with_byte =
        |key: &[u8], at, byte| forge(&[&key[..at], &[byte], &key[at + 1..]].concat(), &[]);
    let mut keys = vec![
        forge(&key, &aim),
        forge(&key, &[(LENGTH, 2 * word(&key, LENGTH))]),
        forge(&key, &[(ADDRESS, word(&key, ADDRESS) + 1)]),
        forge(&key, &[aim[0], aim[1], (GATE, word(&victim, GATE))]),
        with_byte(&key, FLAGS, key[FLAGS] ^ 1),
    ];
    if word(&key, HEAP_OFFSET) != u64::MAX {
        keys.push(forge(&key, &aim[1..]));
        // The window's own bytes imitate a gate that vouches for the forgery.
        let len_and_flags = word(&key, LENGTH) | u64::from(key[FLAGS]) << 58;
        let gate = [word(&key, ID), 0, len_and_flags, aim[0].1, aim[1].1];
        window.write(0, gate.map(u64::to_ne_bytes).as_flattened()).unwrap();
        let key = forge(&key, &[aim[0], aim[1], (GATE, word(&key, HEAP_OFFSET))]);
        keys.extend([0, 1, 31].map(|block| with_byte(&key, BLOCK, block)));
    }
    for impossible in
        [forge(&key, &[(ID, 0)]), forge(&key, &[(GATE, 8)]), with_byte(&key, BLOCK, 32)]
    {
        assert!(matches!(WindowKey::from_bytes(&impossible), Err(Error::Key(_))));
    }
    keys
}

#[test]
fn a_forged_key_reaches_nothing_outside_its_window() {
    on_sound_links(2, |p| {
        let (other, target) = (p.other(), p.peers[0]);
        let windows = (p.index == 0).then(|| [(); 2].map(|()| p.window(4 * KIB).unwrap()));
        let keys = match &windows {
            Some([window, victim]) => {
                let keys =
                    Vec::from_iter(forgeries(window, victim).iter().map(hex::encode)).join(" ");
                p.send(other, KEY, keys.as_bytes()).unwrap();
                keys
            }
            None => p.recv_with(KEY, |_, keys| String::from_utf8(keys.into())).unwrap().unwrap(),
        };
        for key in keys.split(' ') {
            let remote = p.attach(&key.parse().unwrap()).unwrap();
            let last = remote.len() - 8;
            let put = p.worker.put(&remote, last, &[1; 8]).and_then(|()| p.flush(target));
            // The lane and the HCA do not go by the edited fields, and may reach the true window.
            if p.index == 0
                || !(p.setup.needs_rails() || matches!(p.setup.movers, "ring" | "xpmem"))
            {
                assert_fails(put, WindowError::Stale);
                assert_fails(p.worker.get(&remote, last, &mut [0; 8]), WindowError::Stale);
            }
        }
        p.meet(other);
        if let Some([_, victim]) = &windows {
            assert_eq!(contents(victim, 0, 4 * KIB), [0; 4 * KIB]);
        }
    });
}

#[test]
fn an_owner_that_has_gone_is_an_error_and_never_a_hang() {
    on_every_transport(2, |p| {
        let other = p.other();
        let (owned, remote) = share(p, 8, false);
        if p.index == 0 {
            p.meet(other);
            // The window stays open, as it would if the process were killed.
            return std::mem::forget(owned);
        }
        p.fetch(&remote, 0, Atomic::Add(1u64)).unwrap();
        p.meet(other);
        let lost = |result: Result<()>| matches!(result, Err(Error::Peer { .. }));
        let error = std::iter::repeat_with(|| p.fetch(&remote, 0, Atomic::Add(1u64)).map(drop));
        assert!(lost(error.into_iter().find(Result::is_err).unwrap()));
        assert!(lost(p.worker.put(&remote, 0, &[1])) && lost(p.worker.get(&remote, 0, &mut [0])));
        assert!(lost(p.flush_all()) && p.flush_all().is_ok() && lost(p.flush(other)));
        let own = p.window(8).unwrap();
        assert!(lost(p.wait_signal(&own, 0, other, None, |value| value == 1).map(drop)));
    });
}
