//! What each rank publishes through the launcher at start-up: MPICH's "business card".

use crate::{Address, numa::Place};

const VERSION: u8 = 1;
const READY: u8 = 0;
const FAILED: u8 = 1;
const UNKNOWN: u32 = u32::MAX;
/// Of a failure's text, in characters.
const LONGEST_CAUSE: usize = 400;

/// A rank that has no worker says why, so that the others fail at once and can name the cause.
type RankInfo = Result<(Place, Address), String>;

pub(crate) fn encode(info: RankInfo) -> Vec<u8> {
    match info {
        Ok((Place { core, l3, node, socket }, address)) => {
            let place = [core, l3, node, socket].map(|it| it.unwrap_or(UNKNOWN).to_le_bytes());
            [&[VERSION, READY], place.as_flattened(), &address.to_bytes()].concat()
        }
        Err(cause) => {
            let cause = String::from_iter(cause.chars().take(LONGEST_CAUSE));
            [&[VERSION, FAILED], cause.as_bytes()].concat()
        }
    }
}

/// Bytes that cannot be parsed give an error too, with the reason.
pub(crate) fn decode(bytes: &[u8]) -> RankInfo {
    match bytes {
        [VERSION, READY, rest @ ..] if rest.len() >= 16 => {
            let word = |at: usize| u32::from_le_bytes(rest.as_chunks().0[at]);
            let part = |at| Some(word(at)).filter(|&it| it != UNKNOWN);
            let place = Place { core: part(0), l3: part(1), node: part(2), socket: part(3) };
            Ok((place, Address::from_bytes(&rest[16..]).map_err(|error| error.to_string())?))
        }
        [VERSION, FAILED, cause @ ..] => Err(String::from_utf8_lossy(cause).into()),
        _ => Err("it runs another version of nearwire; use one for all ranks".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_still_reads_and_writes_the_same() {
        // The address that follows has a version of its own.
        let golden = hex::decode(include_str!("../../tests/golden/card-v1.txt").trim()).unwrap();
        let address = crate::Context::new().unwrap().worker().unwrap().address();
        let bytes = [golden, address.to_bytes()].concat();
        let place = Place { core: None, l3: Some(7), node: Some(3), socket: Some(1) };
        let info = Ok((place, address));
        assert_eq!((encode(info.clone()), decode(&bytes)), (bytes.clone(), info));
        for len in 0..bytes.len() {
            assert!(decode(&bytes[..len]).is_err());
        }
    }
}
