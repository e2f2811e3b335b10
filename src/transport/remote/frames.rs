//! Frames to and from remote peers. Those of a detour are merged by number with the ones from the rails.

use std::ops::Range;

use super::Remote;
use crate::{
    protocol::{PeerId, wire::Head},
    shm::ring::Corrupt,
    transport::{Lanes, network::Turn, tcp::Tcp},
};

impl Remote {
    pub(in crate::transport) fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        match self.is_over_tcp(peer) {
            true => self.send_by_tcp(peer, |tcp| tcp.send_with(peer, head, len, write)),
            false => {
                self.rails.as_mut().is_some_and(|rails| rails.send_with(peer, head, len, write))
            }
        }
    }

    /// For a peer that [`is_over_tcp`](Self::is_over_tcp).
    #[inline]
    pub(in crate::transport) fn send_by_tcp(
        &mut self,
        peer: PeerId,
        send: impl FnOnce(&mut Tcp) -> bool,
    ) -> bool {
        let is_sent = self.tcp.as_mut().is_some_and(send);
        if let Some(rails) = self.rails.as_mut().filter(|rails| is_sent && rails.carries(peer)) {
            rails.note_detoured(peer);
        }
        is_sent
    }

    /// Starts a round, and lists the lanes that may hold frames.
    #[inline]
    pub(in crate::transport) fn poll(&mut self) -> &[PeerId] {
        match (&mut self.rails, &mut self.tcp) {
            (None, None) => &[],
            (None, Some(tcp)) => tcp.poll(),
            (Some(rails), tcp) => {
                self.ready.clear();
                self.ready.extend(rails.poll());
                for &peer in tcp.iter_mut().filter(|tcp| tcp.is_in_use()).flat_map(Tcp::poll) {
                    if !self.ready.contains(&peer) {
                        self.ready.push(peer);
                    }
                }
                &self.ready
            }
        }
    }

    pub(in crate::transport) fn peek(&mut self, peer: PeerId) -> Result<Option<&[u8]>, Corrupt> {
        if self.is_next_in_tcp(peer) {
            return Ok(self.tcp.as_ref().and_then(|tcp| tcp.peek(peer)).map(|(frame, _)| frame));
        }
        self.rails.as_mut().map_or(Ok(None), |rails| rails.peek(peer))
    }

    /// See [`Lanes::take`].
    pub(in crate::transport) fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        let is_by_tcp = self.is_by_tcp(peer);
        let rails = self.rails.as_mut().filter(|_| !is_by_tcp);
        match rails.and_then(|rails| (!rails.end_claim(peer)).then_some(rails)) {
            Some(rails) => rails.take(peer, range),
            None => self.tcp.as_mut().map_or(&[], |tcp| tcp.take(peer, range)),
        }
    }

    /// With `for_service`, it is the service that the next news wakes.
    pub(in crate::transport) fn prepare_sleep(&mut self, blocked: &[PeerId], for_service: bool) {
        self.rails.iter_mut().for_each(|rails| rails.prepare_sleep(blocked));
        if let Some(tcp) = self.tcp.as_mut().filter(|tcp| tcp.is_in_use()) {
            tcp.prepare_sleep();
            if for_service {
                tcp.arm();
            }
        }
    }

    #[inline]
    fn is_next_in_tcp(&mut self, peer: PeerId) -> bool {
        let is_by_tcp = self.is_by_tcp(peer);
        let (Some(rails), Some(tcp), false) = (&mut self.rails, &mut self.tcp, is_by_tcp) else {
            return is_by_tcp;
        };
        while let Some((_, number)) = tcp.peek(peer) {
            match rails.claim(peer, number) {
                Turn::Past => _ = tcp.take(peer, 0..0),
                Turn::Now => return true,
                Turn::Later => break,
            }
        }
        false
    }
}
