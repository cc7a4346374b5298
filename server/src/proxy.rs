//! The PROXY protocol, versions 1 and 2, by which a load balancer tells whose connection it passes on.

use std::io;
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// As long as the signature of version 2, and shorter than any header of version 1.
const START_BYTES: usize = 12;
const V1_BYTES_MAX: usize = 107;
/// The format allows 64 KiB of extensions, but what load balancers send fits in far less.
const V2_BYTES_MAX: usize = 4096;

fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("bad PROXY header: {}", problem.to_string()))
}

/// Reads the header and not a byte more. `None` for a connection of the balancer's own, such as a health check.
pub(crate) async fn read_source(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = vec![0; START_BYTES];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        let [command, family, high, low] = stream.read_u32().await?.to_be_bytes();
        let rest = usize::from(u16::from_be_bytes([high, low]));
        if rest > V2_BYTES_MAX {
            return Err(invalid("it is too long"));
        }
        header.extend([command, family, high, low]);
        stream.take(rest as u64).read_to_end(&mut header).await?;
        let header = v2::Header::try_from(&header[..]).map_err(invalid)?;
        return Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
            v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
            v2::Addresses::Unspecified | v2::Addresses::Unix(_) => None,
        });
    }
    if !header.starts_with(b"PROXY ") {
        return Err(invalid("the connection does not start with one"));
    }
    while !header.ends_with(b"\r\n") && header.len() < V1_BYTES_MAX {
        header.push(stream.read_u8().await?);
    }
    Ok(match v1::Header::try_from(&header[..]).map_err(invalid)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(mut bytes: &[u8]) -> Option<(Option<String>, &[u8])> {
        let source = futures_util::FutureExt::now_or_never(read_source(&mut bytes)).unwrap().ok()?;
        Some((source.map(|source| source.to_string()), bytes))
    }

    #[test]
    fn both_versions_give_the_source_and_leave_the_rest() {
        let v2 = |fields: &[u8]| [v2::PROTOCOL_PREFIX, fields].concat();
        for (header, source) in [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 5 1883\r\n".to_vec(), Some("192.0.2.1:5")),
            (b"PROXY TCP6 2001:db8::1 2001:db8::2 5 1883\r\n".to_vec(), Some("[2001:db8::1]:5")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (v2(&[0x21, 0x11, 0, 16, 192, 0, 2, 1, 192, 0, 2, 2, 0, 5, 7, 91, 0x04, 0, 1, 0]), Some("192.0.2.1:5")),
            (v2(&[0x20, 0, 0, 0]), None),
        ] {
            assert_eq!(read(&[&header[..], b"rest"].concat()), Some((source.map(String::from), &b"rest"[..])));
            assert!((0..header.len()).all(|cut| read(&header[..cut]).is_none()));
        }
        assert_eq!(read(b"GET / HTTP/1.1\r\n\r\n"), None);
    }

    proptest! {
        #[test]
        fn no_header_panics(line in "PROXY [ -~\r\n\u{e9}]{0,120}", fields in proptest::collection::vec(0..40u8, 0..60)) {
            read(line.as_bytes());
            read(&[v2::PROTOCOL_PREFIX, &fields].concat());
        }
    }
}
