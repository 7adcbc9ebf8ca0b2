//! What is sent to a server, and what is made of its answers.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use kvkeep_engine::folder::{Counters, Folder};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use super::mock::{Call, Mock, STREAM, event, hang, refusal, reply, token};
use super::{SHORT, bench, each, numbers};
use crate::sandbox::{Sandbox, dependency, finish};

#[test]
fn counts_are_the_servers_and_tpot_follows_from_them() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|_, _| reply());
    let mut command = bench(&sandbox, &mock, &format!("{SHORT} --requests 4"));
    // A proxy is not for this machine's servers.
    let report = finish(command.env("ALL_PROXY", "http://127.0.0.1:0")).exits(0).json();
    assert_eq!(each(&report, "index"), [0, 1, 2, 3]);
    assert_eq!(each(&report, "prompt_tokens"), [11; 4]);
    assert_eq!(each(&report, "output_tokens"), [5; 4]);
    let [ttft, tpot, latency] = ["ttft_ms", "tpot_ms", "latency_ms"].map(|it| numbers(&report, it));
    for i in 0..4 {
        assert!(ttft[i] > 0.0 && (ttft[i] + 4.0 * tpot[i] - latency[i]).abs() < 1e-6);
    }
    let summary = &report["summary"];
    assert_eq!([&summary["tokens_cached"], &summary["truncated"]], [12, 0]);
    assert!(summary["tokens_restored"].is_null() && summary["tokens_computed"].is_null());

    let call = &mock.calls()[0];
    assert!(call.head.starts_with("post /v1/completions ") && !call.head.contains("authorization"));
    assert_eq!(call.body["prompt"].as_str().unwrap().split_whitespace().count(), 20);
    assert_eq!([&call.body["model"], &call.body["max_tokens"]], [&json!("first"), &json!(5)]);
    assert_eq!([&call.body["stream"], &call.body["ignore_eos"]], [true; 2]);
}

#[test]
fn the_folder_tells_what_was_restored_during_the_run() {
    let sandbox = Sandbox::new();
    let folder = Folder::open(&sandbox.path("cache"), 0).unwrap();
    folder.count(Counters { tokens_restored: 1000, ..Counters::default() }).unwrap();
    let mock = Mock::new(move |call, _| {
        let hit = Counters { tokens_restored: 4, tokens_shifted: 1, tokens_computed: 3, hits: 1 };
        folder.count(hit).unwrap();
        match call.number {
            // These count the hit as cached.
            2 | 3 => reply().replace("\"cached_tokens\":3", "\"cached_tokens\":8"),
            5 => refusal(500, &json!({})),
            _ => reply(),
        }
    });
    let options = format!("{SHORT} --requests 2 --concurrency 1 --dir cache");
    for cached in [3, 8] {
        let report = finish(&mut bench(&sandbox, &mock, &options)).exits(0).json();
        assert_eq!(each(&report, "cached_tokens"), [cached; 2]);
        let total = |kind| report["summary"][format!("tokens_{kind}")].clone();
        assert_eq!(["cached", "restored", "shifted", "computed"].map(total), [6, 8, 2, 6]);
    }

    // The hit of a request that fails must not lower what the others have computed.
    let report = finish(&mut bench(&sandbox, &mock, &options)).exits(0).json();
    assert_eq!(report["summary"]["tokens_restored"], 8);
    assert!(report["summary"]["tokens_computed"].is_null());
}

#[test]
fn every_kind_of_failure_is_counted() {
    let mock = Mock::new(|call, _| match call.number {
        0 => refusal(500, &json!({ "error": { "message": "out of memory" } })),
        1 => String::new(),
        2 => [STREAM, &token()].concat(),
        3 => [STREAM, &token(), &event(json!({ "error": "overloaded" }))].concat(),
        4 => refusal(200, &json!({ "choices": [] })),
        _ => reply(),
    });
    let options = format!("{SHORT} --requests 8 --concurrency 1");
    let report = finish(&mut bench(&Sandbox::new(), &mock, &options)).exits(0).json();
    assert_eq!(each(&report, "status"), [&["failed"; 5][..], &["ok"; 3]].concat());
    let errors = each(&report, "error");
    assert_eq!(errors[0], "HTTP 500: out of memory");
    assert_eq!(errors[2..4], ["the reply broke off", "overloaded"]);
    assert_eq!(report["summary"]["failed_ratio"], 5.0 / 8.0);
    assert_eq!(report["summary"]["output_tokens"], 15);
}

#[test]
fn a_silent_server_times_out_and_a_run_without_a_reply_fails() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|_, _| hang());
    let mut command = bench(&sandbox, &mock, &format!("{SHORT} --requests 2 --timeout 1s"));
    let finished = finish(&mut command).exits(1).says("no request succeeded: no token came");
    assert_eq!(each(&finished.json(), "status"), ["failed"; 2]);
}

#[test]
fn an_unreachable_server_is_reported_before_anything_is_sent() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|_, _| reply());
    // It takes connections, and never reads them.
    let deaf = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let url = format!("http://{}", deaf.local_addr().unwrap());
    let mut command = bench(&sandbox, &mock, &format!("{SHORT} --url {url}"));
    assert_eq!(finish(&mut command).exits(1).says(&format!("cannot reach {url}")).stdout, "");
    assert!(mock.calls().is_empty());
}

