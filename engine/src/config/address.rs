//! The address of `--metrics`.

use std::net::{Ipv4Addr, SocketAddr};

const FORMS: &str = "expected a port from 1 to 65535 such as 9464, which is on loopback; \
    :9464 for all interfaces; or 10.0.0.5:9464, [::1]:9464 or localhost:9464";

/// Reads an address to listen on. No name is looked up.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on = |host: Ipv4Addr, port: &str| format!("{host}:{port}").parse().ok();
    let address = match text.split_once(':') {
        None => on(Ipv4Addr::LOCALHOST, text),
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
            on(Ipv4Addr::LOCALHOST, port)
        }
        Some(_) => text.parse().ok(),
    };
    address.filter(|address: &SocketAddr| address.port() != 0).ok_or_else(|| FORMS.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_port_with_or_without_a_host() {
        for (text, address) in [
            (" 9464 ", "127.0.0.1:9464"),
            ("LocalHost:1", "127.0.0.1:1"),
            (":65535", "0.0.0.0:65535"),
            ("10.0.0.5:80", "10.0.0.5:80"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(parse_address(text).unwrap().to_string(), address);
            assert_eq!(parse_address(address), parse_address(text));
        }
        let wrong = ["", "0", "65536", "-1", "+80", ":", "::1", "::80", "10.0.0.5", "10.0.0.5:0"];
        for text in
            wrong.into_iter().chain(["localhost", "a.test:80", "http://localhost:80", "80/x"])
        {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
