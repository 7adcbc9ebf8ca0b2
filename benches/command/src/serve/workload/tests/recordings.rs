//! Recorded request bodies.

use serde_json::{Value, json};

use super::super::{Ideal, Prompt};
use super::Files;

/// No key is in its sorted place, and no value is written as serde_json would write it.
const CHAT: &str = r#"{"tools": [{"type": "function", "function": {"name": "z", "description": "\u00e9", "parameters": {"maximum": 1e3}}}], "messages": [{"role": "user", "content": "a"}]}"#;

fn recording(bodies: &[Value]) -> Files {
    Files::new(&[("r", &String::from_iter(bodies.iter().map(|body| format!("{body}\n"))))])
}

fn texts(files: &Files, flags: &str) -> Vec<String> {
    let requests = files.requests(&format!("--replay @r {flags}"));
    let text = |(prompt, tokens)| match prompt {
        Prompt::Recorded(body) => body.with(&body.limited_to(tokens)),
        other => panic!("{other:?} is not recorded"),
    };
    requests.into_iter().map(|it| (it.prompt, it.output_tokens)).map(text).collect()
}

#[test]
fn a_body_keeps_its_bytes_however_the_file_is_saved() {
    let long = CHAT.replace("\"a\"", &format!("\"{}\"", "long ".repeat(9000)));
    for file in [
        format!("{CHAT}\n{long}"),
        format!("\u{feff}{CHAT}\r\n\r\n{long}\r\n"),
        format!("[\n  {CHAT},\n  {long}\n]\n"),
    ] {
        assert_eq!(texts(&Files::new(&[("r", &file)]), ""), [CHAT, &long]);
    }
}

#[test]
fn all_of_a_file_is_sent_once_unless_fewer_are_asked_for() {
    let files = recording(&vec![json!({ "prompt": "a" }); 100]);
    let counts = ["", "--requests 3", "--requests 500"].map(|flags| texts(&files, flags).len());
    assert_eq!(counts, [100, 3, 100]);
    assert!(files.open("--replay @r").unwrap().is_sequential());
    assert!(!files.open("--replay @r --qps 2").unwrap().is_sequential());
}

#[test]
fn a_body_goes_to_the_endpoint_whose_fields_it_has() {
    let user = |content| json!([{ "role": "user", "content": content }]);
    let cases = [
        (json!({ "messages": user(json!("a")), "max_tokens": 9 }), "chat/completions"),
        (json!({ "messages": user(json!([{ "type": "image_url" }])) }), "chat/completions"),
        (json!({ "messages": [], "tools": [{ "function": {} }] }), "chat/completions"),
        (json!({ "messages": [], "system": "s" }), "messages"),
        (json!({ "messages": [], "tools": [{ "input_schema": {} }] }), "messages"),
        (json!({ "messages": user(json!([{ "type": "tool_result" }])) }), "messages"),
        (json!({ "input": "a" }), "responses"),
        (json!({ "input": user(json!("a")), "prompt": { "id": "p" } }), "responses"),
        (json!({ "prompt": [1, 2] }), "completions"),
    ];
    for (body, path) in cases {
        let request = recording(std::slice::from_ref(&body)).requests("--replay @r").remove(0);
        assert_eq!(request.to_json()["path"], format!("/v1/{path}"), "{body}");
    }
}

#[test]
fn max_tokens_lowers_a_limit_under_its_own_name_and_changes_nothing_else() {
    let files = recording(&[
        json!({ "input": "a" }),
        json!({ "messages": [], "max_completion_tokens": 99 }),
        json!({ "prompt": "a", "n_predict": -1 }),
        json!({ "prompt": "a", "max_tokens": 2 }),
    ]);
    let limited = [
        r#"{"input":"a","max_output_tokens":5}"#,
        r#"{"max_completion_tokens":5,"messages":[]}"#,
        r#"{"n_predict":5,"prompt":"a"}"#,
        r#"{"max_tokens":2,"prompt":"a"}"#,
    ];
    assert_eq!(texts(&files, "--max-tokens 5"), limited);
    let tools = &CHAT[CHAT.find('[').unwrap()..CHAT.find(", \"messages").unwrap()];
    assert!(texts(&Files::new(&[("r", CHAT)]), "--max-tokens 5")[0].contains(tools));
}

#[test]
fn a_request_that_adds_to_the_messages_of_another_is_its_next_turn() {
    // As in Claude Code, only the last message is a block, with a marker.
    let chat = |texts: &[&str]| {
        let (last, earlier) = texts.split_last().unwrap();
        let last = json!([{ "type": "text", "text": last, "cache_control": { "ttl": "1h" } }]);
        let contents = earlier.iter().map(|text| json!(text)).chain([last]);
        let messages = contents.map(|content| json!({ "role": "user", "content": content }));
        json!({ "system": "s", "messages": Vec::from_iter(messages) })
    };
    let chats: [&[&str]; 6] =
        [&["a"], &["b"], &["a", "A", "c"], &["b"], &["a", "A", "c", "C", "d"], &["a", "A", "e"]];
    let requests = recording(&chats.map(chat)).requests("--replay @r");
    let places = Vec::from_iter(requests.iter().map(|it| (it.conversation, it.turn)));
    assert_eq!(places, [(0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (3, 0)]);

    // At a token a byte, the system prompt has 2 tokens and each message 7.
    let mut ideal = Ideal::new(None);
    assert_eq!([ideal.add(&requests[0].prompt, 9), ideal.add(&requests[2].prompt, 23)], [9, 14]);
}

#[test]
fn a_slot_is_sized_by_tokens_and_not_by_the_limit_that_an_agent_allows() {
    let files = recording(&[json!({ "prompt": "word ".repeat(20_000), "max_tokens": 32_000 })]);
    let longest = files.open("--replay @r").unwrap().longest(|text| Ok(text.len() / 5)).unwrap();
    assert!((20_000 + 4096..32_000).contains(&longest), "{longest}");
}

#[test]
fn a_line_that_is_no_request_is_named_before_any_is_sent() {
    for (file, cause) in [
        (format!("{CHAT}\n{{\"conversations\": []}}"), "r, line 2: expected a request's body"),
        (format!("{CHAT}\n\n{}", &CHAT[..50]), "r, line 3: the file ends before this object"),
        ("POST /v1/messages".into(), "r is not JSON"),
        ("[]".into(), "there is nothing to send"),
    ] {
        Files::new(&[("r", &file)]).refuses("--replay @r", cause);
    }
}

#[test]
fn a_data_set_of_requests_with_tools_is_a_recording() {
    let files = Files::new(&[("r", CHAT)]);
    let [request] = &files.requests("--dataset @r")[..] else { panic!() };
    assert!(matches!(&request.prompt, Prompt::Recorded(body) if body.json == CHAT));
    let chats = files.requests("--dataset @r --multi-turn --min-length 1");
    assert!(matches!(chats[0].prompt, Prompt::Chat(_)));
}
