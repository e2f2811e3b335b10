//! Byte streams.

use std::{
    io::{BufRead, ErrorKind, Read, Write},
    time::Duration,
};

use nearwire::Filter;

use crate::{
    common::{KIB, MIB, pattern},
    on_every_transport,
    player::SIZES,
};

#[test]
fn bytes_arrive_in_order_however_reads_and_writes_are_cut() {
    on_every_transport(2, |p| {
        let (other, len) = (p.other(), 4 * MIB + 5);
        if p.index == 0 {
            let bytes = p.message(1, len);
            let (mut rest, mut cuts) = (&bytes[..], SIZES.into_iter().cycle());
            while !rest.is_empty() {
                let front;
                (front, rest) = rest.split_at(cuts.next().unwrap().min(rest.len()));
                p.stream(other).unwrap().write_all(front).unwrap();
            }
            return;
        }
        let mut got = Vec::new();
        for (turn, cut) in [1, 0, 5000, 3, 64 * KIB, 8 * KIB, 700].into_iter().cycle().enumerate() {
            let (mut stream, start) = (p.stream(other).unwrap(), got.len());
            if turn % 2 == 0 {
                let lent = stream.fill_buf().unwrap();
                got.extend_from_slice(&lent[..cut.min(lent.len())]);
                stream.consume(got.len() - start);
            } else {
                stream.take(cut as u64).read_to_end(&mut got).unwrap();
            }
            if cut != 0 && got.len() == start {
                break;
            }
            // This stores the piece that is half read.
            if turn % 5 == 0 {
                p.progress();
            }
        }
        assert_eq!(got.len(), len);
        pattern::check(1, &got);
    });
}

#[test]
fn a_read_of_many_short_writes_passes_no_message_and_no_stored_piece() {
    const WRITES: usize = 3000;
    on_every_transport(2, |p| {
        let (other, len) = (p.other(), 7 * WRITES);
        if p.index == 0 {
            for (at, piece) in (0..).zip(pattern::new(1, len).chunks(7)) {
                p.stream(other).unwrap().write_all(piece).unwrap();
                if at % 100 == 99 {
                    p.send(other, at, b"between").unwrap();
                }
            }
            p.stream(other).unwrap().finish().unwrap();
            return p.meet(other);
        }
        let (mut got, mut room) = (Vec::new(), [0; 200]);
        for turn in 0.. {
            let count =
                p.stream(other).unwrap().read(&mut room[..[200, 14, 10][turn % 3]]).unwrap();
            got.extend_from_slice(&room[..count]);
            if count == 0 {
                break;
            }
            if turn % 50 == 0 {
                p.progress();
            }
        }
        assert_eq!(got.len(), len);
        pattern::check(1, &got);
        for tag in (99..WRITES as u64).step_by(100) {
            assert_eq!(p.recv(other, &mut room).unwrap().tag, tag);
        }
        p.meet(other);
    });
}

#[test]
fn a_write_may_come_between_borrowing_bytes_and_consuming_them() {
    on_every_transport(2, |p| {
        let (other, index) = (p.other(), p.index);
        let mut stream = p.stream(other).unwrap();
        if index == 0 {
            stream.write_all(b"one").unwrap();
            let mut back = vec![0; 2 * MIB];
            stream.read_exact(&mut back).unwrap();
            pattern::check(2, &back);
            return stream.write_all(b"two").unwrap();
        }
        assert_eq!(stream.fill_buf().unwrap(), b"one");
        stream.write_all(&pattern::new(2, 2 * MIB)).unwrap();
        stream.consume(3);
        assert_eq!(std::io::read_to_string(stream).unwrap(), "two");
    });
}

#[test]
fn a_stream_is_apart_from_messages_and_may_be_finished_one_way() {
    on_every_transport(2, |p| {
        let other = p.other();
        for peer in [other, p.peers[p.index]] {
            let moment = Some(Duration::from_micros(50));
            assert!(!p.wait_until(moment, |worker| worker.stream(peer).unwrap().is_readable()));
            p.meet(other);
            let any = p.start_recv(Filter::any(), vec![0; 64]);
            let mut stream = p.stream(peer).unwrap();
            stream.write_all(b"first line\nsecond").unwrap();
            stream.finish().unwrap();
            stream.finish().unwrap();
            assert_eq!(stream.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
            p.send(peer, 0, b"tagged").unwrap();
            assert_eq!(p.wait(any).unwrap().0.len, 6);

            assert!(p.stream(peer).unwrap().is_readable());
            let lines: Vec<_> = p.stream(peer).unwrap().lines().map(Result::unwrap).collect();
            assert_eq!(lines, ["first line", "second"]);
            assert_eq!(p.stream(peer).unwrap().read(&mut [0]).unwrap(), 0);
            p.meet(other);
        }
    });
}

#[test]
fn a_closed_peer_is_the_end_of_the_file_and_takes_no_more() {
    on_every_transport(2, |p| {
        let (other, index) = (p.other(), p.index);
        let mut stream = p.stream(other).unwrap();
        if index == 0 {
            return stream.write_all(b"last").unwrap();
        }
        assert_eq!(std::io::read_to_string(&mut stream).unwrap(), "last");
        assert_eq!(stream.write(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}
