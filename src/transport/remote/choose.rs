//! Which lane a peer gets, and the change from one to the other.

use std::{net::SocketAddr, sync::atomic::Ordering::Relaxed};

use super::Remote;
use crate::{
    error::{Loss, explain},
    numa::Site,
    protocol::{PeerId, Terms},
    transport::{
        Event, Lanes, Roster,
        network::Detour,
        tcp::{self, Applicant, News, handshake::Ticket},
    },
};

impl Remote {
    /// Gives the peer the first lane that both workers have, and opens nothing. The error says why there is none.
    pub(in crate::transport) fn choose(
        &mut self,
        peer: PeerId,
        roster: &Roster,
    ) -> Result<(), String> {
        let address = roster.address(peer);
        match &mut self.rails {
            Some(rails) if !address.rails.is_empty() => {
                rails.introduce(peer, address, true, roster)
            }
            _ if self.tcp.is_some() && !address.ips.is_empty() => self.set_by_tcp(peer, true),
            _ => {
                let lack = |ours: bool, lane: &str, why: &str| match ours {
                    true => format!("it has no {lane}; run `nearwire info` on its machine"),
                    false => format!("this worker has no {lane}: {why}"),
                };
                let rails = lack(self.rails.is_some(), "RDMA rail", &self.excuses.for_rails);
                return Err(format!(
                    "{rails}. And {}",
                    lack(self.tcp.is_some(), "TCP lane", &self.excuses.for_tcp)
                ));
            }
        }
        Ok(())
    }

    /// Starts to open the lane that the peer has been given. The outcome is an [`Event`].
    pub(in crate::transport) fn dial(&mut self, peer: PeerId, roster: &mut Roster) {
        let is_spare = self.rails_to(peer).is_some();
        self.dial_tcp(peer, is_spare, roster);
        self.rails.iter_mut().filter(|_| is_spare).for_each(|rails| rails.dial(peer));
        self.follow_up(roster);
    }

    /// Calls a listener, whose owner is given `word`.
    pub(in crate::transport) fn dial_listener(
        &mut self,
        peer: PeerId,
        routes: Vec<SocketAddr>,
        word: u64,
        roster: &mut Roster,
    ) {
        self.set_by_tcp(peer, true);
        self.tcp.iter_mut().for_each(|tcp| tcp.dial_listener(peer, routes.clone(), word));
        self.follow_up(roster);
    }

    pub(in crate::transport) fn accept(
        &mut self,
        applicant: Applicant,
        peer: PeerId,
        is_trusted: bool,
        roster: &mut Roster,
    ) {
        self.set_by_tcp(peer, true);
        self.clients.insert(peer);
        if let Some(Err(error)) =
            self.tcp.as_mut().map(|tcp| tcp.accept(applicant, peer, is_trusted, roster))
        {
            self.events.push_back(Event::Lost(peer, Loss::Refused(explain(&error).into())));
        }
        self.follow_up(roster);
    }

    /// A listener's peer that the node is to try.
    pub(in crate::transport) fn next_nearby(&mut self) -> Option<PeerId> {
        self.nearby.pop()
    }

    /// The node has opened the peer's lane. False if this has too.
    pub(in crate::transport) fn hand_over(&mut self, peer: PeerId) -> bool {
        if self.undecided.remove(&peer).is_some() {
            self.set_by_tcp(peer, false);
            self.tcp.iter_mut().for_each(|tcp| tcp.leave(peer, None));
        }
        !self.carries(peer)
    }

    /// The node cannot reach the peer. The error says why this cannot either.
    pub(in crate::transport) fn take_over(
        &mut self,
        peer: PeerId,
        roster: &mut Roster,
    ) -> Result<(), String> {
        if let Some(ticket) = self.undecided.remove(&peer) {
            self.tcp.iter_mut().for_each(|tcp| tcp.flush(peer));
            self.open_with_ticket(peer, ticket, roster);
        } else if !self.carries(peer) {
            self.choose(peer, roster)?;
            self.dial(peer, roster);
        }
        Ok(())
    }

    pub(super) fn follow_up(&mut self, roster: &mut Roster) {
        loop {
            if let Some(news) = self.tcp.as_mut().and_then(|tcp| tcp.next_news()) {
                self.take_news(news, roster);
            } else if let Some(peer) = self.rails.as_mut().and_then(|rails| rails.next_changed()) {
                self.review(peer, roster);
            } else {
                return;
            }
        }
    }

    fn take_news(&mut self, news: News, roster: &mut Roster) {
        let has_session = |peer| self.tcp.as_ref().is_some_and(|tcp| tcp.has_session(peer));
        match news {
            News::Called => self.events.push_back(Event::Called),
            // It has been left since.
            News::Opened(peer, _) | News::Stirred(peer) | News::Lost(peer, _)
                if !has_session(peer) => {}
            News::Opened(peer, None) => self.open(peer, true, roster),
            News::Opened(peer, Some(ticket)) if roster.own().is_beside(roster.address(peer)) => {
                self.undecided.insert(peer, ticket);
                self.nearby.extend((!self.is_client(peer)).then_some(peer));
            }
            News::Opened(peer, Some(ticket)) => self.open_with_ticket(peer, ticket, roster),
            News::Stirred(peer) => self.take_stir(peer, roster),
            News::Lost(peer, loss) => self.take_loss(peer, loss),
        }
    }

