//! The records for a peer, kept until it has acknowledged them, so that a new connection can send them again.
//!
//! A long payload is not copied here. Its send lends it, and ends once it has been acknowledged.

use std::{collections::VecDeque, io::IoSlice, ptr::NonNull};

use super::record::{HEADER, Header};
use crate::{protocol::OpId, shm::ring::Corrupt};

/// Records are added to a piece until it has this many bytes.
const PIECE: usize = 64 << 10;
const MOST_SPARE: usize = 4;
/// In one write.
pub(super) const MOST_PIECES: usize = 40;

#[derive(Debug)]
enum Piece {
    /// The first so many bytes. The rest are zeros or this peer's old bytes, and never another's.
    Own(Vec<u8>, usize),
    Lent(Loan),
}

#[derive(Debug)]
struct Loan(NonNull<[u8]>);

// SAFETY: a send's bytes may be read from any thread.
unsafe impl Send for Loan {}

/// Positions count the bytes of all the pair's records.
#[derive(Default, derive_more::Debug)]
#[debug("Outbox({acked}, {written}, {end})")]
pub(super) struct Outbox {
    pieces: VecDeque<Piece>,
    /// Where the first piece begins.
    first: u64,
    acked: u64,
    written: u64,
    /// The most that `written` has been, by any connection.
    furthest: u64,
    end: u64,
    /// Where the last lent piece ends.
    lent_until: u64,
    /// The sends that are over once so much has been acknowledged, and so much written.
    lenders: VecDeque<(u64, u64, OpId)>,
    spare: Vec<Vec<u8>>,
    /// The stream has ended in the middle of a record, so nothing may follow.
    pub(super) is_cut: bool,
    /// Bytes that had not been acknowledged have been let go of, and count in `acked`.
    pub(super) is_abandoned: bool,
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Own(_, len) => *len,
            Self::Lent(loan) => loan.0.len(),
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes, len) => &bytes[..*len],
            // SAFETY: by `lend`, they are valid for as long as the piece is.
            Self::Lent(loan) => unsafe { loan.0.as_ref() },
        }
    }
}

impl Outbox {
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn acked(&self) -> u64 {
        self.acked
    }

    #[inline]
    pub(super) fn unacknowledged(&self) -> usize {
        (self.end - self.acked) as usize
    }

    #[inline]
    pub(super) fn is_written(&self) -> bool {
        self.written == self.end
    }

    #[inline]
    pub(super) fn has_unwritten_loan(&self) -> bool {
        self.written < self.lent_until
    }

    /// Adds a record, whose body `write` makes. Nothing is added if that panics.
    #[inline]
    pub(super) fn push(&mut self, header: Header, write: impl FnOnce(&mut [u8])) {
        self.append(header.size(), |record| {
            write(&mut record[HEADER..HEADER + header.len]);
            record[..HEADER].copy_from_slice(&header.encode());
        });
    }

    /// Adds a record whose body is `head` and then `payload`.
    ///
    /// # Safety
    /// The payload stays valid and unchanged until a send that [`hold`](Self::hold) is given from now on has
    /// been returned, or this is dropped.
    pub(super) unsafe fn lend(&mut self, header: Header, head: &[u8], payload: &[u8]) {
        if self.is_cut {
            return;
        }
        self.append(HEADER + head.len(), |start| {
            start[..HEADER].copy_from_slice(&header.encode());
            start[HEADER..].copy_from_slice(head);
        });
        self.pieces.push_back(Piece::Lent(Loan(payload.into())));
        self.end += payload.len() as u64;
        self.lent_until = self.end;
        if let padding @ 1.. = header.size() - HEADER - header.len {
            self.append(padding, |_| ());
        }
    }

    /// Keeps a send until all so far has been written, and what has been lent is free.
    pub(super) fn hold(&mut self, op: OpId) {
        self.lenders.push_back((self.lent_until, self.end, op));
    }

    pub(super) fn has_loans(&self) -> bool {
        self.lent_until > self.acked
    }

    #[inline]
    pub(super) fn unwritten_len(&self) -> usize {
        (self.end - self.written) as usize
    }

    pub(super) fn has_lenders(&self) -> bool {
        !self.lenders.is_empty()
    }

