//! `kvkeep bench serve`. Order and counts are checked, and of times only what holds at any speed.

mod client;
mod files;
mod load;
mod mock;
mod real;
mod recorded;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use self::mock::Mock;
use crate::sandbox::Sandbox;

/// Short prompts that all arrive at once.
const SHORT: &str = "--lengths fixed --prompt-tokens 20 --output-tokens 5 --arrivals static";

/// The benchmark on a mock, with its report as JSON.
fn bench(sandbox: &Sandbox, mock: &Mock, options: &str) -> Command {
    sandbox.kvkeep(&format!("bench serve --json --url {} {options}", mock.url))
}

/// A field of each request of a run.
fn each(run: &Value, field: &str) -> Vec<Value> {
    run["requests"].as_array().unwrap().iter().map(|request| request[field].clone()).collect()
}

fn numbers(run: &Value, field: &str) -> Vec<f64> {
    each(run, field).iter().map(|value| value.as_f64().unwrap()).collect()
}

/// Writes `chats.json`, in which the user says these things and gets an answer to each.
fn write_chats(sandbox: &Sandbox, chats: &[&[&str]]) {
    let turn = |text: &&str| {
        let answer = "That is a good question, and here is a long enough answer to it.";
        [json!({ "from": "human", "value": text }), json!({ "from": "gpt", "value": answer })]
    };
    let chat =
        |texts: &&[&str]| json!({ "conversations": Vec::from_iter(texts.iter().flat_map(turn)) });
    fs::write(sandbox.path("chats.json"), Value::from_iter(chats.iter().map(chat)).to_string())
        .unwrap();
}
