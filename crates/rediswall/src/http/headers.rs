//! Rate limit headers.

use compact_str::{CompactString, ToCompactString, format_compact};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::decision::Decision;

/// Every header that middleware may set.
pub const HEADER_NAMES: [&str; 7] = [
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "X-RateLimit-Policy",
    "RateLimit-Policy",
    "RateLimit",
    "Retry-After",
];

/// A header, whose value is printable ASCII.
#[derive(Clone, Debug)]
pub struct Header {
    /// An index into [`HEADER_NAMES`], so that hosts can prepare the names once.
    pub name: usize,
    pub value: CompactString,
}

impl Header {
    pub(super) fn retry_after(seconds: u64) -> Self {
        Self { name: 6, value: seconds.to_compact_string() }
    }
}

/// Which rate limit headers responses carry. A denial has `Retry-After` regardless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `X-RateLimit-Limit`, `-Remaining`, `-Reset` and `-Policy`.
    Legacy,
    /// `RateLimit` and `RateLimit-Policy`, from the IETF's eighth draft.
    Draft8,
    /// Both sets.
    Both,
    /// Neither.
    None,
}

impl Headers {
    pub(super) const NAMES: [(&str, Self); 3] =
        [("legacy", Self::Legacy), ("draft-8", Self::Draft8), ("both", Self::Both)];

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, headers)| *headers)
    }

    pub(super) fn write(self, decision: &Decision, out: &mut Vec<Header>) {
        let verdict = decision.verdict();
        let (limit, remaining, window) = (verdict.limit, verdict.remaining, verdict.window.div_ceil(1000));
        out.reserve(7);
        let mut put = |name, value| out.push(Header { name, value });
        if matches!(self, Self::Legacy | Self::Both) {
            put(0, limit.to_compact_string());
            put(1, remaining.to_compact_string());
            put(2, verdict.reset_at.div_ceil(1000).to_compact_string());
            put(3, format_compact!("{limit};w={window}"));
        }
        if matches!(self, Self::Draft8 | Self::Both) {
            // A structured field's string is printable ASCII with `"` and `\` escaped.
            let name = utf8_percent_encode(decision.tier(), CONTROLS)
                .to_string()
                .replace('\\', "\\\\")
                .replace('"', "\\\"");
            let reset_in = verdict.reset_at.saturating_sub(verdict.at).div_ceil(1000);
            put(4, format_compact!("\"{name}\";q={limit};w={window}"));
            put(5, format_compact!("\"{name}\";r={remaining};t={reset_in}"));
        }
    }
}
