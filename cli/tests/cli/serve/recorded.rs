//! Recorded request bodies, with `--replay`.

use std::fs;

use serde_json::{Value, json};

use super::mock::{Mock, refusal, reply};
use super::{bench, each, numbers};
use crate::sandbox::{Sandbox, dependency, finish, model};

/// Two turns of an agent in each API. The second has a tool's call and its result.
fn conversations() -> [(&'static str, Value); 6] {
    let about = "reads a file and tells what is in it ".repeat(10);
    let schema = json!({ "type": "object", "properties": { "path": { "type": "string" } } });
    let function = json!({ "name": "read", "description": about, "parameters": schema });
    let question = |api: &str| json!({ "role": "user", "content": format!("What is {api}?") });
    let arguments = r#"{"path":"a"}"#;

    let chat = |messages| {
        let tools = json!([{ "type": "function", "function": function }]);
        ("chat/completions", json!({ "stream": true, "tools": tools, "messages": messages }))
    };
    let call = json!({ "name": "read", "arguments": arguments });
    let call = json!([{ "id": "c", "type": "function", "function": call }]);
    let call = json!({ "role": "assistant", "content": null, "tool_calls": call });
    let result = json!({ "role": "tool", "tool_call_id": "c", "content": "text" });
    let chats = [json!([question("chat")]), json!([question("chat"), call, result])].map(chat);

    let message = |messages| {
        let tools = json!([{ "name": "read", "description": about, "input_schema": schema }]);
        ("messages", json!({ "stream": true, "tools": tools, "messages": messages }))
    };
    let call = json!([{ "type": "tool_use", "id": "c", "name": "read", "input": { "path": "a" } }]);
    let call = json!({ "role": "assistant", "content": call });
    let result = json!([{ "type": "tool_result", "tool_use_id": "c", "content": "text" }]);
    let result = json!({ "role": "user", "content": result });
    let messages = [json!([question("it")]), json!([question("it"), call, result])].map(message);

    let response = |input| {
        let tools = json!([{ "type": "function", "name": "read", "description": about }]);
        ("responses", json!({ "stream": true, "tools": tools, "input": input }))
    };
    let call =
        json!({ "type": "function_call", "call_id": "c", "name": "read", "arguments": arguments });
    let result = json!({ "type": "function_call_output", "call_id": "c", "output": "text" });
    let responses = [json!([question("so")]), json!([question("so"), call, result])].map(response);

    std::array::from_fn(|index| [&chats, &messages, &responses][index % 3][index / 3].clone())
}

fn write_recording(sandbox: &Sandbox, bodies: impl IntoIterator<Item = Value>) {
    let lines = bodies.into_iter().map(|body| format!("{body}\n"));
    fs::write(sandbox.path("requests.jsonl"), String::from_iter(lines)).unwrap();
}

#[test]
fn each_body_reaches_its_endpoint_unchanged_and_in_order() {
    let sandbox = Sandbox::new();
    let mock = Mock::new(|_, _| reply());
    write_recording(&sandbox, conversations().map(|(_, body)| body));
    let mut command = bench(&sandbox, &mock, "--replay requests.jsonl --api-key hush");
    let report = finish(&mut command).exits(0).json();
    assert_eq!(each(&report, "conversation"), [0, 1, 2, 0, 1, 2]);
    assert_eq!(mock.calls().len(), 6);
    for (call, (path, body)) in mock.calls().iter().zip(conversations()) {
        assert!(call.head.starts_with(&format!("post /v1/{path} ")), "{}", call.head);
        assert_eq!(call.head.contains("x-api-key: hush"), path == "messages");
        assert_eq!(call.body, body);
    }
}

#[test]
fn the_recorded_model_is_asked_for_unless_another_is_given() {
    let sandbox = Sandbox::new();
    let whole =
        json!({ "choices": [{ "finish_reason": "stop" }], "usage": { "completion_tokens": 5 } });
    let mock = Mock::new(move |_, _| refusal(200, &whole));
    write_recording(&sandbox, [json!({ "model": "second", "prompt": "a" })]);
    for (options, name) in [("", "second"), ("--model mine", "mine")] {
        let mut command = bench(&sandbox, &mock, &format!("--replay requests.jsonl {options}"));
        let report = finish(&mut command).exits(0).json();
        assert_eq!(mock.calls().pop().unwrap().body, json!({ "model": name, "prompt": "a" }));
        assert_eq!(report["config"]["model"], name);
        assert_eq!(each(&report, "ttft_ms"), each(&report, "latency_ms"));
        assert_eq!(each(&report, "tpot_ms"), [Value::Null]);
        assert!(report["notes"].to_string().contains("not streamed"));
    }
}

/// On one of the builds, replies count kvkeep's hits as cached.
#[test]
fn a_comparison_counts_each_token_once_in_every_api_and_on_every_build() {
    for build in ["llama", "llama-9222"] {
        let sandbox = Sandbox::new();
        let mut bodies = conversations().map(|(_, body)| body);
        bodies[3]["stream"] = json!(false);
        write_recording(&sandbox, bodies);
        let options = "bench serve --json --replay requests.jsonl --max-tokens 3 --restart-after 3 \
                       --threads 1 --slots 1 --out out --plot plot.svg";
        let mut command = sandbox.kvkeep(options);
        command.arg("--model").arg(model("plain"));
        command.arg("--llama-server").arg(dependency(build).join("bin/llama-server"));
        let template =
            dependency("llama.cpp-1.0.0/models/templates/Qwen-Qwen2.5-7B-Instruct.jinja");
        let report =
            finish(command.args(["--", "--chat-template-file"]).arg(template)).exits(0).json();

        let tokens = |run: &Value| {
            assert_eq!(each(run, "status"), ["ok"; 6], "{build}");
            assert_eq!(each(run, "truncated"), [true; 6], "{build}");
            ["prompt_tokens", "tokens_cached", "tokens_restored", "tokens_computed"]
                .map(|name| run["summary"][name].as_u64().unwrap())
        };
        let [all, cached, restored, computed] = tokens(&report);
        assert_eq!(cached + restored + computed, all);
        assert_eq!(tokens(&report["baseline"]), [all, 0, 0, all]);
        // A second turn adds to its first, whose tools alone take hundreds of tokens.
        let prompts = numbers(&report, "prompt_tokens");
        let firsts = prompts[..3].iter().sum::<f64>() as u64;
        let first_misses = numbers(&report["stock"], "cached_tokens")[..3].iter().sum::<f64>();
        let ideal = all - firsts - first_misses as u64;
        assert!(
            prompts[0] > 400.0 && (ideal - 9..=ideal + 9).contains(&computed),
            "{build}: {computed}, {ideal}"
        );
        assert!(tokens(&report["stock"])[3] > computed + 400);

        let config = &report["config"];
        let names = [&config["model"], &config["build"], &config["machine"]["cpu"]];
        for file in ["out/report.html", "plot.svg"] {
            let text = fs::read_to_string(sandbox.path(file)).unwrap();
            assert!(names.iter().all(|name| text.contains(name.as_str().unwrap())), "{file}");
        }
    }
}
