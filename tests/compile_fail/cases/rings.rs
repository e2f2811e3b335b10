use std::os::fd::BorrowedFd;

use nearwire::ring::{self, Consumer, Producer};

// Whoever holds the descriptor can write under the slices that the ends lend.
fn refused(file: BorrowedFd<'_>) {
    let _ = Producer::attach(file); //~ E0133
    let _ = Consumer::attach(file); //~ E0133
}

fn allowed() {
    let _ = ring::channel(4096);
}
