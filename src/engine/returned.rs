//! Receives that give their message back if they are dropped, as a future in a `select!` is.
//!
//! The dropped request goes on as the message's holder, and the protocol lists the message again. The
//! receive that it matches next is the heir, and ends with a copy once the holder has all the bytes.

use super::{
    memory::Memory,
    parts::Engine,
    post::Posted,
    requests::{RequestId, Role, State},
};
use crate::protocol::{OpId, Returned};

impl Engine {
    /// A request for a receive that has just been posted with `memory`, which must be contiguous.
    pub(crate) fn make_returnable(&mut self, posted: Posted, memory: Memory) -> RequestId {
        let id = self.request_for(posted);
        self.base.requests.make_returnable(id, memory);
        id
    }

    /// Takes a dropped request that has not been cancelled. False if it has no message to give back.
    pub(super) fn give_back(&mut self, id: RequestId) -> bool {
        let (protocol, requests) = (&mut self.base.protocol, &mut self.base.requests);
        let Some(order) = requests.place_if_returnable(id) else { return false };
        // An heir that still waits has none of the bytes, so its holder is listed again instead.
        let holder = requests.disinherit(id).unwrap_or(id);
        let Some(request) = requests.get(holder).filter(|it| it.role == Role::Receive) else {
            return false;
        };
        let message = match request.state {
            State::Pending => protocol.assembling(holder.op()).unwrap_or(request.message()),
            State::Done | State::DoneKeeping | State::Truncated => request.message(),
            State::Cancelled | State::Woken | State::Lost | State::Failed(_) | State::Aborted => {
                return false;
            }
        };
        let returned = Returned { holder: holder.op(), order };
        if let Some(heir) = protocol.give_back(message, returned) {
            self.bequeath(returned, heir.op);
        }
        self.base.events += 1;
        holder == id
    }

    pub(super) fn bequeath(&mut self, Returned { holder, order }: Returned, heir: OpId) {
        self.base.requests.bequeath(holder, heir, order);
    }
}
