//! The passive side of the handshake: accepting a connection, up to sending `Welcome`.

use std::io;

use rustix::io::Errno;

use super::{Handshake, OUT_OF_TURN, Token};
use crate::{
    address::Address,
    protocol::PeerId,
    shm::{
        handshake::Message,
        socket::{Received, Socket},
    },
    transport::local::Local,
};

impl Local {
    pub(super) fn accept(&mut self) {
        for listener in 0..self.listeners.len() {
            loop {
                let socket = match self.listeners[listener].accept() {
                    Ok(socket) => socket,
                    Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => continue,
                    Err(_) => break,
                };
                let number = self.next_unidentified;
                self.next_unidentified = number.wrapping_add(1);
                if let Ok(socket) =
                    self.poller.watch_urgent(socket, Token::Unidentified(number).pack())
                {
                    self.unidentified.insert(number, Socket(socket));
                    self.receive_hello(number);
                }
            }
        }
    }

    pub(super) fn receive_hello(&mut self, number: u32) {
        let Some(socket) = self.unidentified.remove(&number) else { return };
        let own = Address::new(self.roster.own().worker, self.roster.own().host);
        // Checked first, so that another user learns nothing and holds nothing of ours. It sees as much, and goes on
        // to the next lane.
        if socket.peer_pid().is_err() {
            return;
        }
        let greeting = match socket.receive() {
            Received::Nothing => return drop(self.unidentified.insert(number, socket)),
            Received::End => return,
            Received::Message(Message::Hello(greeting), _) if greeting.to == own.worker => greeting,
            Received::Message(Message::Refusal(why), _) => {
                let log = self.machine.config.log;
                return log.warn(format_args!("a peer could not connect: {why}"));
            }
            Received::Message(..) => {
                return drop(self.refuse(&socket, &io::Error::other(OUT_OF_TURN)));
            }
            Received::Garbage(why) => return drop(self.refuse(&socket, &io::Error::other(why))),
        };

        let number = PeerId(greeting.number);
        let is_client = |&peer: &PeerId| {
            self.roster.their_number(peer) == Some(number)
                && self.roster.address(peer).worker == greeting.from
        };
        let peer = match PeerId(greeting.callee) {
            PeerId::OWN => self.roster.answer(&Address::new(greeting.from, own.host), number),
            callee => Some(callee).filter(is_client),
        };
        let Some(peer) = peer else { return };
        // If both sides connect at once, the connection from the lower worker id wins.
        let ours_goes_ahead = match self.handshakes.get(&peer) {
            Some(Handshake::Dialled { .. }) => own.worker < greeting.from,
            Some(Handshake::Redial) | None => self.settled.contains(&peer),
            Some(_) => true,
        };
        if ours_goes_ahead {
            return;
        }
        self.handshakes.remove(&peer);
        match socket.0.set_token(Token::Socket(peer).pack()) {
            Ok(()) => self.advance(peer, Handshake::Called { socket, greeting }),
            Err(error) => self.lose(peer, self.refuse(&socket, &error)),
        }
    }
}
