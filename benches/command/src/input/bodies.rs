//! Reads recorded request bodies. Their text is kept, since the order of a tool's keys is a part of
//! the prompt.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::json;

/// The names of a reply's limit, in all APIs.
const LIMITS: [&str; 4] = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];
/// Fields that are no part of a message's prompt. Clients move them, or leave them out in one turn.
const UNRENDERED: [&str; 3] = ["cache_control", "type", "signature"];

/// An endpoint that generates text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Completions,
    ChatCompletions,
    /// Anthropic's.
    Messages,
    Responses,
}

/// One request.
#[derive(Clone, Debug, PartialEq)]
pub struct Body {
    pub api: Api,
    /// As it stands in the file.
    pub json: String,
    pub model: Option<String>,
    /// The most tokens of the reply, if it says so.
    pub max_tokens: Option<u32>,
    pub has_tools: bool,
    /// The tools, and a system prompt that is no message.
    pub preamble: String,
    /// The text of each message, or of the prompt.
    pub messages: Vec<String>,
    /// The fields that hold `max_tokens`.
    limits: Vec<&'static str>,
}

impl Api {
    /// Its path behind `/v1`.
    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/completions",
            Self::ChatCompletions => "/chat/completions",
            Self::Messages => "/messages",
            Self::Responses => "/responses",
        }
    }
}

/// The file's requests, in its order.
pub fn bodies(path: &Path) -> Result<impl Iterator<Item = Result<Body>> + use<>> {
    ensure!(
        json::is_json(path)?,
        "{} is not JSON: expected a request on each line",
        path.display()
    );
    json::objects(path, |text: Box<RawValue>, _| Body::parse(text.get()))
}

impl Body {
    fn parse(text: &str) -> Result<Self> {
        let body: Value = serde_json::from_str(text)?;
        let (api, messages) = match (&body["messages"], &body["input"], &body["prompt"]) {
            (Value::Array(all), ..) if is_anthropics(&body, all) => (Api::Messages, &all[..]),
            (Value::Array(all), ..) => (Api::ChatCompletions, &all[..]),
            (_, Value::Array(all), _) => (Api::Responses, &all[..]),
            (_, one @ Value::String(_), _) => (Api::Responses, std::slice::from_ref(one)),
            (.., one @ (Value::String(_) | Value::Array(_))) => {
                (Api::Completions, std::slice::from_ref(one))
            }
            _ => bail!("expected a request's body, with a list of messages, an input or a prompt"),
        };
        let has_tools = !body["tools"][0].is_null();
        let mut preamble = if has_tools { body["tools"].to_string() } else { String::new() };
        preamble.extend(["system", "instructions"].map(|name| text_of(&body[name])));

        let limits = Vec::from_iter(LIMITS.into_iter().filter(|name| !body[name].is_null()));
        let max_tokens = limits.iter().filter_map(|name| body[name].as_u64()).min();
        Ok(Self {
            api,
            json: text.into(),
            model: body["model"].as_str().map(String::from),
            max_tokens: max_tokens.and_then(|tokens| tokens.try_into().ok()),
            has_tools,
            preamble,
            messages: messages.iter().map(text_of).collect(),
            limits,
        })
    }

    /// The fields that limit its reply to `tokens`. There are none if it asks for no more.
    pub fn limited_to(&self, tokens: u32) -> Vec<(&'static str, Value)> {
        let names = match self.api {
            _ if self.max_tokens.unwrap_or(u32::MAX) <= tokens => &[],
            _ if !self.limits.is_empty() => &self.limits[..],
            Api::Responses => &["max_output_tokens"],
            _ => &["max_tokens"],
        };
        names.iter().map(|name| (*name, tokens.into())).collect()
    }

    /// Its text with these fields set. The values of all others keep their bytes.
    pub fn with(&self, fields: &[(&str, Value)]) -> String {
        if fields.is_empty() {
            return self.json.clone();
        }
        let edited = || {
            let mut all: BTreeMap<String, Box<RawValue>> = serde_json::from_str(&self.json)?;
            for (name, value) in fields {
                all.insert((*name).into(), to_raw_value(value)?);
            }
            serde_json::to_string(&all)
        };
        edited().expect("it has been read as an object")
    }
}

/// Whether it has anything that only Anthropic's API has. Without that, both give the same prompt.
fn is_anthropics(body: &Value, messages: &[Value]) -> bool {
    let mut tools = body["tools"].as_array().into_iter().flatten();
    let blocks = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
    let mut kinds = blocks.filter_map(|block| block["type"].as_str());
    ["system", "stop_sequences"].iter().any(|name| !body[name].is_null())
        || tools.any(|tool| !tool["input_schema"].is_null())
        || kinds.any(|kind| ["tool_use", "tool_result", "thinking", "image"].contains(&kind))
}

/// The strings and numbers in a value. A text is the same as a list of one block with that text.
fn text_of(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => format!("{text}\n"),
        Value::Array(items) => items.iter().map(text_of).collect(),
        Value::Object(fields) => {
            let rendered = fields.iter().filter(|(name, _)| !UNRENDERED.contains(&name.as_str()));
            rendered.map(|(_, value)| text_of(value)).collect()
        }
        other => format!("{other}\n"),
    }
}
