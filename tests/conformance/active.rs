//! Active messages.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex},
};

use nearwire::{ActiveMessage, Buffer, Error, Filter, Payload};

use crate::{
    common::{KIB, MIB, pattern},
    on_every_transport,
    player::{LARGE, Player, SIZES},
};

const ASK: u16 = 3;
const ANSWER: u16 = u16::MAX;
const HEADERS: [usize; 4] = [0, 8, 200, 8 * KIB];

/// What a handler has noted, in order.
pub struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T: Send + 'static> Notes<T> {
    pub fn of(
        p: &mut Player,
        id: u16,
        mut note: impl FnMut(&mut ActiveMessage<'_>) -> T + Send + 'static,
    ) -> Self {
        let notes = Self(Arc::default());
        let list = Arc::clone(&notes.0);
        p.set_handler(id, move |message| {
            let note = note(message);
            list.lock().unwrap().push(note);
        });
        notes
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn take(&self, p: &mut Player, count: usize) -> Vec<T> {
        p.wait_until(None, |_| self.len() >= count);
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn whole(message: &mut ActiveMessage<'_>) -> (Vec<u8>, Payload) {
    (message.header().to_vec(), message.keep())
}

fn echo(message: &mut ActiveMessage<'_>) {
    message.reply(ANSWER, message.header(), message.payload()).unwrap();
}

/// Every header with every payload, each with its seed.
fn shapes() -> Vec<(u64, (usize, usize))> {
    let sizes = SIZES.into_iter().chain([8 * KIB - 8, 8 * KIB]);
    (0..).zip(sizes.flat_map(|len| HEADERS.map(|header| (header, len)))).collect()
}

fn check_shapes(got: &[(Vec<u8>, Payload)]) {
    assert_eq!(got.len(), shapes().len());
    for ((seed, lens), (header, payload)) in shapes().into_iter().zip(got) {
        assert_eq!((header.len(), payload.len()), lens);
        pattern::check(!seed, header);
        pattern::check(seed, payload);
    }
}

fn refusal(p: &mut Player) -> (u16, &'static str) {
    let (other, mut result) = (p.other(), Ok(()));
    p.wait_until(None, |worker| {
        result = worker.check(other);
        result.is_err()
    });
    let Err(Error::Unhandled { endpoint, id, cause, .. }) = result else { panic!("{result:?}") };
    assert_eq!(endpoint, other);
    (id, cause)
}

#[test]
fn every_shape_of_message_is_handled_in_order_and_can_be_kept() {
    on_every_transport(2, |p| {
        let notes = Notes::of(p, ASK, whole);
        p.meet(p.other());
        // Both send at once, and then each to itself.
        for to in [p.other(), p.peers[p.index]] {
            let payloads: Vec<_> =
                shapes().iter().map(|&(n, (_, len))| p.message(n, len)).collect();
            p.scope(|scope| {
                for ((seed, (header, _)), payload) in shapes().into_iter().zip(&payloads) {
                    let _ = scope.start_send_active(to, ASK, &pattern::new(!seed, header), payload);
                }
                Ok(())
            })
            .unwrap();
            check_shapes(&notes.take(p, shapes().len()));
        }
    });
}

#[test]
fn every_shape_of_reply_comes_back_from_a_peer_that_waits_for_a_tag() {
    on_every_transport(2, |p| {
        let other = p.other();
        let mut owned = false;
        p.set_handler(ASK, move |message| {
            assert_eq!(message.source(), other);
            owned = !owned;
            if !owned {
                return echo(message);
            }
            let payload = message.keep();
            assert!(message.payload().is_empty());
            message.reply_owned(ANSWER, message.header(), payload).unwrap();
        });
        let answers = Notes::of(p, ANSWER, whole);
        p.meet(other);
        if p.index == 1 {
            return assert_eq!(p.get(Filter::any(), 8).tag, 5);
        }
        for (seed, (header, len)) in shapes() {
            let payload = p.message(seed, len);
            p.send_active(other, ASK, &pattern::new(!seed, header), &payload).unwrap();
        }
        check_shapes(&answers.take(p, shapes().len()));
        p.put(other, 5, 0, 8);
    });
}

#[test]
fn a_large_payload_lands_where_its_handler_chooses() {
    on_every_transport(2, |p| {
        let other = p.other();
        let mut rooms: Vec<_> = (0..3).map(|_| Some(p.buffer(2 * MIB).unwrap())).collect();
        let starts: Vec<_> = rooms.iter().flatten().map(|room| room.as_ptr()).collect();
        let kept = Notes(Arc::default());
        let list = Arc::clone(&kept.0);
        p.set_placing_handler(
            ASK,
            move |source, header, len| {
                assert!(source == other && len > 8 * KIB);
                rooms.get_mut(usize::from(header[0]))?.take()
            },
            move |message| list.lock().unwrap().push(message.keep()),
        );
        p.meet(other);
        let cases = [(2, 8 * KIB + 1), (0, 8 * KIB), (0, 100 * KIB), (9, LARGE), (1, MIB + 3)];
        for (room, len) in cases {
            let payload = p.message(room.into(), len);
            p.send_active(other, ASK, &[room], &payload).unwrap();
        }
        for ((room, len), payload) in cases.into_iter().zip(kept.take(p, cases.len())) {
            assert_eq!(payload.len(), len);
            pattern::check(room.into(), &payload);
            let landed = payload.into_buffer::<Buffer>().ok().map(|buffer| buffer.as_ptr());
            assert_eq!(landed, starts.get(usize::from(room)).copied().filter(|_| len > 8 * KIB));
        }
    });
}

#[test]
fn a_message_with_a_removed_handler_or_no_room_is_its_senders_error_and_harms_no_other() {
    on_every_transport(2, |p| {
        let other = p.other();
        let notes = Notes::of(p, ASK, whole);
        p.set_placing_handler(7, |_, _, len| Some(vec![0; len - 1]), |_| panic!("it has no room"));
        p.set_handler(8, |_| panic!("it was removed"));
        [8, 900, 4].into_iter().for_each(|id| p.remove_handler(id));
        p.meet(other);
        if p.index == 1 {
            assert_eq!(*notes.take(p, 1)[0].1, *b"after");
            return p.meet(other);
        }
        for (id, len, why) in [
            (8, 0, "no handler"),
            (900, 8, "no handler"),
            (4, LARGE, "no handler"),
            (7, LARGE, "no room"),
        ] {
            let payload = p.message(0, len);
            p.send_active(other, id, b"header", &payload).unwrap();
            let (refused, cause) = refusal(p);
            assert!(refused == id && cause.contains(why), "{id}: {cause}");
            p.check(other).unwrap();
        }
        let long = p.send_active(other, ASK, &[0; 8 * KIB + 1], b"").unwrap_err();
        assert!(long.to_string().contains("header is longer than 8 KiB"));
        p.send_active(other, ASK, b"", b"after").unwrap();
        p.meet(other);
    });
}

#[test]
fn messages_that_come_before_their_handlers_are_kept_in_order_and_hold_up_no_other() {
    on_every_transport(2, |p| {
        let other = p.other();
        for to in [other, p.peers[p.index]] {
            let ids = if to == other { [10, 11, 12] } else { [20, 21, 22] };
            let mut sends = Vec::new();
            for (seed, (header, len)) in shapes() {
                let (header, payload) = (pattern::new(!seed, header), pattern::new(seed, len));
                sends.push(p.start_send_active(to, ids[seed as usize % 2], &header, payload));
            }
            let passing = Notes::of(p, ids[2], |_| ());
            p.send_active(to, ids[2], b"", b"").unwrap();
            passing.take(p, 1);

            let notes = Notes(Arc::default());
            for id in [ids[1], ids[0]] {
                let list = Arc::clone(&notes.0);
                p.set_handler(id, move |message| list.lock().unwrap().push(whole(message)));
            }
            check_shapes(&notes.take(p, shapes().len()));
            sends.into_iter().for_each(|send| drop(p.wait(send).unwrap()));
            p.check(to).unwrap();
            p.meet(other);
        }
    });
}

#[test]
fn a_handler_that_is_set_amid_other_messages_gets_its_own_with_their_headers() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            let mut sends = Vec::new();
            for (seed, (header, len)) in shapes() {
                let (header, payload) = (pattern::new(!seed, header), pattern::new(seed, len));
                sends.push(p.start_send_active(other, ANSWER, &header, payload));
            }
            for n in 0..40 {
                sends.push(p.start_send_active(other, ASK, &[n], vec![n; 20 * KIB]));
            }
            sends.into_iter().for_each(|send| drop(p.wait(send).unwrap()));
            return p.meet(other);
        }
        let kept = Notes(Arc::default());
        let mut list = Some(Arc::clone(&kept.0));
        let asked = Notes::of(p, ASK, move |message| {
            if let Some(list) = list.take() {
                let note = move |it: &mut ActiveMessage<'_>| list.lock().unwrap().push(whole(it));
                message.worker().set_handler(ANSWER, note);
            }
            (message.header().to_vec(), message.payload()[0])
        });
        check_shapes(&kept.take(p, shapes().len()));
        assert!(asked.take(p, 40).into_iter().eq((0..40).map(|n| (vec![n], n))));
        p.meet(other);
    });
}

