//! Receiving on a known peer's socket: the last step of the handshake, and disconnection.

use std::{io, os::fd::OwnedFd};

use super::{Handshake, OUT_OF_TURN, Token};
use crate::{
    error::Loss,
    numa::{Placement, Site},
    protocol::PeerId,
    shm::{handshake::Message, lane::CloseReason, link::Link, socket::Received},
    transport::{
        Event,
        local::{Local, TERMS},
    },
};

impl Local {
    /// Drains a known peer's socket. `exited` means that its process has ended.
    pub(super) fn receive(&mut self, peer: PeerId, exited: bool) {
        let loss = loop {
            let socket = match self.handshakes.get(&peer) {
                Some(Handshake::Dialled { socket, .. }) => socket,
                Some(Handshake::Accepted { link, .. }) => link.socket(),
                _ => match self.rings.link(peer) {
                    Some(link) => link.socket(),
                    None => return,
                },
            };
            match socket.receive() {
                Received::Nothing if !exited => return,
                Received::Message(Message::Wake, _) => {}
                Received::Message(Message::Refusal(why), _) => {
                    break Loss::Refused(format!("on its side, {why}").into());
                }
                Received::Garbage(why) => break Loss::Corrupt(why),
                Received::Message(message, files) => {
                    if let Err(loss) = self.complete(peer, message, files) {
                        break loss;
                    }
                }
                Received::Nothing | Received::End => return self.on_end(peer, exited),
            }
        };
        self.lose(peer, loss);
    }

    /// Takes the last step of a handshake.
    fn complete(
        &mut self,
        peer: PeerId,
        message: Message,
        files: io::Result<Vec<OwnedFd>>,
    ) -> Result<(), Loss> {
        let (link, place) = match (self.handshakes.remove(&peer), message) {
            (Some(Handshake::Accepted { link, place, .. }), Message::Ready) => (link, place),
            (Some(Handshake::Dialled { socket, inbound, .. }), Message::Welcome(greeting))
                if greeting.from == self.roster.address(peer).worker =>
            {
                self.roster.note_number(peer, PeerId(greeting.number));
                if self.machine.placer.policy == Placement::Sender {
                    self.place_ring(inbound.segment().mapping(), greeting.place);
                }
                let take = || -> io::Result<_> {
                    let (poller, exit) = (&self.poller, Token::Exit(peer).pack());
                    let into_link = Link::attach(&greeting, files?, &socket, poller, exit)?;
                    // There is room: this is only the second message on the socket.
                    socket.send(&Message::Ready, &[])?;
                    Ok(into_link)
                };
                let into_link = take().map_err(|error| self.refuse(&socket, &error))?;
                (into_link(inbound, socket, self.machine.fences), greeting.place)
            }
            _ => return Err(Loss::Corrupt(OUT_OF_TURN)),
        };
        // From now on the socket only wakes the owner.
        link.socket().0.end_urgency();
        self.knocks.open(peer);
        self.rings.open(peer, link);
        self.settled.insert(peer);
        self.events.push_back(Event::Opened(peer, TERMS, Site::Local(place)));
        Ok(())
    }

    /// Reports why a peer's socket or process ended, unless both sides connected at once and it only
    /// closed the connection that lost.
    fn on_end(&mut self, peer: PeerId, exited: bool) {
        if let Some(link) = self.rings.link(peer) {
            let loss = match link.lane.close_reason() {
                Some(CloseReason::Closed) => Loss::Closed,
                Some(CloseReason::Failed) => {
                    Loss::Refused("it found our data corrupt, and gave up".into())
                }
                Some(CloseReason::Overrun) => Loss::overrun(),
                Some(CloseReason::Panicked) | None => Loss::Died,
            };
            self.rings.note_silence(peer);
            return self.lose(peer, loss);
        }
        if let Some(Handshake::Dialled { .. }) = self.handshakes.remove(&peer) {
            // If the peer's own connection won, it is already in our accept queue.
            self.accept();
            for number in Vec::from_iter(self.unidentified.keys().copied()) {
                self.receive_hello(number);
            }
            if self.handshakes.contains_key(&peer) || self.settled.contains(&peer) {
                return;
            }
        }
        let early = || Loss::Unreachable("it closed or died before the handshake was over".into());
        self.lose(peer, if exited { Loss::Died } else { early() });
    }
}
