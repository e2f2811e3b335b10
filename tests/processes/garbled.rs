//! A garbled address or frame fails one endpoint, and nothing else.

use std::{fs::File, os::unix::fs::FileExt};

use nearwire::{Address, Error, Loss};

use crate::common::{Job, MIB, Rank, board, system};

#[test]
fn a_garbled_address_is_an_error_and_the_true_one_still_works() {
    Job::new()
        .rank(|rank| {
            let bytes = Rank::address_of(1).to_bytes();
            let cut = (0..bytes.len()).map(|len| bytes[..len].to_vec());
            let flipped = (0..bytes.len() * 8).map(|bit| {
                let mut bytes = bytes.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                bytes
            });
            for garbled in cut.chain(flipped).chain([[&bytes[..], b"\0"].concat()]) {
                let sent = Address::from_bytes(&garbled).and_then(|address| {
                    let peer = rank.connect(&address)?;
                    rank.send(peer, 1, b"astray")
                });
                let refused = matches!(sent, Err(Error::Address(_) | Error::Peer { .. }));
                assert!(refused, "{garbled:02x?} for {bytes:02x?} gave {sent:?}");
            }
            for text in ["", "0", "zz", "é", "localhost:13337"] {
                assert!(matches!(text.parse::<Address>(), Err(Error::Address(_))), "{text}");
            }
            let peer = rank.peer(1);
            rank.put(peer, 2, 8);
        })
        .rank(|rank| assert_eq!(rank.recv(nearwire::Filter::any(), &mut [0; 8]).unwrap().tag, 2))
        .run();
}

/// Finds the unread message `payload` in this process's rings, and overwrites all that precedes it
/// in its cache line, except the first `spared` bytes.
fn scribble_before(payload: &[u8], spared: usize) {
    let memory = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
    let found = system::rings().into_iter().find_map(|ring| {
        let mut bytes = vec![0; ring.len()];
        memory.read_exact_at(&mut bytes, ring.start as u64).unwrap();
        Some(ring.start + bytes.windows(payload.len()).position(|window| window == payload)?)
    });
    let end = found.expect("the message is in no ring");
    let start = (end - 1) / 64 * 64 + spared;
    memory.write_all_at(&vec![0xff; end - start], start as u64).unwrap();
}

#[test]
fn a_garbled_frame_fails_its_endpoint_alone() {
    // The ring's own mark takes eight bytes, and the protocol's header follows.
    for (part, spared) in [("mark", 0), ("header", 8)] {
        Job::case(part)
            .rank(|rank| {
                let (scribbler, third) = (rank.greet(1), rank.greet(2));
                board::announce("not looking");
                board::wait("scribbled");
                rank.get(scribbler, 1, 8);
                let error = rank.recv(scribbler, &mut [0; 64]).unwrap_err();
                assert!(matches!(error, Error::Peer { cause: Loss::Corrupt(_), .. }), "{error:?}");
                rank.put(third, 3, MIB);
                rank.serve_until("finished-1");
            })
            .rank(|rank| {
                let peer = rank.greet(0);
                board::wait("not looking");
                rank.put(peer, 1, 8);
                rank.send(peer, 2, b"find this frame").unwrap();
                scribble_before(b"find this frame", spared);
                board::announce("scribbled");
                let error = rank.recv(peer, &mut []).unwrap_err();
                assert!(matches!(error, Error::Peer { .. }), "{error:?}");
            })
            .rank(|rank| {
                let peer = rank.greet(0);
                rank.get(peer, 3, MIB);
            })
            .run();
    }
}