#[test]
fn a_worker_that_closes_without_the_handler_tells_the_sender() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            p.send_active(other, ASK, b"", b"early").unwrap();
        }
        p.meet(other);
        if p.index == 0 {
            assert_eq!(refusal(p).0, ASK);
        }
    });
}

#[test]
fn a_panic_in_a_handler_reaches_the_caller_and_costs_only_its_message() {
    on_every_transport(2, |p| {
        let other = p.other();
        let notes = Notes::of(p, ASK, |message| {
            if message.header() == b"bad" {
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new(message.payload().len()));
            }
            message.payload().len()
        });
        p.meet(other);
        for len in [8, LARGE] {
            if p.index == 0 {
                p.recv(1, &mut []).unwrap();
                let payload = p.message(0, len);
                p.send_active(other, ASK, b"bad", &payload).unwrap();
                assert_eq!(refusal(p), (ASK, "the handler panicked"));
                p.send_active(other, ASK, b"", &payload).unwrap();
            } else {
                p.send(other, 1, &[]).unwrap();
                let panic = catch_unwind(AssertUnwindSafe(|| p.wait_until(None, |_| false)));
                assert_eq!(panic.unwrap_err().downcast_ref(), Some(&len));
                assert_eq!(notes.take(p, 1), [len]);
            }
        }
    });
}