    /// A send that is over.
    pub(super) fn next_returned(&mut self) -> Option<OpId> {
        let &(lent, end, op) = self.lenders.front().filter(|_| !self.is_cut)?;
        ((lent <= self.acked || self.lent_until == 0) && end <= self.furthest)
            .then(|| self.lenders.pop_front())?;
        Some(op)
    }

    /// Copies what has been lent, so that its sends need not wait.
    pub(super) fn copy_loans(&mut self) {
        for piece in &mut self.pieces {
            if let Piece::Lent(_) = piece {
                let mut bytes = self.spare.pop().unwrap_or_default();
                bytes.clear();
                bytes.extend_from_slice(piece.bytes());
                *piece = Piece::Own(bytes, piece.len());
            }
        }
        self.lent_until = 0;
        self.lenders.iter_mut().for_each(|(lent, ..)| *lent = 0);
    }

    /// Lets go of every lent byte. A record that needs one ends the stream, in its middle if it has begun. What has
    /// been written can then no longer be sent again.
    pub(super) fn abandon_loans(&mut self) {
        if self.has_loans() {
            (self.is_cut, self.is_abandoned) = (self.has_unwritten_loan(), true);
            let own =
                self.unwritten_pieces().take_while(|(piece, _)| matches!(piece, Piece::Own(..)));
            let rest =
                Vec::from_iter(own.flat_map(|(piece, skip)| &piece.bytes()[skip..]).copied());
            let len = rest.len();
            (self.first, self.acked, self.end) =
                (self.written, self.written, self.written + len as u64);
            (self.pieces, self.lent_until) = ([Piece::Own(rest, len)].into(), 0);
        }
    }

    pub(super) fn into_lenders(self) -> impl Iterator<Item = OpId> {
        self.lenders.into_iter().map(|(.., op)| op)
    }

