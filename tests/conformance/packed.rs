//! Memory that is not contiguous, with calls that do not block.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire::{Envelope, Error, List, Pack, Unpack};

use crate::{
    common::{KIB, pattern},
    on_every_transport,
    player::{LARGE, SIZES},
};

/// Every third byte of `cells`. It checks how it is asked for them.
#[derive(Debug)]
struct Strided {
    cells: Vec<u8>,
    next: usize,
    longest_piece: usize,
}

impl Strided {
    fn new(seed: u64, len: usize) -> Self {
        let mut bytes = vec![0; len];
        pattern::fill(seed, &mut bytes);
        Self {
            cells: bytes.into_iter().flat_map(|byte| [byte, 0, 0]).collect(),
            next: 0,
            longest_piece: 0,
        }
    }

    fn piece(&mut self, offset: usize, len: usize) -> impl Iterator<Item = &mut u8> {
        assert_eq!(offset, self.next, "the pieces are out of order");
        (self.next, self.longest_piece) = (offset + len, self.longest_piece.max(len));
        self.cells[3 * offset..3 * (offset + len)].iter_mut().step_by(3)
    }
}

impl Pack for Strided {
    fn packed_len(&self) -> usize {
        self.cells.len() / 3
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        self.piece(offset, room.len()).zip(room).for_each(|(cell, byte)| *byte = *cell);
    }
}

impl Unpack for Strided {
    fn capacity(&self) -> usize {
        self.packed_len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.piece(offset, bytes.len()).zip(bytes).for_each(|(cell, byte)| *cell = *byte);
    }
}

#[test]
fn both_ranks_exchange_strided_messages_at_once_with_no_whole_copy() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (seed, len) in (1..).zip(SIZES) {
            let (mut ours, mut theirs) = (Strided::new(seed, len), Strided::new(0, len));
            p.scope(|scope| {
                let _ = scope.start_recv_packed(other, &mut theirs);
                let _ = scope.start_send_packed(other, 0, &mut ours);
                Ok(())
            })
            .unwrap();
            assert!(theirs.cells == ours.cells, "{len} bytes");
            let frame = if p.setup.lanes == "tcp" { 64 * KIB } else { 16 * KIB };
            assert!(ours.longest_piece <= frame);
            assert!(len < LARGE || theirs.longest_piece <= frame);
        }
        p.meet(other);
    });
}

/// A packed message between them must not turn the route against the direct movers.
#[test]
fn packed_and_contiguous_messages_meet_either_kind_of_receive_early_or_late() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (seed, len) in (1..).zip(SIZES) {
            if p.index == 0 {
                let source = Box::new(Strided::new(seed, len));
                let send = p.start_send_packed(other, Envelope::new(0).data(seed), source);
                p.put(other, 1, seed, len);
                assert_eq!(p.wait(send).unwrap().0.len, len);
            } else {
                p.await_arrival(1);
                let parts = [len / 3, 0, 1, len].map(|len| vec![0; len]);
                let receive = p.start_recv_packed(1, Box::new(List::new(Vec::from(parts))));
                p.get(0, len);
                let (status, list) = p.wait(receive).unwrap();
                pattern::check(seed, &list.into_inner().concat()[..status.len]);
            }
        }
        p.meet(other);
        assert!(p.faulty || p.stats(other).unwrap().fallbacks == 0);
    });
}

#[test]
fn a_packed_receive_is_truncated_cancelled_and_sent_to_by_its_own_worker_like_any_other() {
    on_every_transport(2, |p| {
        let doomed = p.start_recv_packed(9, Box::new(Strided::new(0, 8)));
        p.cancel(&doomed);
        assert!(matches!(p.wait(doomed).unwrap_err().error, Error::Cancelled));
        for (to, len) in
            [p.other(), p.peers[p.index]].into_iter().flat_map(|to| [(to, 100), (to, LARGE)])
        {
            let send = p.start_send_packed(to, 0, Box::new(Strided::new(4, len)));
            let receive = p.start_recv_packed((to, 0), Box::new(Strided::new(0, len / 2)));
            let failed = p.wait(receive).unwrap_err();
            assert!(matches!(failed.error, Error::Truncated { status, .. } if status.len == len));
            assert!(failed.buffer.unwrap().cells == Strided::new(4, len).cells[..len / 2 * 3]);
            p.wait(send).unwrap();
        }
        p.meet(p.other());
    });
}

#[test]
fn a_panic_while_packing_closes_the_worker_and_delivers_no_part_of_the_message() {
    struct Failing;
    impl Pack for Failing {
        fn packed_len(&self) -> usize {
            LARGE
        }

        fn pack(&mut self, offset: usize, _: &mut [u8]) {
            if offset != 0 {
                std::panic::resume_unwind(Box::new("the source has failed"));
            }
        }
    }
    let context = nearwire::Context::new().unwrap();
    let (mut sender, mut receiver) = (context.worker().unwrap(), context.worker().unwrap());
    let (to, from) = (
        sender.connect(&receiver.address()).unwrap(),
        receiver.connect(&sender.address()).unwrap(),
    );
    let receive = receiver.start_recv(from, vec![0; LARGE]);
    let send = sender.start_send_packed(to, 0, Box::new(Failing));
    while catch_unwind(AssertUnwindSafe(|| sender.progress())).is_ok() {
        receiver.progress();
    }
    assert!(sender.wait(send).is_err());
    assert!(matches!(receiver.wait(receive).unwrap_err().error, Error::Peer { .. }));
}
