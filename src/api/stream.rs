//! Byte streams. A write is cut into messages that each fit a frame, in a channel of their own.

use std::{
    fmt,
    io::{self, BufRead, ErrorKind, Read, Write},
};

use rustc_hash::FxHashMap;

use super::{Envelope, Filter, Worker};
use crate::{
    engine::{Engine, Found},
    error::{Error, Loss, Result},
    protocol::{Arrival, Channel, INLINE, Label, Pattern, PeerId},
    shm::copy::copy_slice,
    status::Endpoint,
};

const CONTEXT: u64 = Channel::Stream.context(0);
/// A worker with no more than this has forgotten no peer.
const FEW_STREAMS: usize = 512;
/// An empty message ends the stream.
const PIECE: Envelope =
    Envelope { label: Label { context: CONTEXT, tag: 0, data: 0 }, synchronous: false };

/// The ordered bytes between two workers, one sequence each way. See [`Worker::stream`].
///
/// Reads and writes block. [`fill_buf`](BufRead::fill_buf) lends up to 8 KiB where they arrived.
/// A write returns once its bytes are safe from this process's exit, so `flush` has nothing to do.
/// It waits for the reader only when 3 MiB are unread, and the reader waits for nothing from this side.
///
/// The stream ends when the peer [finishes](Self::finish) it or drops its worker. If the peer dies,
/// the bytes that came before are read, and then reads fail with [`ErrorKind::ConnectionReset`].
pub struct Stream<'a> {
    worker: &'a mut Worker,
    endpoint: Endpoint,
    peer: PeerId,
    /// The next piece, while it is known to be whole and at the front of its lane.
    in_lane: Option<Arrival>,
}

/// How far one peer's stream has got.
#[derive(Default)]
pub(super) struct Place {
    /// The piece that is being read, if it has been received.
    piece: Vec<u8>,
    /// How much of that has been read, or else of the next. A piece is received only when it must
    /// be, so one that is half read may still be in its lane, or be stored by another call.
    read: usize,
    ended: bool,
    finished: bool,
}

pub(super) type Places = FxHashMap<PeerId, Place>;

impl Worker {
    /// The byte stream to and from `endpoint`. There is one for each, apart from its messages. This
    /// is only a view of it, so drop it and ask again whenever the worker is needed for other things.
    ///
    /// ```
    /// use std::io::{BufRead, Write};
    ///
    /// # let mut worker = nearwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// writeln!(worker.stream(peer)?, "{} rows", 40)?;
    ///
    /// let mut line = String::new();
    /// worker.stream(peer)?.read_line(&mut line)?;
    /// assert_eq!(line, "40 rows\n");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn stream(&mut self, endpoint: Endpoint) -> Result<Stream<'_>> {
        let peer = self.peer(endpoint)?;
        if self.streams.len() > FEW_STREAMS {
            self.forget_streams();
        }
        Ok(Stream { worker: self, endpoint, peer, in_lane: None })
    }
}

impl Worker {
    /// Drops the places of the peers that have been forgotten, once they are half of all.
    #[inline(never)]
    fn forget_streams(&mut self) {
        self.core.read(|engine| {
            if self.streams.len() > 2 * engine.places() {
                self.streams.retain(|&peer, _| engine.knows(peer));
            }
        });
    }
}