    /// What is next to be written, in order.
    pub(super) fn unwritten(&self) -> impl Iterator<Item = IoSlice<'_>> {
        self.unwritten_pieces().map(|(piece, skip)| IoSlice::new(&piece.bytes()[skip..]))
    }

    /// Each with how much of it has been written.
    fn unwritten_pieces(&self) -> impl Iterator<Item = (&Piece, usize)> {
        let (mut at, mut start) = (self.pieces.len(), self.end);
        while start > self.written {
            at -= 1;
            start -= self.pieces[at].len() as u64;
        }
        let mut skip = (self.written - start) as usize;
        self.pieces.range(at..).map(move |it| (it, std::mem::take(&mut skip)))
    }

    #[inline]
    pub(super) fn advance(&mut self, len: usize) {
        self.written += len as u64;
        self.furthest = self.furthest.max(self.written);
    }

    /// Takes the acknowledgement in a record's header. One that has been sent again may be out of date.
    #[inline]
    pub(super) fn acknowledge(&mut self, ack: u32) -> Result<(), Corrupt> {
        match ack.wrapping_sub(self.acked as u32) as i32 {
            ..=0 => Ok(()),
            more => self.release(self.acked + more as u64),
        }
    }

    /// Whether a new connection could go on from `received`.
    pub(super) fn can_resume(&self, received: u64) -> bool {
        (self.acked..=self.furthest).contains(&received)
    }

    pub(super) fn resume(&mut self, received: u64) -> Result<(), Corrupt> {
        self.can_resume(received).then_some(()).ok_or(Corrupt)?;
        self.written = received;
        self.release(received)
    }

    /// Frees what it does not need now.
    pub(super) fn trim(&mut self) {
        self.spare = Vec::new();
        if let Some(Piece::Own(bytes, len)) = self.pieces.front_mut() {
            *bytes = bytes[(self.acked - self.first) as usize..*len].to_vec();
            (*len, self.first) = (bytes.len(), self.acked);
        }
        self.pieces.shrink_to_fit();
    }

    fn release(&mut self, acked: u64) -> Result<(), Corrupt> {
        (acked <= self.written).then_some(()).ok_or(Corrupt)?;
        self.acked = acked;
        while let Some(len) =
            self.pieces.front().map(Piece::len).filter(|&len| self.first + len as u64 <= acked)
        {
            self.first += len as u64;
            if let Some(Piece::Own(bytes, _)) = self.pieces.pop_front()
                && self.spare.len() < MOST_SPARE
            {
                self.spare.push(bytes);
            }
        }
        Ok(())
    }

    #[inline]
    fn append(&mut self, size: usize, write: impl FnOnce(&mut [u8])) {
        if self.is_cut {
            return;
        }
        if !matches!(self.pieces.back(), Some(Piece::Own(_, ..PIECE))) {
            self.pieces.push_back(Piece::Own(self.spare.pop().unwrap_or_default(), 0));
        }
        let Some(Piece::Own(bytes, len)) = self.pieces.back_mut() else { return };
        if bytes.len() < *len + size {
            bytes.resize(*len + size, 0);
        }
        write(&mut bytes[*len..*len + size]);
        *len += size;
        self.end += size as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{inbox::Inbox, record::Kind},
        *,
    };

    /// Connections break at random, and lose what they hold.
    #[test]
    fn records_arrive_once_and_in_order_and_no_lent_byte_is_read_after_its_return() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lens =
                Vec::from_iter((0..60).map(|_| random.usize(..=[40, 65_000][seed as usize % 2])));
            let mut bodies = Vec::from_iter((0..).zip(&lens).map(|(at, &len)| vec![at as u8; len]));
            let (mut outbox, mut inbox, mut wire) =
                (Outbox::default(), Inbox::default(), VecDeque::new());
            let (mut sent, mut taken) = (0, 0);
            while taken < lens.len() {
                let header = |len| Header { kind: Kind::Frame, len, ack: 0, hurries: false };
                match random.u8(..9) {
                    0 if sent < lens.len() => {
                        outbox.push(header(lens[sent]), |room| room.copy_from_slice(&bodies[sent]));
                        sent += 1;
                    }
                    1 if sent < lens.len() && lens[sent] != 0 => {
                        // SAFETY: the body is changed only once it has been returned.
                        unsafe { outbox.lend(header(lens[sent]), &[], &bodies[sent]) };
                        outbox.hold(OpId(sent as u32));
                        sent += 1;
                    }
                    2 | 3 => {
                        let before = wire.len();
                        let bytes = outbox.unwritten().flat_map(|piece| piece.to_vec());
                        wire.extend(bytes.take(random.usize(..100_000)));
                        outbox.advance(wire.len() - before);
                    }
                    4 | 5 => {
                        let room = inbox.room();
                        let len = room.len().min(wire.len());
                        room.iter_mut().zip(wire.drain(..len)).for_each(|(at, byte)| *at = byte);
                        inbox.advance(len, random.bool());
                    }
                    6 => outbox.acknowledge(inbox.received as u32).unwrap(),
                    7 if random.bool() => outbox.copy_loans(),
                    7 => (outbox.trim(), inbox.trim()).0,
                    8 if random.bool() => (wire.clear(), outbox.resume(inbox.received).unwrap()).0,
                    _ => {}
                }
                while let Some(op) = outbox.next_returned() {
                    bodies[op.index()].fill(0xff);
                }
                while let Some((header, body)) = inbox.front().unwrap() {
                    assert!(inbox.get(body) == vec![taken as u8; lens[taken]], "seed {seed}");
                    inbox.pop(header);
                    taken += 1;
                }
            }
            assert_eq!(outbox.acknowledge(outbox.end as u32 + 1), Err(Corrupt));
        }
    }

    #[test]
    fn abandoning_keeps_the_records_before_the_first_loan_and_lets_nothing_follow() {
        let (mut outbox, payload) = (Outbox::default(), [7; 64]);
        let header = |len| Header { kind: Kind::Frame, len, ack: 0, hurries: false };
        outbox.push(header(8), |body| body.fill(1));
        for _ in 0..2 {
            // SAFETY: the payload is never changed, and the outbox reads it only here.
            unsafe { outbox.lend(header(64), &[], &payload) };
            outbox.abandon_loans();
        }
        let stream = Vec::from_iter(outbox.unwritten().flat_map(|it| it.to_vec()));
        assert_eq!(stream, [header(8).encode(), [1; 8], header(64).encode()].concat());
        outbox.advance(stream.len());
        // SAFETY: as above.
        unsafe { outbox.lend(header(64), &[], &payload) };
        assert!(outbox.is_written());
    }
}
