//! What a stranger may send before there is a lane.

use crate::{Address, Error, shm::handshake};

/// Reads `bytes` as an address, as the text of one, and as a handshake message.
pub fn handshake(bytes: &[u8]) {
    address(bytes);
    // No fuzzer guesses a checksum.
    address(&[bytes, &crc32fast::hash(bytes).to_le_bytes()].concat());

    let text = String::from_utf8_lossy(bytes);
    match text.parse::<Address>() {
        Ok(address) => assert!(address.to_string().eq_ignore_ascii_case(text.trim())),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }

    match handshake::Message::decode(bytes) {
        // It is shown to the user.
        Ok(handshake::Message::Refusal(why)) => assert!(!why.contains(char::is_control)),
        Ok(message) => {
            let again = message.encode();
            assert_eq!(again.len(), bytes.len());
            assert_eq!(handshake::Message::decode(&again), Ok(message));
        }
        Err(_) => {}
    }
    let refusal = handshake::Message::Refusal(text.into()).encode();
    assert!(refusal.len() <= handshake::MAX_LEN);
    assert!(matches!(handshake::Message::decode(&refusal), Ok(handshake::Message::Refusal(_))));
}

fn address(bytes: &[u8]) {
    let parsed = Address::from_bytes(bytes);
    let typed = format!(" {}\r\n", hex::encode_upper(bytes)).parse::<Address>();
    assert_eq!(typed.as_ref().ok(), parsed.as_ref().ok());
    match parsed {
        Ok(address) => assert_eq!(address.to_bytes(), bytes),
        Err(error) => assert!(matches!(error, Error::Address(_))),
    }
}
