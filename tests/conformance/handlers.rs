//! What a handler may do with its worker.

use std::io::Write;

use nearwire::{Atomic, Error, WindowKey};

use crate::{
    active::Notes,
    common::pattern,
    on_every_transport, on_sound_links,
    player::{LARGE, SIZES},
};

const RELAY: u16 = 1;
const LAST: u16 = 2;

/// Rank 1 has never spoken to rank 2, so its first handler opens that link too.
#[test]
fn a_handler_sends_to_a_third_rank_while_it_reads_its_own_message() {
    on_every_transport(3, |p| {
        let peers = p.peers.clone();
        match p.index {
            0 => {
                p.meet(peers[1]);
                for (seed, len) in (0..).zip(SIZES) {
                    let payload = p.message(seed, len);
                    p.send_active(peers[1], RELAY, &seed.to_le_bytes(), &payload).unwrap();
                }
                p.meet(peers[2]);
            }
            1 => {
                let third = peers[2];
                let relayed = Notes::of(p, RELAY, move |message| {
                    let seed = u64::from_le_bytes(message.header().try_into().unwrap());
                    let (worker, payload) = message.split();
                    let send = worker.start_send(third, seed, payload.to_vec());
                    pattern::check(seed, payload);
                    send
                });
                p.meet(peers[0]);
                for send in relayed.take(p, SIZES.len()) {
                    p.wait(send).unwrap();
                }
            }
            _ => {
                for (seed, len) in (0..).zip(SIZES) {
                    let mut room = vec![0; len];
                    assert_eq!(p.recv(seed, &mut room).unwrap().source, peers[1]);
                    pattern::check(seed, &room);
                }
                p.meet(peers[0]);
            }
        }
        p.group.clone().barrier(p).unwrap();
    });
}

#[test]
fn a_handler_posts_the_receive_for_the_message_behind_its_own_and_replaces_itself() {
    on_every_transport(2, |p| {
        let other = p.other();
        let receives = Notes::of(p, RELAY, |message| {
            let (source, worker) = (message.source(), message.worker());
            worker.set_handler(RELAY, |message| message.reply(LAST, &[], b"new").unwrap());
            let doomed = worker.start_recv(99, vec![0; 1]);
            worker.cancel(&doomed);
            assert!(matches!(worker.wait(doomed).unwrap_err().error, Error::Cancelled));
            [8, LARGE].map(|len| worker.start_recv((source, 5), vec![0; len]))
        });
        let answers = Notes::of(p, LAST, |message| message.payload().to_vec());
        p.meet(other);
        if p.index == 0 {
            p.send_active(other, RELAY, &[], &[]).unwrap();
            [8, LARGE].into_iter().for_each(|len| p.put(other, 5, len as u64, len));
            p.send_active(other, RELAY, &[], &[]).unwrap();
            assert_eq!(answers.take(p, 1), [b"new"]);
        } else {
            for receive in receives.take(p, 1).into_iter().flatten() {
                let (status, bytes) = p.wait(receive).unwrap();
                pattern::check(status.data, &bytes);
            }
        }
        p.meet(other);
        assert_eq!(receives.len(), 0, "the old handler has run again");
    });
}

#[test]
fn a_handler_puts_into_a_window_whose_key_it_is_sent() {
    on_sound_links(2, |p| {
        let other = p.other();
        let puts = Notes::of(p, RELAY, |message| {
            let key = WindowKey::from_bytes(message.payload()).unwrap();
            let worker = message.worker();
            let remote = worker.attach(&key).unwrap();
            worker.start_put(&remote, 8, &b"halo"[..], Some((0, Atomic::Add(1))))
        });
        p.meet(other);
        let window = p.window(64).unwrap();
        p.send_active(other, RELAY, &[], &window.key().to_bytes()).unwrap();
        p.wait_signal(&window, 0, other, None, |count| count == 1).unwrap();
        let mut halo = [0; 4];
        window.read(8, &mut halo).unwrap();
        assert_eq!(&halo, b"halo");
        let put = puts.take(p, 1).remove(0);
        p.wait(put).unwrap();
        p.meet(other);
    });
}

#[test]
fn a_call_that_could_block_is_refused_in_a_handler_and_does_nothing() {
    on_every_transport(2, |p| {
        let (other, group) = (p.other(), p.group.clone());
        let refusals = Notes::of(p, RELAY, move |message| {
            let worker = message.worker();
            assert!(!worker.wait_until(None, |_| false));
            assert!(worker.stream(other).unwrap().write(b"x").is_err());
            let pending = worker.start_recv(6, vec![0; 1]);
            let failed = worker.wait(pending).unwrap_err();
            assert!(failed.buffer.is_none(), "the buffer of an unfinished receive was given back");
            [
                failed.error,
                worker.send(other, 5, b"x").unwrap_err(),
                worker.recv(5, &mut [0; 8]).unwrap_err(),
                worker.recv_with(5, |_, _| ()).unwrap_err(),
                worker.scope(|_| Ok(())).unwrap_err(),
                worker.flush(other).unwrap_err(),
                group.barrier(worker).unwrap_err(),
            ]
        });
        p.meet(other);
        p.put(other, 5, 3, 8);
        p.send_active(other, RELAY, &[], &[]).unwrap();
        for error in refusals.take(p, 1).into_iter().flatten() {
            assert!(error.to_string().contains("a handler cannot block"), "{error}");
        }
        assert_eq!(p.get(5, 8).data, 3);
        p.group.clone().barrier(p).unwrap();
        assert_eq!(p.probe(5).ok().flatten(), None);
    });
}
