//! A remote peer that is computing holds nobody up, and an exit loses no message.

use crate::{
    common::{Job, KIB, MIB, busy, machine::need_devices},
    rdma::apart,
};

#[test]
fn the_first_send_to_a_remote_peer_waits_for_neither_side() {
    if need_devices(2) {
        busy::the_first_send_waits_for_neither_side(|case| apart(Job::case(case)));
    }
}

#[test]
fn a_remote_message_moves_while_either_side_is_away() {
    if need_devices(2) {
        busy::started_sends_arrive(apart(Job::new()), &[(8, 700), (16 * KIB, 1), (MIB, 1)], false);
        busy::a_posted_receive_lets_its_sender_go(apart(Job::new()), MIB);
    }
}

#[test]
fn remote_accesses_need_no_call_by_the_target() {
    if need_devices(2) {
        busy::accesses_need_no_call_by_the_target(apart(Job::new()));
    }
}

#[test]
fn remote_sends_outlive_an_exit_with_the_worker_open() {
    if need_devices(2) {
        for during_a_loan in [false, true] {
            busy::sends_outlive_an_exit(apart(Job::case(during_a_loan)), during_a_loan);
        }
    }
}