impl Stream<'_> {
    /// Ends what this side writes. The peer reads the rest, and then the end of the file.
    pub fn finish(&mut self) -> Result<()> {
        if !self.place().finished {
            self.send(&[])?;
            self.place().finished = true;
        }
        Ok(())
    }

    /// Whether a read would find bytes, the end or an error, without waiting for the peer to write.
    /// It makes progress. Use it in [`Worker::wait_until`], for a timeout or for several peers.
    pub fn is_readable(&mut self) -> bool {
        let (pattern, peer) = (self.pattern(), self.peer);
        let has_news = |worker: &mut Worker| {
            let look = |engine: &mut Engine| {
                Ok(engine.seek(&pattern).is_some() || engine.loss(peer).is_some())
            };
            worker.core.enter(look).unwrap_or(true)
        };
        self.has_piece()
            || has_news(self.worker)
            || (self.worker.progress(), has_news(self.worker)).1
    }

    fn place(&mut self) -> &mut Place {
        self.worker.streams.entry(self.peer).or_default()
    }

    /// Or the end.
    fn has_piece(&mut self) -> bool {
        self.in_lane.is_some() || {
            let place = self.place();
            place.ended || !place.piece.is_empty()
        }
    }

    /// Reads the whole pieces that have arrived and fit, unless one has been begun.
    fn gather(&mut self, buffer: &mut [u8]) -> usize {
        let pattern = self.pattern();
        if self.has_piece() || self.place().read != 0 {
            return 0;
        }
        // What fails here fails again in `fill_buf`.
        self.worker.core.run(|engine| engine.gather(&pattern, buffer)).unwrap_or(0)
    }

    /// Lets go of the piece at hand, if all of it has been read.
    fn pass_if_read(&mut self) {
        let (in_lane, place) = (self.in_lane, self.place());
        let len = in_lane.map_or(place.piece.len(), |message| message.len);
        if (len != 0 || place.ended) && place.read >= len {
            let pattern = self.pattern();
            let is_passed = self.in_lane.take().is_none_or(|message| {
                // The service may have stored it meanwhile.
                let take = |engine: &mut Engine| {
                    engine.take_in_lane(&message).is_some()
                        || engine
                            .probe(&pattern)
                            .and_then(|(it, _)| engine.take_stored(it))
                            .is_some()
                };
                self.worker.core.enter_again(take) == Some(true)
            });
            if is_passed {
                let place = self.place();
                (place.read, place.piece) = (0, Vec::new());
            }
        }
    }

    fn pattern(&self) -> Pattern {
        Pattern { source: self.peer.into(), context: CONTEXT, tag: 0, mask: 0 }
    }

    fn send(&mut self, piece: &[u8]) -> Result<()> {
        self.in_lane = None;
        self.worker.send(self.endpoint, PIECE, piece)
    }

    /// Waits until the next piece is in the lane or has been received, or the stream has ended.
    fn await_piece(&mut self) -> Result<()> {
        let pattern = self.pattern();
        let (serial, len) = loop {
            match self.worker.wait_for_message(&pattern) {
                Ok(Found::Stored(serial, message)) => break (serial, message.len),
                Ok(Found::InLane(message)) => {
                    if self.worker.core.lock().peek_in_lane(&message).is_some_and(|p| !p.is_empty())
                    {
                        self.in_lane = Some(message);
                        return Ok(());
                    }
                    // This stores it, unless the service has.
                    self.worker.progress();
                }
                Err(Error::Peer { cause: Loss::Closed, .. }) => {
                    self.place().ended = true;
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        };
        let stored = self.worker.core.enter_again(|engine| engine.take_stored(serial)).flatten();
        let piece = match stored {
            Some(piece) => piece,
            None => {
                let mut piece = vec![0; len.min(INLINE)];
                let filter = Filter { claimed: Some((serial, self.worker.id)), ..Filter::any() };
                self.worker.recv(filter, &mut piece)?;
                piece
            }
        };
        let place = self.place();
        (place.ended, place.piece) = (piece.is_empty(), piece);
        Ok(())
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.worker.core.prepare().map_err(Error::from)?;
        // Once a piece is lent, the service stays out until the next call.
        while !self.has_piece()
            || self.in_lane.is_some_and(|it| {
                self.worker.core.lend(|engine| engine.peek_in_lane(&it)).is_none()
            })
        {
            self.in_lane = None;
            self.await_piece()?;
            // It may have been consumed after a write or another view had lost sight of it.
            self.pass_if_read();
        }
        let place = self.worker.streams.entry(self.peer).or_default();
        let piece = match &self.in_lane {
            Some(message) => self.worker.core.lend(|engine| engine.peek_in_lane(message)),
            None => Some(&place.piece[..]),
        };
        let changed = || io::Error::new(ErrorKind::InvalidData, "the lane was overwritten");
        piece.and_then(|piece| piece.get(place.read..)).ok_or_else(changed)
    }

    fn consume(&mut self, amount: usize) {
        let place = self.place();
        place.read = place.read.saturating_add(amount);
        if !self.worker.core.is_inherited() {
            self.pass_if_read();
            self.worker.core.end_loan();
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        if let gathered @ 1.. = self.gather(buffer) {
            return Ok(gathered);
        }
        let bytes = self.fill_buf()?;
        let len = bytes.len().min(buffer.len());
        copy_slice(&bytes[..len], &mut buffer[..len]);
        self.consume(len);
        Ok(len)
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.place().finished {
            return Err(io::Error::new(ErrorKind::BrokenPipe, "this side has finished the stream"));
        }
        for (sent, piece) in bytes.chunks(INLINE).enumerate() {
            match self.send(piece) {
                Ok(()) => {}
                Err(error) if sent == 0 => return Err(error.into()),
                // The next write fails too.
                Err(_) => return Ok(sent * INLINE),
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Stream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}

/// The [`Error`] is kept inside.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Peer { cause: Loss::Closed, .. } => ErrorKind::BrokenPipe,
            Error::Peer { cause: Loss::Died, .. } => ErrorKind::ConnectionReset,
            Error::Peer { cause: Loss::Corrupt(_), .. } => ErrorKind::InvalidData,
            Error::Peer { .. } => ErrorKind::NotConnected,
            Error::Misuse(_) => ErrorKind::InvalidInput,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
