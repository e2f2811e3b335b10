//! Why a call was turned away. Unlike an [`Error`], it fits in a register.

use std::io;

use crate::error::Error;

#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub(crate) enum Refusal {
    Forked,
    ForeignEndpoint,
    ForeignRequest,
    StaleClaim,
    EndedScope,
    WaitsForItself,
    NoMemory,
    LongHeader,
    TooMany,
    InHandler,
    WouldBlock,
    Woken,
    TooManyPeers,
    ClosesItself,
    NoSuchRank,
    WrongTotal,
    MissingCounts,
    WrongSum,
    WrongOwnCount,
    UnequalReduction,
    BitwiseFloats,
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Self::Misuse(match refusal {
            Refusal::Forked => return Self::Forked,
            Refusal::WouldBlock => return Self::WouldBlock,
            Refusal::Woken => return Self::Woken,
            Refusal::TooManyPeers => "the worker has 1,048,574 peers; close some",
            Refusal::ClosesItself => {
                "a worker cannot close its endpoint to itself; drop the worker"
            }
            Refusal::NoSuchRank => "there is no such rank; they go from 0 to the size less one",
            Refusal::WrongTotal => {
                "the buffer of all ranks' blocks must be one rank's length times the number of ranks"
            }
            Refusal::MissingCounts => "there must be one count for each rank",
            Refusal::WrongSum => "the counts must add up to the length of their buffer",
            Refusal::WrongOwnCount => "this rank's own count must be the length of its own block",
            Refusal::UnequalReduction => "the output of a reduction must be as long as its input",
            Refusal::BitwiseFloats => "And, Or and Xor are for integers; use another operation",
            Refusal::InHandler => {
                "a handler cannot block; start the operation, and wait for it elsewhere"
            }
            Refusal::NoMemory => {
                return Self::system("keep a copy of a message")(io::ErrorKind::OutOfMemory);
            }
            Refusal::LongHeader => {
                "the header is longer than 8 KiB; move some of it to the payload"
            }
            Refusal::TooMany => "the worker has 16,777,216 requests; wait for some, or cancel them",
            Refusal::ForeignEndpoint => "the endpoint is another worker's; connect with this one",
            Refusal::ForeignRequest => "the request is another worker's; wait for it with that one",
            Refusal::StaleClaim => {
                "the claimed message has been received already, or is another worker's"
            }
            Refusal::EndedScope => "the request's scope has ended; wait for it inside the scope",
            Refusal::WaitsForItself => {
                "the worker would wait for itself for ever; start the matching operation first"
            }
        })
    }
}
