//! A link whose socket carries nothing but wake-ups.

use std::{os::fd::AsFd, rc::Rc};

use loom::sync::Notify;

use super::{
    doorbell::Doorbell,
    fence::Fences,
    lane::{Alarm, DoorbellHandle, Lane},
    ring,
};

/// As with a real socket, a wake-up that comes early is kept, and a wait may end for no reason.
#[derive(Clone, Debug, Default)]
pub(crate) struct Socket(Rc<Notify>);

impl Socket {
    pub(crate) fn wait(&self) {
        self.0.wait();
    }

    pub(crate) fn finish(&self) {}
}

impl Alarm for Socket {
    fn wake(&self) {
        self.0.notify();
    }
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) lane: Lane<Socket>,
}

impl Link {
    /// Both ends, each with its own doorbell and the socket that it sleeps on. Each knows the other
    /// as lane 0.
    pub(crate) fn pair(capacity: usize) -> [(Self, Doorbell, Socket); 2] {
        let [(to_b, from_a), (to_a, from_b)] = [(); 2].map(|()| ring::channel(capacity).unwrap());
        let [a, b] = [(); 2].map(|()| (Doorbell::create().unwrap(), Socket::default()));
        [(to_b, from_b, &a, &b), (to_a, from_a, &b, &a)].map(|(outbound, inbound, own, peer)| {
            let doorbell = Doorbell::attach(peer.0.as_fd()).unwrap();
            let doorbell = DoorbellHandle { doorbell, lane: 0, alarm: peer.1.clone() };
            let lane = Lane { outbound, inbound, doorbell, fences: Fences };
            (Self { lane }, Doorbell::attach(own.0.as_fd()).unwrap(), own.1.clone())
        })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.lane.doorbell.alarm
    }

    pub(crate) fn unwatch(&mut self) {}
}
