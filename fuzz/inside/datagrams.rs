//! What anybody on a rail may send to a worker.

use super::Input;
use crate::{
    Address,
    rdma::rail::{RailAddress, pair},
    transport::network::datagram::{Body, Datagram},
};

/// Reads `bytes` as a datagram, and as the rails of two workers.
pub fn datagrams(bytes: &[u8]) {
    decode(bytes);

    // No fuzzer guesses the checksum of an address.
    let (rest, mut rails) = (&mut &*bytes, Vec::new());
    while let Some(rail) = RailAddress::read(rest).filter(|_| rails.len() < 8) {
        rails.push(rail);
    }
    let (ours, theirs) = rails.split_at(Input(rest).below(rails.len() + 1));
    let (there, back) = (pair(ours, theirs, true), pair(theirs, ours, false));
    let ends =
        there.iter().map(|path| (path.rail, path.from, path.their_rail, path.reads, path.mtu));
    assert!(ends.eq(back.iter().map(|path| (
        path.their_rail,
        path.to,
        path.rail,
        path.reads,
        path.mtu
    ))));

    let from = Address { rails, ..Address::new(1, 2) }.to_bytes();
    let len = (from.len() as u16).to_le_bytes();
    decode(&[&[4][..], &[1; 18], &len, &from, rest].concat());
}

fn decode(bytes: &[u8]) {
    match Datagram::decode(bytes) {
        // It is shown to the user.
        Some(Datagram { body: Body::Reject(_, why), .. }) => {
            assert!(!why.contains(char::is_control))
        }
        Some(connect) => assert_eq!(Datagram::decode(&connect.encode()), Some(connect)),
        None => {}
    }
}
