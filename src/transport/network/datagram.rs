//! The control messages, sent over UD, that connect and halt RC queue pairs. A proof follows each.

use crate::{
    address::Address, codec::take, protocol::PeerId, rdma::nic::LONGEST_DATAGRAM, secret::Proof,
    shm::lane::CloseReason,
};

const VERSION: u8 = 5;
const ADDRESS_REQUEST: u8 = 0x80;
const ADDRESS_REPLY: u8 = 0x81;
const HALT: u8 = 0x82;
const HALTED: u8 = 0x83;
const WAIT: u8 = 0x84;
const DRAINED: u8 = 0x85;
const GOODBYE: u8 = 0x86;
const LONGEST_REASON: usize = 250;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Datagram {
    pub(crate) from: Address,
    pub(crate) to: u64,
    /// The sender's number for us, and ours for it if it knows that.
    pub(crate) number: PeerId,
    pub(crate) callee: Option<PeerId>,
    /// The links are to carry the lane, and not only loopback.
    pub(crate) has_lane: bool,
    /// Some of the sender's frames have gone over TCP, so later ones may overtake them.
    pub(crate) has_detoured: bool,
    /// How often the sender has closed its links to us.
    pub(crate) rests: u32,
    pub(crate) body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Connect(Connect),
    /// The sender has only our brief address, and asks for the full one.
    AddressRequest,
    /// It needs no payload: every datagram holds its sender's full address.
    AddressReply,
    /// The sender has disconnected from us. The text names the fault on its side, if any.
    Reject(CloseReason, String),
    /// Asks us to move this queue pair of ours to the error state, so that writes that are still on
    /// their way to it are dropped.
    Halt(QpId),
    /// The answer to `Halt`: this queue pair of the sender's accepts no more packets.
    Halted(QpId),
    /// The answer to a `Connect` for which the sender has no queue pair to spare. It will call back.
    Wait,
    /// The sender's requests have all completed, and it will post no more on these links.
    Drained,
    /// The sender's worker is closing, and has no link to say so on. A `Reject` answers it.
    Goodbye(CloseReason),
}

/// Identifies a queue pair by its owner's rail index and epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QpId {
    pub(crate) rail: u8,
    pub(crate) epoch: u32,
}

/// The connection state of the sender's end of a link. Both ends resend it until both are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Connect {
    /// Counts the sender's queue pairs on this link, from 1.
    pub(crate) epoch: u32,
    pub(crate) queue_pair: u32,
    /// The sender's keepalive queue pair, if it has one. No RC queue pair has the number zero.
    pub(crate) keepalive: Option<u32>,
    /// The epoch of the receiver's queue pair that the sender is bound to, or zero.
    pub(crate) bound_to: u32,
    /// The sender knows that the receiver is bound to it, and needs no answer.
    pub(crate) open: bool,
    /// The sender wants a link on every rail, and not just one for the lane.
    pub(crate) all: bool,
    /// Which of the two ports' pairs of GIDs the sender uses.
    pub(crate) choice: u8,
}

