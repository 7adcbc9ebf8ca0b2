//! A server's address, as people write it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ureq::http::Uri;

/// Where a server is. It is shown without its password and its query, which may hold a key.
#[derive(Clone)]
pub struct Address {
    uri: Uri,
    /// The path of the API, which ends in its version.
    base: String,
}

impl Address {
    /// Takes the server's root, the base of its API, or one of its endpoints.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let scheme = if text.contains("://") { "" } else { "http://" };
        let uri: Uri = format!("{scheme}{text}").parse().ok()?;
        let host = uri.host().filter(|host| !host.is_empty())?;
        // A port that is out of range must not turn into the scheme's own.
        let has_bad_port = uri.port().is_none() && !uri.authority()?.as_str().ends_with(host);
        if has_bad_port || !matches!(uri.scheme_str()?, "http" | "https") {
            return None;
        }

        let path = uri.path().trim_end_matches('/');
        let endpoints = ["/chat/completions", "/completions", "/messages", "/responses", "/models"];
        let base = match endpoints.iter().find_map(|endpoint| path.strip_suffix(endpoint)) {
            Some(base) => base.into(),
            None if path.split('/').any(is_version) => path.into(),
            None => format!("{path}/v1"),
        };
        Some(Self { base, uri })
    }

    /// A server that this process has started.
    pub fn local(socket: SocketAddr) -> Self {
        Self::parse(&socket.to_string()).expect("a socket's address is a URL")
    }

    /// The URL of an endpoint of OpenAI's API, such as `/models`.
    pub fn endpoint(&self, path: &str) -> String {
        self.with_path(&self.base, path)
    }

    /// The URL of one of llama-server's own endpoints, which lie beside `/v1`.
    pub fn native_endpoint(&self, path: &str) -> String {
        self.with_path(self.base.strip_suffix("/v1").unwrap_or(&self.base), path)
    }

    /// The parts that must not be shown, should a server repeat them.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let login = self.authority().rsplit_once('@').map(|(login, _)| login);
        let password = login.and_then(|login| login.rsplit(':').next());
        password.into_iter().chain(self.uri.query())
    }

    pub fn is_https(&self) -> bool {
        self.scheme() == "https"
    }

    pub fn is_on_this_machine(&self) -> bool {
        let host = self.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    }

    fn with_path(&self, base: &str, path: &str) -> String {
        let query = self.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!("{}://{}{base}{path}{query}", self.scheme(), self.authority())
    }

    fn scheme(&self) -> &str {
        self.uri.scheme_str().unwrap_or_default()
    }

    fn authority(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }
}

fn is_version(segment: &str) -> bool {
    segment.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.authority().rsplit('@').next().unwrap_or_default();
        write!(f, "{}://{host}{}", self.scheme(), self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_lead_to_the_same_endpoint() {
        for path in
            ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/v1/messages"]
        {
            for scheme in ["", "http://", "HTTP://"] {
                let address = Address::parse(&format!("{scheme}box.test:8080{path}")).unwrap();
                assert_eq!(address.endpoint("/models"), "http://box.test:8080/v1/models");
                assert_eq!(address.native_endpoint("/tokenize"), "http://box.test:8080/tokenize");
            }
        }
    }

    #[test]
    fn a_proxys_path_is_kept() {
        let base = |text| Address::parse(text).unwrap().to_string();
        assert_eq!(base("https://box.test/llm"), "https://box.test/llm/v1");
        assert_eq!(base("https://box.test/v1beta/openai/"), "https://box.test/v1beta/openai");
    }

    #[test]
    fn a_password_and_a_query_are_sent_but_not_shown() {
        let address = Address::parse("http://me:word@[::1]:81/v1?key=k").unwrap();
        assert_eq!(address.endpoint("/models"), "http://me:word@[::1]:81/v1/models?key=k");
        assert_eq!(address.to_string(), "http://[::1]:81/v1");
        assert_eq!(Vec::from_iter(address.secrets()), ["word", "key=k"]);
        assert!(address.is_on_this_machine());
    }

    #[test]
    fn what_is_no_web_address_is_refused() {
        for text in ["", "ftp://box.test", "http://", "box.test:99999", "a b", "http://:80"] {
            assert!(Address::parse(text).is_none(), "{text}");
        }
    }
}
