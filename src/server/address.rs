//! Where a listener binds.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Address {
    /// `:9443`: every address of both IP families, or of IPv4 on a host without IPv6.
    Port(u16),
    Exact(SocketAddr),
}

impl Address {
    pub async fn bind(self) -> io::Result<TcpListener> {
        match self {
            Self::Exact(address) => TcpListener::bind(address).await,
            Self::Port(port) => {
                let families = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                TcpListener::bind::<&[SocketAddr]>(&families).await
            }
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(Self::Port),
            None => text.parse().ok().map(Self::Exact),
        };
        address.ok_or("expected :PORT or IP:PORT, such as :9443, 127.0.0.1:9443 or [::1]:9443")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, ":{port}"),
            Self::Exact(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_port_with_or_without_an_ip() {
        for text in [":9443", "127.0.0.1:0", "[::1]:8080"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["", "9443", ":", ":65536", "::1:80", "127.0.0.1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
