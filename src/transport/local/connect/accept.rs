//! The passive side of the handshake: accepting a connection, up to sending `Welcome`.

use std::io;

use rustix::io::Errno;

use super::{Handshake, OUT_OF_TURN, Token};
use crate::{
    address::Address,
    shm::{
        handshake::Message,
        link::Link,
        socket::{Received, Socket},
    },
    transport::{Node, local::Local},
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
        let own = self.address();
        // Checked first, so that another user learns nothing and holds nothing of ours.
        if let Err(error) = socket.peer_pid() {
            return drop(self.refuse(&socket, &error));
        }
        let (greeting, files) = match socket.receive() {
            Received::Nothing => return drop(self.unidentified.insert(number, socket)),
            Received::End => return,
            Received::Message(Message::Hello(greeting), files) if greeting.to == own.worker => {
                (greeting, files)
            }
            Received::Message(Message::Refusal(why), _) => {
                let log = self.machine.config.log;
                return log.warn(format_args!("a peer could not connect: {why}"));
            }
            Received::Message(..) => {
                return drop(self.refuse(&socket, &io::Error::other(OUT_OF_TURN)));
            }
            Received::Garbage(why) => return drop(self.refuse(&socket, &io::Error::other(why))),
        };

        let peer = self.resolve(&Address::new(greeting.from, own.host));
        // If both sides connect at once, the connection from the lower worker id wins.
        let ours_goes_ahead = match self.handshakes.get(&peer) {
            Some(Handshake::Dialled { .. }) => own.worker < greeting.from,
            Some(Handshake::Accepted { .. }) => true,
            Some(Handshake::Redial) | None => self.settled.contains(&peer),
        };
        if ours_goes_ahead {
            return;
        }
        self.handshakes.remove(&peer);
        let answer = || -> io::Result<_> {
            socket.0.set_token(Token::Socket(peer).pack())?;
            let exit = Token::Exit(peer).pack();
            let into_link = Link::attach(&greeting, files?, &socket, &self.poller, exit)?;
            Ok((into_link, self.make_ring(greeting.place)?))
        };
        match answer() {
            Ok((into_link, (ring, inbound))) => {
                let link = into_link(inbound, socket, self.machine.fences);
                let accepted =
                    Handshake::Accepted { link, place: greeting.place, unsent: Some(ring) };
                self.advance(peer, accepted);
            }
            Err(error) => self.lose(peer, self.refuse(&socket, &error)),
        }
    }
}
