//! Which receive gets which message.

use nearwire::{Envelope, Error, Filter};

use crate::{
    common::pattern,
    on_every_transport,
    player::{LARGE, SIZES},
};

#[test]
fn messages_of_all_sizes_match_in_the_order_sent() {
    on_every_transport(2, |p| {
        let (other, order) =
            (p.other(), || (0..).zip(SIZES.into_iter().chain(SIZES.into_iter().rev())));
        if p.index == 0 {
            let messages: Vec<_> = order().map(|(n, len)| (n, p.message(n, len))).collect();
            p.scope(|scope| {
                for (n, bytes) in &messages {
                    let _ = scope.start_send(other, Envelope::new(5).data(*n), bytes);
                }
                Ok(())
            })
            .unwrap();
        } else {
            for (n, len) in order() {
                let status = p.get(Filter::any(), len);
                assert_eq!((status.source, status.tag, status.data), (other, 5, n));
            }
        }
    });
}

#[test]
fn the_oldest_receive_that_accepts_a_message_gets_it() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            p.meet(other);
            return (0..4).for_each(|n| p.put(other, 0x12, n, 8));
        }
        let filters = [
            Filter::from(0x13),
            Filter::any().masked(0xff10, 0xf0),
            Filter::from((other, 0x12)),
            Filter::any(),
            Filter::from(0x12),
        ];
        let mut requests = filters.map(|filter| p.start_recv(filter, vec![0; 8])).into_iter();
        let unmatched = requests.next().unwrap();
        p.meet(other);
        for (n, request) in (0..).zip(requests) {
            let (status, bytes) = p.wait(request).unwrap();
            assert_eq!((status.tag, status.data), (0x12, n));
            pattern::check(n, &bytes);
        }
        assert!(!p.is_done(&unmatched));
    });
}

#[test]
fn unexpected_messages_can_be_received_in_any_order() {
    on_every_transport(2, |p| {
        let (other, all) = (p.other(), || (0..30).zip(SIZES.into_iter().cycle()));
        if p.index == 0 {
            let sends: Vec<_> = all()
                .map(|(tag, len)| {
                    p.start_send(other, Envelope::new(tag).data(tag), pattern::new(tag, len))
                })
                .collect();
            p.meet(other);
            return sends.into_iter().for_each(|send| drop(p.wait(send).unwrap()));
        }
        p.meet(other);
        assert!(p.stats(other).unwrap().unexpected >= 30);
        for (tag, len) in all().collect::<Vec<_>>().into_iter().rev() {
            assert_eq!(p.get((other, tag), len).data, tag);
        }
        assert_eq!(p.stats(other).unwrap().unexpected_bytes, 0);
    });
}

#[test]
fn contexts_keep_equal_tags_apart() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            let sends = [3, 0].map(|context| {
                p.start_send(other, Envelope::new(1).context(context), vec![context as u8])
            });
            return sends.into_iter().for_each(|send| drop(p.wait(send).unwrap()));
        }
        for context in [0, 3] {
            let mut byte = [9];
            assert_eq!(p.recv(Filter::any().context(context), &mut byte).unwrap().context, context);
            assert_eq!(byte, [context as u8]);
        }
    });
}

#[test]
fn any_source_names_each_sender_and_keeps_its_order() {
    on_every_transport(4, |p| {
        let root = p.peers[0];
        if p.index != 0 {
            let tag = p.index as u64;
            return (0..20).for_each(|n| p.put(root, tag, n, 9000));
        }
        let mut next = [0; 4];
        for _ in 0..60 {
            let status = p.get(Filter::any(), 9000);
            let sender = status.tag as usize;
            assert_eq!((status.source, status.data), (p.peers[sender], next[sender]));
            next[sender] += 1;
        }
    });
}

#[test]
fn a_directed_receive_passes_over_other_senders() {
    on_every_transport(3, |p| {
        let peers = p.peers.clone();
        match p.index {
            0 => {
                p.await_arrival(peers[1]);
                p.meet(peers[2]);
                assert_eq!(p.get((peers[2], 7), 100).data, 2);
                assert_eq!(p.get(7, 100).data, 1);
            }
            1 => p.put(peers[0], 7, 1, 100),
            _ => {
                p.meet(peers[0]);
                p.put(peers[0], 7, 2, 100);
            }
        }
    });
}

#[test]
fn a_probe_leaves_a_message_and_a_claim_hides_it() {
    on_every_transport(2, |p| {
        let other = p.other();
        for len in [8, LARGE] {
            if p.index == 0 {
                p.meet(other);
                (0..2).for_each(|n| p.put(other, 4, n, len));
                continue;
            }
            assert_eq!(p.probe(4).unwrap(), None);
            p.meet(other);
            let probed = p.await_arrival(4);
            assert_eq!((probed.len, probed.data, probed.source), (len, 0, other));

            let claimed = p.claim(4).unwrap().unwrap();
            assert_eq!(claimed.status(), probed);
            let rival = p.start_recv(4, vec![0; len]);
            let filter = Filter::from(claimed);
            assert_eq!(p.get(filter, len), probed);
            assert!(matches!(p.recv(filter, &mut []), Err(Error::Misuse(_))));
            assert_eq!(p.wait(rival).unwrap().0.data, 1);
        }
    });
}

#[test]
fn a_worker_sends_to_itself_at_any_size_and_never_waits_for_itself() {
    on_every_transport(1, |p| {
        let own = p.peers[0];
        for (n, len) in (0..).zip(SIZES) {
            p.put(own, 1, n, len);
            assert_eq!(p.get((own, 1), len).source, own);

            let posted = p.start_recv(2, vec![0; len]);
            let bytes = p.message(n, len);
            p.send(own, Envelope::new(2).synchronous(), &bytes).unwrap();
            pattern::check(n, &p.wait(posted).unwrap().1);
        }
        assert!(matches!(p.send(own, Envelope::new(3).synchronous(), b"x"), Err(Error::Misuse(_))));
        assert!(matches!(p.recv(own, &mut [0]), Err(Error::Misuse(_))));
        assert!(matches!(p.recv_with(own, |_, _| ()), Err(Error::Misuse(_))));
    });
}