impl Datagram {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let from = self.from.to_bytes();
        let mut bytes = vec![VERSION];
        bytes.extend(self.to.to_le_bytes());
        bytes.extend(
            [self.number, self.callee.unwrap_or(PeerId::OWN)].map(|it| it.0.to_le_bytes()).concat(),
        );
        bytes.extend([self.has_lane, self.has_detoured].map(u8::from));
        bytes.extend(self.rests.to_le_bytes());
        bytes.extend((from.len() as u16).to_le_bytes());
        bytes.extend(from);
        match &self.body {
            Body::Connect(connect) => {
                bytes.extend([0, connect.open.into(), connect.all.into(), connect.choice]);
                let keepalive = connect.keepalive.unwrap_or(0);
                let words = [connect.epoch, connect.queue_pair, connect.bound_to, keepalive];
                bytes.extend(words.into_iter().flat_map(u32::to_le_bytes));
            }
            Body::AddressRequest => bytes.push(ADDRESS_REQUEST),
            Body::AddressReply => bytes.push(ADDRESS_REPLY),
            Body::Wait => bytes.push(WAIT),
            Body::Drained => bytes.push(DRAINED),
            Body::Goodbye(reason) => bytes.extend([GOODBYE, *reason as u8]),
            body @ (Body::Halt(end) | Body::Halted(end)) => {
                bytes.extend([if matches!(body, Body::Halt(_)) { HALT } else { HALTED }, end.rail]);
                bytes.extend(end.epoch.to_le_bytes());
            }
            Body::Reject(reason, why) => {
                bytes.push(*reason as u8);
                let room = LONGEST_DATAGRAM - size_of::<Proof>() - bytes.len();
                bytes.extend(why.bytes().take(LONGEST_REASON.min(room)));
            }
        }
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        (take(bytes)? == [VERSION]).then_some(())?;
        let to = u64::from_le_bytes(take(bytes)?);
        let mut peer = || {
            take(bytes)
                .map(|it| Some(PeerId(u32::from_le_bytes(it))).filter(|&it| it != PeerId::OWN))
        };
        let (number, callee) = (peer()??, peer()?);
        let [has_lane, has_detoured] = take(bytes)?.map(|flag| flag != 0);
        let (rests, len) = (u32::from_le_bytes(take(bytes)?), u16::from_le_bytes(take(bytes)?));
        let from = Address::from_bytes(bytes.split_off(..len.into())?)
            .ok()
            .filter(|it| it.secret.is_none())?;
        let body = match take(bytes)? {
            [0] => {
                let ([open, all], [choice]) = (take(bytes)?.map(|flag| flag != 0), take(bytes)?);
                let mut word = || take(bytes).map(u32::from_le_bytes);
                let (epoch, queue_pair, bound_to) =
                    (word().filter(|&it| it != 0)?, word()?, word()?);
                let keepalive = Some(word()?).filter(|&it| it != 0);
                Body::Connect(Connect { epoch, queue_pair, keepalive, bound_to, open, all, choice })
            }
            [ADDRESS_REQUEST] => Body::AddressRequest,
            [ADDRESS_REPLY] => Body::AddressReply,
            [WAIT] => Body::Wait,
            [DRAINED] => Body::Drained,
            [GOODBYE] => Body::Goodbye(CloseReason::from_repr(take::<1>(bytes)?[0].into())?),
            [code @ (HALT | HALTED)] => {
                let [rail] = take(bytes)?;
                let end = QpId { rail, epoch: u32::from_le_bytes(take(bytes)?) };
                if code == HALT { Body::Halt(end) } else { Body::Halted(end) }
            }
            [code] => Body::Reject(
                CloseReason::from_repr(code.into())?,
                String::from_utf8_lossy(bytes).replace(char::is_control, " "),
            ),
        };
        Some(Self { from, to, number, callee, has_lane, has_detoured, rests, body })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::{
        nic::MOST_RAILS,
        rail::{Gid, RailAddress, most_gids},
    };

    #[test]
    fn the_longest_datagram_of_any_number_of_rails_fits_the_least_mtu() {
        for rails in 1..=MOST_RAILS {
            let gids = vec![Gid { address: 1.into(), prefix: 64 }; most_gids(rails)];
            let rail = RailAddress {
                gids,
                lid: 1,
                datagrams: 2,
                mtu: 3,
                reads: 4,
                farness: 5,
                global: true,
            };
            let from = Address { rails: vec![rail; rails], ..Address::new(1, 2) };
            let body = Body::Reject(CloseReason::Panicked, "x".repeat(200));
            let datagram = Datagram {
                from,
                to: 3,
                number: PeerId(4),
                callee: None,
                has_lane: true,
                has_detoured: false,
                rests: 6,
                body,
            };
            let bytes = datagram.encode();
            assert!(bytes.len() + size_of::<Proof>() <= LONGEST_DATAGRAM);
            assert_eq!(Datagram::decode(&bytes), Some(datagram));
        }
    }
}