#[test]
fn fields_that_a_strict_server_refuses_are_left_out() {
    let mock = Mock::new(|call, _| {
        let complaints = [
            ("ignore_eos", "Unrecognized request argument supplied: ignore_eos"),
            ("max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        ];
        let complaint = complaints.iter().find(|(field, _)| !call.body[field].is_null());
        complaint.map_or_else(reply, |(_, it)| refusal(400, &json!({ "error": { "message": it } })))
    });
    let options = format!("{SHORT} --requests 3 --concurrency 1 --model mine");
    let report = finish(&mut bench(&Sandbox::new(), &mock, &options)).exits(0).json();
    assert_eq!(each(&report, "status"), ["ok"; 3]);
    assert!(report["notes"][0].as_str().unwrap().contains("refuses ignore_eos"));
    let calls = mock.calls();
    assert_eq!(calls.len(), 5);
    assert_eq!(calls[4].body["max_completion_tokens"], 5);
    assert_eq!(calls[4].body["model"], "mine");
}

#[test]
fn a_server_that_has_only_chats_gets_each_prompt_as_one() {
    const PAGE: &str = "HTTP/1.1 404 X\r\n\r\n<!DOCTYPE html><p>No such page";
    let is_chat = |call: &Call| call.head.starts_with("post /v1/chat/completions ");
    let mock = Mock::new(move |call, _| if is_chat(call) { reply() } else { PAGE.into() });
    let sandbox = Sandbox::new();
    let options = format!("{SHORT} --requests 3 --concurrency 1");
    let report = finish(&mut bench(&sandbox, &mock, &options)).exits(0).json();
    assert_eq!(each(&report, "status"), ["ok"; 3]);
    assert!(report["notes"][0].as_str().unwrap().contains("each is sent as a chat"));
    let calls = mock.calls();
    assert_eq!(Vec::from_iter(calls.iter().map(is_chat)), [false, true, true, true]);
    let chat = json!([{ "role": "user", "content": calls[0].body["prompt"] }]);
    assert_eq!(calls[1].body["messages"], chat);

    // A server that has taken a prompt is not asked twice.
    let mock = Mock::new(|call, _| if call.number == 1 { PAGE.into() } else { reply() });
    let report = finish(&mut bench(&sandbox, &mock, &options)).exits(0).json();
    let error = format!("{}/v1/completions: HTTP 404: Not Found", mock.url);
    assert_eq!(each(&report, "error"), [Value::Null, error.into(), Value::Null]);
}

#[test]
fn a_short_request_is_one_packet_so_that_a_full_listen_queue_does_not_reset_it() {
    let mock = Mock::new(|_, _| reply());
    let options = format!("{SHORT} --requests 100 --concurrency 1");
    finish(&mut bench(&Sandbox::new(), &mock, &options)).exits(0);
    assert!(mock.calls().iter().all(|call| call.came_whole));
    // One that is longer than any buffer loses nothing.
    let options = "--prompt-tokens 50000 --requests 1";
    finish(&mut bench(&Sandbox::new(), &mock, options)).exits(0);
    let prompt = &mock.calls()[100].body["prompt"];
    assert_eq!(prompt.as_str().unwrap().split_whitespace().count(), 50_000);
}

#[test]
fn a_key_reaches_the_server_and_no_result() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|call, _| match call.number {
        0 => refusal(403, &Value::from(call.head.clone())),
        _ => reply(),
    });
    let url = format!("{}/v1?token=hush-2", mock.url);
    let mut command = sandbox.kvkeep(&format!("bench serve {SHORT} --requests 2 --out out"));
    let finished = finish(command.args(["--url", &url]).env("KVKEEP_API_KEY", "hush-1")).exits(0);
    assert!(mock.calls()[1].head.contains("authorization: bearer hush-1"));
    assert!(mock.calls()[1].head.contains("?token=hush-2"));

    let all = [finished.stdout, finished.stderr, sandbox.shell("cat out/*")].concat();
    assert!(all.contains("bearer ***") && !all.contains("hush"), "{all}");
}

#[test]
fn https_needs_a_certificate_that_the_system_trusts() {
    let sandbox = Sandbox::new();
    let openssl = dependency("llama-9222/bin/openssl");
    sandbox.shell(&format!(
        "{openssl:?} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -config /dev/null \
         -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    ));
    let pem = |name| fs::read(sandbox.path(name)).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(&pem("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(&pem("key.pem")).unwrap();
    #[expect(deprecated, reason = "it is the one that the command has")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth().with_single_cert(chain, key);
    let mock = Mock::with_tls(config.unwrap());

    let mut command = bench(&sandbox, &mock, &format!("{SHORT} --requests 2"));
    finish(&mut command).exits(1).says("cannot reach").says("certificate");
    let report = finish(command.env("SSL_CERT_FILE", "cert.pem")).exits(0).json();
    assert_eq!(each(&report, "status"), ["ok"; 2]);
}

#[test]
fn a_wrong_option_is_named_before_anything_is_sent() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|_, _| reply());
    fs::write(sandbox.path("file"), "").unwrap();
    for (options, code, culprit) in [
        ("", 2, "--url"),
        ("--url ftp://127.0.0.1", 2, "--url"),
        ("--url URL --concurrency 0", 2, "--concurrency"),
        ("--url URL --time-limit -1", 2, "--time-limit"),
        ("--url URL --timeout 1e300", 2, "--timeout"),
        ("--url URL --api-key é", 2, "--api-key"),
        ("--url URL --servers 2", 2, "--servers"),
        ("--url URL --out file/out", 1, "file/out"),
        ("--url URL --dir gone", 1, "gone"),
        ("--model gone.gguf", 1, "gone.gguf"),
        ("--model file --llama-server no-such-server", 1, "no-such-server"),
        ("--model file --ram 5", 2, "--ram"),
        ("--model file --requests 4 --restart-after 4", 2, "--restart-after"),
    ] {
        let options = options.replace("URL", &mock.url);
        finish(&mut sandbox.kvkeep(&format!("bench serve {options}"))).exits(code).says(culprit);
    }
    assert!(mock.calls().is_empty());
}
