//! The settings of the remote tier. Nothing here ever prints a password, or text that may hold one.

use std::ffi::OsStr;
use std::fmt;
use std::path::{self, PathBuf};
use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::setting::{Setting, Value, canonical, parse_text, settings, verbatim};
use super::source::Source;
use super::{ConfigError, parse_duration, parse_size};

const MAX_DEADLINE: Duration = Duration::from_secs(3600);
const MOONCAKE_PORT: u16 = 50051;

const FORMS: &str = "expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or the same with \
    valkey://, or with rediss:// or valkeys:// for TLS, or mooncake://MASTER[:PORT]; \
    percent-encode @ : / ? # % in a password";

/// The setting of [`RemoteConfig::url`].
pub const REMOTE: Setting = Setting {
    name: "remote",
    variable: "KVKEEP_REMOTE",
    value: Value::Secret("URL"),
    help: "Share with other hosts through Valkey, Redis or Mooncake: \
        redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], rediss:// for TLS, or \
        mooncake://MASTER[:PORT]. The password may also be in KVKEEP_REMOTE_PASSWORD",
    default: String::new,
    check: |text| verbatim(text, parse_remote),
};

/// The setting of [`RemoteConfig::ca`].
pub const REMOTE_CA: Setting = Setting {
    name: "remote-ca",
    variable: "KVKEEP_REMOTE_CA",
    value: Value::Path("FILE"),
    help: "Trust the certificates in this PEM file for the store's TLS, and not the system's",
    default: String::new,
    check: parse_text,
};

settings! {
    /// How to use a store that several hosts share.
    #[derive(Clone, Debug, PartialEq)]
    pub struct RemoteConfig {
        /// Where it is.
        url: RemoteUrl,
        /// The certificates to trust in the place of the system's.
        ca: Option<PathBuf>,
    }

    /// Have each write wait, in the background, until this many of Valkey's replicas have it; on
    /// Mooncake, keep this many copies of each value
    replicas: usize = 0;
    "replicas", "KVKEEP_REPLICAS", Value::Number("N"), canonical(parse_replicas);

    /// How long the store may keep a request waiting before it is left alone
    deadline: Duration = "500ms";
    "remote-deadline", "KVKEEP_REMOTE_DEADLINE", Value::Number("TIME"), verbatim(parse_deadline);

    /// The memory that this process gives to a Mooncake store; what is kept there ends with it
    mooncake_memory: u64 = "1GiB";
    "mooncake-memory", "KVKEEP_MOONCAKE_MEMORY", Value::Number("SIZE"), canonical(parse_size);

    /// How Mooncake moves values
    mooncake_protocol: String = "tcp";
    "mooncake-protocol", "KVKEEP_MOONCAKE_PROTOCOL", Value::Text("tcp|rdma"), canonical(parse_protocol);

    /// Mooncake's RDMA devices, such as mlx5_0,mlx5_1 [default: those that it finds]
    mooncake_devices: String = "";
    "mooncake-devices", "KVKEEP_MOONCAKE_DEVICES", Value::Text("LIST"), verbatim(parse_text);

    /// Mooncake's metadata server, such as http://master:8080/metadata or etcd://etcd:2379
    mooncake_metadata: String = "P2PHANDSHAKE";
    "mooncake-metadata", "KVKEEP_MOONCAKE_METADATA", Value::Text("URL"), verbatim(parse_text);

    /// Where Mooncake's other hosts reach this one [default: the address that leads to the master]
    mooncake_host: String = "";
    "mooncake-host", "KVKEEP_MOONCAKE_HOST", Value::Text("ADDRESS"), verbatim(parse_text);
}

/// What a URL's scheme names.
#[derive(Clone, Copy, PartialEq)]
pub enum StoreKind {
    /// Valkey or Redis.
    Valkey,
    /// Mooncake Store.
    Mooncake,
}

/// A store's address, with the credentials for it.
#[derive(Clone, PartialEq)]
pub struct RemoteUrl {
    pub(crate) kind: StoreKind,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) has_tls: bool,
    pub(crate) database: i64,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
}

impl RemoteConfig {
    /// The default settings, for the store at `url`.
    pub fn new(url: RemoteUrl) -> Self {
        Self::with_defaults(url, None)
    }

    /// As [`Config::from_settings`](super::Config::from_settings), for these settings alone.
    pub fn from_settings(settings: &[(&str, &OsStr)]) -> Result<Option<Self>, ConfigError> {
        Self::read(&mut Source(settings.into()))
    }

    pub(super) fn read(source: &mut Source) -> Result<Option<Self>, ConfigError> {
        let url = source.secret(REMOTE.variable, parse_remote)?;
        let password = source.secret("KVKEEP_REMOTE_PASSWORD", parse_text)?;
        // The host may change its working directory later.
        let ca = source.take(REMOTE_CA.variable).and_then(|(_, ca)| path::absolute(ca).ok());
        let Some(url) = url else {
            // A wrong value is refused without a store too.
            for setting in Self::SETTINGS {
                source.parsed(setting.variable, setting.check)?;
            }
            return Ok(None);
        };
        let url = RemoteUrl { password: url.password.or(password), ..url };
        Self::with_defaults(url, ca).read_settings(source).map(Some)
    }
}

