//! `--metrics`, `kvkeep top` and `kvkeep why`, on real servers.

mod address;
mod figures;
mod reasons;
mod remote;
mod why;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use kvkeep_tests::{Cache, Server, Token, dependency, root, wait_until};
use serde_json::Value;

/// An address on loopback that no other test has.
#[derive(Clone, Copy)]
pub struct Address(pub SocketAddr);

/// The value of each series, under its name without `kvkeep_`, and `:` before its label's value.
#[derive(Debug)]
pub struct Metrics(BTreeMap<String, f64>);

impl Address {
    pub fn new() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        Self(([127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed)], 19464).into())
    }

    pub fn option(self) -> String {
        format!("--metrics {}", self.0)
    }

    /// The response to some bytes.
    fn exchange(self, request: &[u8]) -> io::Result<String> {
        let mut stream = TcpStream::connect(self.0)?;
        let mut response = String::new();
        stream.write_all(request)?;
        stream.read_to_string(&mut response).map(|_| response)
    }

    /// The page, as Prometheus's parser reads it.
    pub fn scrape(self) -> Metrics {
        let response = self.exchange(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        let (head, page) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.1 200 ") && head.contains("version=0.0.4"), "{head}");
        assert!(head.contains(&format!("Content-Length: {}\r\n", page.len())));
        let mut parser = Command::new(dependency("prometheus/bin/python"));
        parser.arg(root().join("tests/e2e/monitoring/read_metrics.py"));
        let mut parser = parser.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        parser.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
        let output = parser.wait_with_output().unwrap();
        assert!(output.status.success(), "{page}");
        Metrics(serde_json::from_slice(&output.stdout).unwrap())
    }

    /// The first page on which a series has reached a value.
    pub fn scrape_at(self, series: &str, least: f64) -> Metrics {
        let mut last = None;
        wait_until(&format!("count {series}"), || {
            last.insert(self.scrape()).0.get(series).is_some_and(|value| *value >= least)
        });
        last.unwrap()
    }

    pub fn is_listening(self) -> bool {
        TcpStream::connect(self.0).is_ok()
    }
}

impl Metrics {
    #[track_caller]
    pub fn get(&self, series: &str) -> f64 {
        *self.0.get(series).unwrap_or_else(|| panic!("there is no {series} in {self:#?}"))
    }

    #[track_caller]
    pub fn assert(&self, expected: &[(&str, u64)]) {
        let found = Vec::from_iter(expected.iter().map(|(it, _)| (*it, self.get(it) as u64)));
        assert_eq!(found, expected);
    }
}

/// The entry of `kvkeep top` for the request that `send` makes.
pub fn request_of(cache: &Cache, send: impl FnOnce()) -> Value {
    let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    send();
    let mut new = Vec::new();
    wait_until("show a request", || {
        new = cache.report("top")["recent_requests"].as_array().unwrap().clone();
        new.retain(|request| request["time"].as_f64().unwrap() >= began);
        !new.is_empty()
    });
    assert_eq!(new.len(), 1, "{new:#?}");
    new.remove(0)
}

/// A prompt's miss in `kvkeep top`: its reason, its token and its detail.
pub fn miss_of(cache: &Cache, server: &Server, prompt: &[Token]) -> String {
    let request = request_of(cache, || _ = server.complete(prompt));
    assert_eq!(request["tokens"], prompt.len());
    describe(&request)
}

pub fn describe(request: &Value) -> String {
    let miss = &request["miss"];
    let Some(reason) = miss["reason"].as_str() else { return "hit".into() };
    let detail = miss["detail"].as_str().map(|detail| format!(": {detail}"));
    format!("{reason} at {}{}", miss["token"], detail.unwrap_or_default())
}