    fn open_with_ticket(
        &mut self,
        peer: PeerId,
        Ticket { key, is_trusted }: Ticket,
        roster: &mut Roster,
    ) {
        let address = roster.address(peer);
        let is_other = address.worker != roster.own().worker;
        if let Some(rails) =
            self.rails.as_mut().filter(|_| is_trusted && is_other && !address.rails.is_empty())
        {
            rails.introduce(
                peer,
                &crate::address::Address { secret: Some(key), ..address.clone() },
                true,
                roster,
            );
            self.set_by_tcp(peer, false);
        }
        self.open(peer, is_trusted, roster);
    }

    /// The peer's first TCP connection has been made.
    fn open(&mut self, peer: PeerId, is_trusted: bool, roster: &mut Roster) {
        if !self.carries(peer) && self.choose(peer, roster).is_err() {
            // It has called us, so it needs no port of its own.
            self.set_by_tcp(peer, true);
        }
        if let Some(rails) = self.rails.as_mut().filter(|rails| rails.carries(peer)) {
            rails.introduce(peer, roster.address(peer), true, roster);
            rails.note_session(peer, Ok(()));
            rails.dial(peer);
            self.tcp
                .iter_mut()
                .filter(|_| rails.is_announced(peer))
                .for_each(|tcp| tcp.announce(peer));
            return self.review(peer, roster);
        }
        if is_trusted && self.excuses.has_cards {
            let why = if self.rails.is_some() {
                "has no RDMA rail"
            } else {
                "is remote, and this worker has no RDMA rail: "
            };
            self.warn(peer, &format!("{why}{}", self.excuses.for_rails));
        }
        let terms = Terms { is_trusted: is_trusted || !self.is_client(peer), ..tcp::TERMS };
        self.events.push_back(Event::Opened(peer, terms, Site::Tcp));
    }

    fn take_stir(&mut self, peer: PeerId, roster: &mut Roster) {
        let has_records = self.tcp.as_ref().is_some_and(|tcp| tcp.has_heard(peer));
        if has_records
            && self.is_client(peer)
            && let Some(ticket) = self.undecided.remove(&peer)
        {
            self.open_with_ticket(peer, ticket, roster);
        }
        if let Some(rails) = self.rails.as_mut().filter(|rails| rails.carries(peer)) {
            // Its frames wait to be read, so the lane must open now.
            if self.tcp.as_ref().is_some_and(|tcp| tcp.has_unannounced_frame(peer))
                && rails.is_connecting(peer)
            {
                rails.want_detour(peer);
            }
            self.review(peer, roster);
        }
    }

    fn take_loss(&mut self, peer: PeerId, loss: Loss) {
        let (Some(rails), Some(tcp)) =
            (self.rails.as_mut().filter(|it| it.carries(peer)), &mut self.tcp)
        else {
            return self.events.push_back(Event::Lost(peer, loss));
        };
        if matches!(loss, Loss::Unreachable(_))
            && rails.detour(peer) != Detour::Taken
            && tcp.is_delivered(peer)
            && tcp.peek(peer).is_none()
        {
            tcp.leave(peer, None);
            rails.note_session(peer, Err(&loss));
        } else {
            rails.lose_now(peer, loss);
        }
    }

    /// Takes the detour, if one is wanted and can be had.
    fn review(&mut self, peer: PeerId, roster: &Roster) {
        let Some(detour) =
            self.rails_to(peer).filter(|it| it.is_in_touch(peer)).map(|it| it.detour(peer))
        else {
            return;
        };
        if detour == Detour::Wanted {
            self.dial_tcp(peer, false, roster);
        }
        let (Some(rails), Some(tcp)) = (&mut self.rails, &mut self.tcp) else { return };
        tcp.set_spare(peer, detour == Detour::None);
        if detour == Detour::Wanted && tcp.is_up(peer) {
            let why = rails.why_stranded(peer);
            let (first, frames) = rails.take_detour(peer);
            tcp.renumber(peer, first);
            frames.iter().for_each(|frame| tcp.adopt(peer, frame));
            tcp.flush(peer);
            self.warn(peer, &why);
        }
    }

    fn dial_tcp(&mut self, peer: PeerId, is_spare: bool, roster: &Roster) {
        let address = roster.address(peer);
        let Some(tcp) =
            self.tcp.as_mut().filter(|_| address.secret.is_some() && !address.ips.is_empty())
        else {
            return;
        };
        tcp.dial(peer, address, is_spare);
        if let Some(rails) =
            self.rails.as_mut().filter(|rails| rails.carries(peer) && tcp.has_session(peer))
        {
            rails.note_session(peer, Ok(()));
        }
    }

    fn warn(&self, peer: PeerId, why: &str) {
        let say = |log: fn(_, std::fmt::Arguments<'_>), more| {
            log(
                self.excuses.log,
                format_args!("peer {} {why}. It goes over TCP, which is slower{more}", peer.0),
            );
        };
        // Relaxed: the flag guards nothing.
        match self.excuses.has_warned.swap(true, Relaxed) {
            true => say(crate::log::Log::info, ""),
            false => say(
                crate::log::Log::warn,
                "; leave tcp out of NEARWIRE_LANES to fail instead, or rdma to choose it",
            ),
        }
    }
}
