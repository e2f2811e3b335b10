//! When the kernel denies cross-memory attach, the same message completes another way.

use nearwire::Mover;
use rustix::{
    process::{DumpableBehavior, set_dumpable_behavior},
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::common::{Job, MIB, board, pattern, system};

const LEN: usize = 64 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Sender,
    Receiver,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    BeforeConnecting,
    BetweenMessages,
    MidMessage,
}

/// Stops this process from reaching into others.
pub fn seccomp() {
    let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
    let filter = SeccompFilter::new(
        calls.map(|call| (call, Vec::new())).into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Stops others from reaching into this process.
fn undumpable() {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
}

/// Root may reach into any process.
fn renounce_ptrace() {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::SYS_PTRACE);
    set_capabilities(None, sets).unwrap();
}

/// `side` calls `deny`, after which `loser` can no longer copy.
fn survives(deny: fn(), side: Side, loser: Side) {
    use Moment::*;
    if !system::may_use_cma() {
        return;
    }
    for moment in [BeforeConnecting, BetweenMessages, MidMessage] {
        let reach = |who, now| {
            if (who, now) == (side, moment) {
                deny();
                board::announce("denied");
            } else if now == moment {
                board::wait("denied");
            }
        };
        Job::case(moment)
            .without_service()
            .env("NEARWIRE_MOVERS", "cma")
            .rank(|rank| {
                renounce_ptrace();
                reach(Side::Sender, BeforeConnecting);
                let peer = rank.greet(1);
                if moment != BeforeConnecting {
                    rank.put(peer, 1, MIB);
                }
                board::wait("connected");
                reach(Side::Sender, BetweenMessages);
                let send = rank.start_send(peer, 2, pattern::new(2, LEN));
                board::wait("midway");
                reach(Side::Sender, MidMessage);
                // The receiver stands still, so the sender gets its chance to help.
                rank.progress();
                rank.progress();
                board::announce("tried to help");
                rank.wait(send).unwrap();
                rank.put(peer, 3, 4 * MIB);
            })
            .rank(|rank| {
                renounce_ptrace();
                reach(Side::Receiver, BeforeConnecting);
                let peer = rank.greet(0);
                if moment != BeforeConnecting {
                    rank.get(peer, 1, MIB);
                    assert_eq!(rank.stats(peer).unwrap().moved(Mover::Cma).bytes, MIB as u64);
                }
                board::announce("connected");
                reach(Side::Receiver, BetweenMessages);
                rank.await_arrival(peer, 2);
                let receive = rank.start_recv(peer, vec![0; LEN]);
                rank.advance_midway(&receive);
                board::announce("midway");
                reach(Side::Receiver, MidMessage);
                board::wait("tried to help");
                pattern::check(2, &rank.wait(receive).unwrap().1);
                rank.get(peer, 3, 4 * MIB);

                let stats = rank.stats(peer).unwrap();
                let by_ring = stats.moved(Mover::Ring).bytes;
                assert_eq!(by_ring >= 4 * MIB as u64, loser == Side::Receiver, "{stats:?}");
            })
            .run_then(|stderr| {
                assert_eq!(stderr.lines().count(), 1, "{moment:?}: {stderr}");
                assert!(stderr.starts_with("nearwire: warning: "), "{moment:?}: {stderr}");
            });
    }
}

#[test]
fn a_receiver_under_seccomp_falls_back_with_one_warning() {
    survives(seccomp, Side::Receiver, Side::Receiver);
}

#[test]
fn a_sender_under_seccomp_stops_helping_with_one_warning() {
    survives(seccomp, Side::Sender, Side::Sender);
}

#[test]
fn an_undumpable_sender_is_read_another_way_with_one_warning() {
    survives(undumpable, Side::Sender, Side::Receiver);
}

#[test]
fn an_undumpable_receiver_goes_unhelped_with_one_warning() {
    survives(undumpable, Side::Receiver, Side::Sender);
}
