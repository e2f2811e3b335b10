//! Receiving on a known peer's socket: the last step of the handshake, and disconnection.

use std::{io, os::fd::OwnedFd};

use super::{Handshake, OUT_OF_TURN, Token};
use crate::{
    error::Loss,
    numa::{Place, Site},
    protocol::PeerId,
    shm::{
        handshake::Message,
        lane::CloseReason,
        link::{Attached, Link},
        socket::Received,
    },
    transport::{
        Event,
        local::{Local, TERMS},
        loss_of,
    },
};

impl Local {
    /// Drains a known peer's socket. `exited` means that its process has ended.
    pub(super) fn receive(&mut self, peer: PeerId, exited: bool) {
        let loss = loop {
            let socket = self.handshakes.get(&peer).and_then(Handshake::socket);
            let Some(socket) = socket.or_else(|| Some(self.rings.link(peer)?.socket())) else {
                return;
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

    /// The process of the workers with this key has ended.
    pub(super) fn on_exit(&mut self, key: u64) {
        let peers = self.settled.iter().chain(self.handshakes.keys()).copied();
        let is_dead = |&peer: &PeerId| {
            let is_watched = !self.rings.is_silent(peer) || self.handshakes.contains_key(&peer);
            is_watched && Token::key(self.roster.address(peer).worker) == key
        };
        Vec::from_iter(peers.filter(is_dead)).into_iter().for_each(|peer| self.receive(peer, true));
    }

    /// Takes a message of the handshake.
    fn complete(
        &mut self,
        peer: PeerId,
        message: Message,
        files: io::Result<Vec<OwnedFd>>,
    ) -> Result<(), Loss> {
        let (socket, greeting, inbound) = match (self.handshakes.remove(&peer), message) {
            (Some(Handshake::Accepted { socket, greeting, inbound }), Message::Ready) => {
                (socket, greeting, Some(inbound))
            }
            (Some(Handshake::Readied { link, place }), Message::Ready) => {
                self.open(peer, link, place);
                return Ok(());
            }
            (Some(Handshake::Dialled { socket }), Message::Welcome(greeting))
                if greeting.from == self.roster.address(peer).worker =>
            {
                self.roster.note_number(peer, PeerId(greeting.number));
                (socket, greeting, None)
            }
            _ => return Err(Loss::Corrupt(OUT_OF_TURN)),
        };
        let exit = Token::Exit(Token::key(greeting.from)).pack();
        let attached =
            files.and_then(|files| Attached::new(greeting, files, &socket, &self.poller, exit));
        let attached = attached.map_err(|error| self.refuse(&socket, &error))?;
        match inbound {
            Some(inbound) => {
                // There is room: this is only our second message.
                socket.send(&Message::Ready, &[]).map_err(|error| self.refuse(&socket, &error))?;
                self.open(
                    peer,
                    attached.into_link(inbound, socket, self.machine.fences),
                    greeting.place,
                );
            }
            None => self.advance(peer, Handshake::Welcomed { socket, peer: attached }),
        }
        Ok(())
    }

    fn open(&mut self, peer: PeerId, link: Link, place: Place) {
        // From now on the socket only wakes the owner.
        link.socket().0.end_urgency();
        self.knocks.open(peer);
        self.rings.open(peer, link);
        self.spans.open(&mut self.rings, peer);
        self.settled.insert(peer);
        self.plan_after_handshake();
        self.events.push_back(Event::Opened(peer, TERMS, Site::Local(place)));
    }

    /// Reports why a peer's socket or process ended, unless both sides connected at once and it only
    /// closed the connection that lost.
    fn on_end(&mut self, peer: PeerId, exited: bool) {
        if let Some(link) = self.rings.link(peer) {
            // An end with no reason is a crash.
            let loss = match link.lane.close_reason().unwrap_or(CloseReason::Panicked) {
                CloseReason::Failed => {
                    Loss::Refused("it found our data corrupt, and gave up".into())
                }
                reason => loss_of(reason, ""),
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