#[test]
fn peers_that_flood_each_other_with_requests_get_every_reply() {
    const COUNT: u32 = 1500;
    on_every_transport(2, |p| {
        let other = p.other();
        p.set_handler(ASK, echo);
        let answers = Notes::of(p, ANSWER, |message| message.header().to_vec());
        p.meet(other);
        // Twice the credit, and twice what may be owed.
        let payload: Arc<[u8]> = pattern::new(0, 4 * KIB).into();
        for n in 0..COUNT {
            drop(p.start_send_active(other, ASK, &n.to_le_bytes(), Arc::clone(&payload)));
        }
        assert_eq!(answers.len(), 0, "a handler ran inside a call that only starts a send");
        let headers = answers.take(p, COUNT as usize);
        assert!(headers.into_iter().eq((0..COUNT).map(u32::to_le_bytes)));
        p.meet(other);
    });
}

#[test]
fn a_peer_that_reads_no_replies_is_not_served_and_is_held_to_its_credit() {
    const COUNT: usize = 1200;
    on_every_transport(2, |p| {
        let other = p.other();
        let reply: Arc<[u8]> = vec![0; MIB].into();
        let asked = Notes::of(p, ASK, move |message| {
            if message.header() == b"long" {
                assert!(Arc::strong_count(&reply) <= 3, "more than 3 MiB of replies wait");
                message.reply_owned(ANSWER, b"", Arc::clone(&reply)).unwrap();
            }
        });
        let answers = Notes::of(p, ANSWER, |_| ());
        p.meet(other);
        if p.index == 0 {
            // Starting a send runs no handler, so no reply is taken until the wait.
            let payload: Arc<[u8]> = vec![0; 4 * KIB].into();
            for n in 0..COUNT {
                let header: &[u8] = if n < 10 { b"long" } else { b"" };
                drop(p.start_send_active(other, ASK, header, Arc::clone(&payload)));
            }
            answers.take(p, 10);
        } else {
            p.wait_until(None, |worker| {
                assert!(worker.stats(other).unwrap().unexpected_bytes <= 3 * MIB as u64);
                asked.len() == COUNT
            });
        }
        p.meet(other);
    });
}

#[test]
fn a_peers_last_messages_and_replies_are_handled_before_it_is_reported_lost() {
    on_every_transport(2, |p| {
        let other = p.other();
        let asked = Notes::of(p, ASK, echo);
        let answers = Notes::of(p, ANSWER, |message| message.payload().len());
        p.meet(other);
        if p.index == 1 {
            asked.take(p, 2);
            p.flush_replies();
            return (0..300).for_each(|_| p.send_active(other, ANSWER, b"", b"bye").unwrap());
        }
        for len in [8, LARGE] {
            p.send_active(other, ASK, b"header", &pattern::new(0, len)).unwrap();
        }
        p.wait_until(None, |worker| worker.check(other).is_err());
        assert_eq!(answers.len(), 302);
        assert!(matches!(p.send_active(other, ASK, b"h", b"late"), Err(Error::Peer { .. })));
    });
}
