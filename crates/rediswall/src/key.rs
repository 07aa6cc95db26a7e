//! Key names. They are part of the stored format; see `docs/storage.md`.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use compact_str::{CompactString, format_compact};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use sha2::{Digest, Sha256};

/// Braces would move a key's hash tag, and `#` marks a hashed identifier.
const RESERVED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'{').add(b'}').add(b'#');
const RESERVED_IN_NAME: &AsciiSet = &RESERVED.add(b':');
const LONGEST_PLAIN_ID: usize = 256;
pub(crate) const SLOTS: usize = 16_384;

/// An identifier as it stands in a key: ASCII, and different for different identifiers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Id(CompactString);

impl Id {
    #[inline]
    pub(crate) fn new(raw: &[u8]) -> Self {
        if raw.len() > LONGEST_PLAIN_ID {
            return Self(format_compact!("#{}", digest(raw)));
        }
        // Checked first, since the encoder is slow to find nothing to do.
        let is_plain = |byte: &u8| matches!(byte, b'&'..=b'z');
        match str::from_utf8(raw) {
            Ok(text) if raw.iter().fold(true, |all, byte| all & is_plain(byte)) => Self(text.into()),
            _ => Self(percent_encode(raw, RESERVED).collect()),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// The Cluster slot of this identifier's key, whose hash tag it is.
    pub(crate) fn slot(&self) -> usize {
        usize::from(crc16::State::<crc16::XMODEM>::calculate(self.0.as_bytes())) % SLOTS
    }
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(bytes))
}

/// The text that comes before the hash tag in a limiter's keys.
#[derive(Debug)]
pub(crate) struct Keys {
    pub counters: String,
    pub probes: String,
}

impl Keys {
    pub fn new(prefix: &str, name: &str, letter: char) -> Self {
        let prefix = percent_encode(prefix.as_bytes(), RESERVED);
        let name = percent_encode(name.as_bytes(), RESERVED_IN_NAME);
        // Each limiter probes under keys of its own, so that it never deletes another's.
        let probes = format!("{prefix}:probe:{:016x}", crate::shared::entropy());
        Self { counters: format!("{prefix}:{name}:{letter}"), probes }
    }
}
