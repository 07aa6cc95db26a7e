//! From a client's address to its identifier.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use compact_str::{CompactString, ToCompactString, format_compact};

/// How many leading bits of an IPv6 address identify a client, unless told otherwise.
pub const DEFAULT_IPV6_SUBNET: u8 = 56;

/// Reads an address that may carry a port, brackets or a zone.
pub(crate) fn parse(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let bare = text.split(['%', ']']).next()?.trim_start_matches('[');
    let ip = bare.parse::<IpAddr>().or_else(|_| text.parse::<SocketAddr>().map(|socket| socket.ip()));
    Some(ip.ok()?.to_canonical())
}

pub(crate) fn identify(ip: IpAddr, ipv6_subnet: u8) -> CompactString {
    match ip.to_canonical() {
        IpAddr::V4(ip) => ip.to_compact_string(),
        IpAddr::V6(ip) => {
            let bits = ipv6_subnet.clamp(1, 128);
            format_compact!("{}/{bits}", Ipv6Addr::from_bits(ip.to_bits() & u128::MAX << (128 - bits)))
        }
    }
}

/// Clients whose address is not known, as on a Unix socket, share one identifier.
pub(crate) fn identify_text(address: &str, ipv6_subnet: u8) -> CompactString {
    match parse(address) {
        Some(ip) => identify(ip, ipv6_subnet),
        None if address.is_empty() => "unknown".into(),
        None => address.into(),
    }
}

/// The identifier that middleware gives a client at `ip`: an IPv4 address, or an IPv6 network.
///
/// One subscriber usually holds a whole IPv6 prefix, so addresses are grouped by their first
/// `ipv6_subnet` bits (1 to 128).
///
/// ```
/// use rediswall::{DEFAULT_IPV6_SUBNET, identify_address};
///
/// assert_eq!(identify_address("::ffff:192.0.2.1".parse()?, DEFAULT_IPV6_SUBNET), "192.0.2.1");
/// assert_eq!(identify_address("2001:db8:0:1ff::7".parse()?, DEFAULT_IPV6_SUBNET), "2001:db8:0:100::/56");
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
pub fn identify_address(ip: IpAddr, ipv6_subnet: u8) -> String {
    identify(ip, ipv6_subnet).into_string()
}
