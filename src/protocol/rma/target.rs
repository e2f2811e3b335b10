//! Serving a peer's requests, in the order of its lane.

use std::collections::VecDeque;

use super::{Frame, Payload, REPLY_BUDGET, Reply, Spot, Update, Ways, reply_cost};
use crate::{error::WindowError, protocol::wire::Violation};

/// A buffer of up to this many bytes is kept for the next reply, since `calloc` takes a lock.
const LONGEST_SPARE: usize = 256;

/// The worker's windows. Each call checks the spot, and does nothing if it is no place in one.
pub(crate) trait Windows {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Option<()>;
    fn read(&mut self, spot: Spot, buffer: &mut [u8]) -> Option<()>;
    /// Returns the old value.
    fn update(&mut self, spot: Spot, update: Update) -> Result<u64, WindowError>;
}

#[derive(Debug, Default)]
pub(super) struct Target {
    /// Each with the bytes as they were when it was asked for, since a put may follow.
    replies: VecDeque<(Reply, Vec<u8>)>,
    /// Their cost.
    held: usize,
    spare: Vec<u8>,
    refused_earlier: bool,
    interrupted: bool,
}

impl Target {
    pub(super) fn serve(
        &mut self,
        request: Frame,
        payload: &[u8],
        frame_payload: usize,
        windows: &mut impl Windows,
    ) -> Result<(), Violation> {
        match request {
            Frame::Put(spot) => self.refused_earlier |= windows.write(spot, payload).is_none(),
            Frame::Atomic(spot, update) => {
                self.refused_earlier |= self.update(spot, update, windows).is_none();
            }
            Frame::Get(_, len) if len as usize > frame_payload => {
                return Err(Violation("a get asks for more than a frame holds"));
            }
            Frame::Get(spot, len) => {
                self.answer(len as usize, |room| windows.read(spot, room).map(|()| 0))?;
            }
            Frame::Fetch(spot, update) => {
                let old = self.update(spot, update, windows);
                self.answer(0, |_| old)?;
            }
            Frame::ConfirmedPut(spot) => {
                // As for any put, the next flush reports a refusal too.
                let written = windows.write(spot, payload);
                self.refused_earlier |= written.is_none();
                self.answer(0, |_| written.map(|()| 0))?;
            }
            Frame::Flush => self.answer(0, |_| Some(0))?,
            Frame::Wake | Frame::Reply(_) | Frame::Borrow(_) | Frame::Lent(..) => {}
        }
        Ok(())
    }

    fn update(&mut self, spot: Spot, update: Update, windows: &mut impl Windows) -> Option<u64> {
        let old = windows.update(spot, update);
        self.interrupted |= old == Err(WindowError::Interrupted);
        old.ok()
    }

    fn answer(
        &mut self,
        len: usize,
        serve: impl FnOnce(&mut [u8]) -> Option<u64>,
    ) -> Result<(), Violation> {
        if self.held + reply_cost(len) > REPLY_BUDGET {
            return Err(Violation("more replies were asked for than may wait"));
        }
        let mut bytes = std::mem::take(&mut self.spare);
        bytes.resize(len, 0);
        let value = serve(&mut bytes);
        let bytes = if value.is_some() { bytes } else { Vec::new() };
        self.held += reply_cost(bytes.len());
        let refused_earlier = std::mem::take(&mut self.refused_earlier);
        let interrupted = std::mem::take(&mut self.interrupted);
        let reply = Reply {
            value: value.unwrap_or(0),
            refused: value.is_none(),
            refused_earlier,
            interrupted,
        };
        self.replies.push_back((reply, bytes));
        Ok(())
    }

    pub(super) fn owes_reply(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Writes the replies that wait, and says whether that was all of them.
    pub(super) fn reply<W>(&mut self, ways: &mut impl Ways<W>) -> bool {
        while let Some((reply, bytes)) = self.replies.front() {
            if !ways.transmit(Frame::Reply(*reply), Payload::Bytes(bytes)) {
                return false;
            }
            self.held -= reply_cost(bytes.len());
            let used = self.replies.pop_front().map(|(_, bytes)| bytes);
            self.spare = used.filter(|it| it.capacity() <= LONGEST_SPARE).unwrap_or_default();
        }
        true
    }
}
