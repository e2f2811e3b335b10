//! How a worker's drop looks to its peer.

use std::{panic, time::Duration};

use nearwire::{Context, Endpoint, Error, Filter, Loss, Worker};

use crate::common::{Job, MIB};

/// Two workers that have exchanged nothing, and the first one's endpoint for the second.
fn pair() -> (Worker, Worker, Endpoint) {
    let context = Context::new().unwrap();
    let (mut first, second) = (context.worker().unwrap(), context.worker().unwrap());
    let endpoint = first.connect(&second.address()).unwrap();
    (first, second, endpoint)
}

/// Sends a message, and drives both workers until the receiver holds it.
fn offer(sender: &mut Worker, receiver: &mut Worker, to: Endpoint, len: usize) {
    drop(sender.start_send(to, 1, vec![0; len]));
    while receiver.probe(1).unwrap().is_none() {
        sender.progress();
    }
}

#[test]
fn a_worker_dropped_by_a_panic_has_died() {
    let role = || {
        let (mut first, mut second, to) = pair();
        offer(&mut first, &mut second, to, 0);
        let crash = panic::AssertUnwindSafe(move || {
            let _worker = first;
            panic::resume_unwind(Box::new(()))
        });
        panic::catch_unwind(crash).unwrap_err();
        let source = second.recv(1, &mut []).unwrap().source;
        for filter in [Filter::from(source), Filter::any()] {
            let error = second.recv(filter, &mut []).unwrap_err();
            assert!(matches!(error, Error::Peer { cause: Loss::Died, .. }), "{error:?}");
        }
    };
    Job::new().process(role).run();
}

#[test]
fn a_worker_dropped_in_mid_handshake_has_closed() {
    let role = || {
        let (mut first, mut second, to) = pair();
        let hello = first.start_send(to, 1, vec![]);
        // The second answers the call, and never hears that the first is ready.
        while !first.wait_until(Some(Duration::from_millis(20)), |first| first.is_done(&hello)) {
            second.wait_until(Some(Duration::from_millis(20)), |_| false);
        }
        drop(second);
        let error = first.recv(to, &mut []).unwrap_err();
        assert!(matches!(error, Error::Peer { cause: Loss::Closed, .. }), "{error:?}");
    };
    Job::new().process(role).run();
}

#[test]
fn a_copy_from_a_closed_worker_is_not_taken_for_a_denial() {
    // Several times, since a tick may bring the news before the copy starts.
    let role = || {
        for _ in 0..10 {
            let (mut first, mut second, to) = pair();
            offer(&mut first, &mut second, to, MIB);
            let receive = second.start_recv(1, vec![0; MIB]);
            second.probe(2).unwrap();
            drop(first);
            assert!(matches!(second.wait(receive).unwrap_err().error, Error::Peer { .. }));
        }
    };
    let job = Job::new().env("NEARWIRE_MOVERS", "cma").process(role);
    job.run_then(|stderr| assert!(!stderr.contains("denied"), "{stderr}"));
}