/// Without the credentials.
impl fmt::Display for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, database, .. } = self;
        let scheme = match self.kind {
            StoreKind::Valkey if self.has_tls => "rediss",
            StoreKind::Valkey => "redis",
            StoreKind::Mooncake => "mooncake",
        };
        match host.contains(':') {
            true => write!(f, "{scheme}://[{host}]:{port}")?,
            false => write!(f, "{scheme}://{host}:{port}")?,
        }
        if *database == 0 { Ok(()) } else { write!(f, "/{database}") }
    }
}

impl fmt::Debug for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Reads a store's URL. The error does not repeat it, and neither may the caller.
pub fn parse_remote(text: &str) -> Result<RemoteUrl, String> {
    let url = match text.trim().split_once("://") {
        Some((scheme, master)) if scheme.eq_ignore_ascii_case("mooncake") => read_master(master),
        _ => read_valkey_url(text.trim()),
    };
    url.ok_or_else(|| FORMS.into())
}

fn read_valkey_url(text: &str) -> Option<RemoteUrl> {
    let mut url = redis::parse_redis_url(text)?;
    // Behind an unencoded `?` or `#`, a part of the password would pass for the host.
    (url.query().is_none() && url.fragment().is_none()).then_some(())?;
    let has_tls = matches!(url.scheme(), "rediss" | "valkeys");
    if has_tls {
        url.set_scheme("redis").ok()?;
    }
    let info = url.into_connection_info().ok()?;
    let ConnectionAddr::Tcp(host, port) = info.addr() else { return None };
    let settings = info.redis_settings();
    let is_name = host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._:".contains(&c));
    (is_name && *port > 0 && settings.db() >= 0).then(|| RemoteUrl {
        kind: StoreKind::Valkey,
        host: host.clone(),
        port: *port,
        has_tls,
        database: settings.db(),
        user: settings.username().map(String::from),
        password: settings.password().map(String::from),
    })
}

/// Mooncake's master is named like a node of Valkey, but has no login and no database.
fn read_master(master: &str) -> Option<RemoteUrl> {
    (!master.trim_end_matches('/').contains(['@', '/'])).then_some(())?;
    let text = format!("redis://{master}");
    let port = redis::parse_redis_url(&text)?.port().unwrap_or(MOONCAKE_PORT);
    Some(RemoteUrl { kind: StoreKind::Mooncake, port, ..read_valkey_url(&text)? })
}

/// Reads `tcp` or `rdma`, in any letter case.
fn parse_protocol(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    matches!(&*name, "tcp" | "rdma").then_some(name).ok_or_else(|| "expected tcp or rdma".into())
}

/// Reads a number of replicas.
fn parse_replicas(text: &str) -> Result<usize, String> {
    let count = text.trim().parse::<u8>().map(usize::from);
    count.map_err(|_| "expected a number of replicas from 0 to 255".into())
}

/// Reads a deadline.
pub(super) fn parse_deadline(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=MAX_DEADLINE;
    let time = parse_duration(text).ok().filter(|time| allowed.contains(time));
    time.ok_or_else(|| "expected a time from 1ms to 1h with its unit, such as 500ms or 2s".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn a_url_is_shown_without_its_credentials() {
        for (text, shown, user, password) in [
            ("redis://store", "redis://store:6379", None, None),
            (" valkey://:pw@[::1]:7/ ", "redis://[::1]:7", None, Some("pw")),
            ("rediss://me:p%40%2Fw@a.b:7/3", "rediss://a.b:7/3", Some("me"), Some("p@/w")),
            ("VALKEYS://me@127.0.0.1", "rediss://127.0.0.1:6379", Some("me"), None),
            ("Mooncake://master/", "mooncake://master:50051", None, None),
            ("mooncake://[::1]:6379", "mooncake://[::1]:6379", None, None),
        ] {
            let url = parse_remote(text).unwrap();
            assert_eq!([url.to_string(), format!("{url:?}")], [shown; 2]);
            assert_eq!((url.user.as_deref(), url.password.as_deref()), (user, password));
        }
    }

    #[test]
    fn a_malformed_url_is_refused_and_not_repeated() {
        for text in [
            "store:6379",
            "http://:hunter2@store",
            "redis://",
            "redis://:hunter2@",
            "redis://:hunter2@store:0",
            "redis://:hunter2@store:70000",
            "redis://:hunter2@store/first",
            "redis://:hunter2@store/-1",
            "redis://:hunter2@a,b",
            "redis://hunter2:1#x@store",
            "redis://hunter2:1?x@store",
            "redis://hunter2:1/x@store",
            "unix:///hunter2",
            "mooncake://",
            "mooncake://:hunter2@master",
            "mooncake://master:0",
            "mooncake://master/1",
        ] {
            let settings = [("dir", "/".as_ref()), ("remote", text.as_ref())];
            let error = Config::from_settings(&settings).unwrap_err().to_string();
            assert!(error.contains(FORMS) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
