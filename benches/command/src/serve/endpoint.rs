//! A client of one server that speaks OpenAI's or Anthropic's API.

use std::collections::BTreeSet;
use std::io::{BufReader, ErrorKind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;
use ureq::typestate::WithBody;
use ureq::{Agent, RequestBuilder};

use super::address::Address;
use super::http::{agent, as_query, json_of, refusal};
use super::stream::Reply;
use super::text;
use super::workload::{Prompt, Request, Vocabulary};
use crate::input::bodies::{Api, Body};
use crate::input::sharegpt::{Message, Role};

/// The characters of an error that are kept.
const ERROR_LENGTH: usize = 300;

/// The fields that a server may refuse by name, and what follows from leaving each out.
const OPTIONAL_FIELDS: [(&str, &str); 4] = [
    ("ignore_eos", "replies may end early"),
    ("stream_options", "it may not count tokens"),
    ("max_tokens", "it gets max_completion_tokens"),
    ("temperature", "its replies may differ from run to run"),
];

/// How to talk to a server.
#[derive(Clone)]
pub struct Terms {
    /// The model to ask for, if not a recorded one or the first that the server lists.
    pub model: Option<String>,
    pub api_key: Option<String>,
    /// The longest wait for a token.
    pub timeout: Duration,
    /// Whether llama-server may reuse what it holds.
    pub cache_prompt: bool,
}

/// A server that has answered.
pub struct Endpoint {
    agent: Agent,
    address: Address,
    terms: Terms,
    /// The names of its models.
    models: Vec<String>,
    is_llama_server: bool,
    /// Which of [`OPTIONAL_FIELDS`] the server has refused.
    refused: [AtomicBool; OPTIONAL_FIELDS.len()],
    /// Whether it has `/completions`, once an answer has told.
    takes_prompts: OnceLock<bool>,
}

/// One request, as the client saw it.
pub struct Exchange {
    pub sent: Instant,
    pub ended: Instant,
    pub reply: Reply,
    /// Why it failed, fit to be shown.
    pub error: Option<String>,
    /// The status with which the server has refused it, and all that it has said.
    pub refusal: Option<(u16, String)>,
}

impl Exchange {
    /// Whether the server says that it has no such endpoint.
    fn is_unrouted(&self) -> bool {
        self.refusal.as_ref().is_some_and(|(status, _)| is_unrouted(*status))
    }
}

fn is_unrouted(status: u16) -> bool {
    matches!(status, 404 | 405 | 501)
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Input<'a> {
    #[serde(rename = "prompt")]
    Tokens(Vec<u32>),
    Prompt(String),
    Messages(&'a [Message]),
}

#[derive(Serialize)]
struct Completion<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(flatten)]
    input: &'a Input<'a>,
}

impl Endpoint {
    /// Asks the server for its models, which shows that it can be reached and takes the key.
    pub fn connect(address: Address, terms: Terms) -> Result<Self> {
        let agent = agent(&address, terms.timeout);
        let refused = Default::default();
        let takes_prompts = OnceLock::new();
        let mut endpoint = Self {
            agent,
            address,
            terms,
            models: Vec::new(),
            is_llama_server: false,
            refused,
            takes_prompts,
        };
        let models = endpoint.models().map_err(|error| anyhow!(endpoint.describe(&error)))?;
        endpoint.is_llama_server = models["data"][0]["owned_by"] == "llamacpp";
        let listed = models["data"].as_array().into_iter().flatten();
        endpoint.models = listed.filter_map(|model| Some(model["id"].as_str()?.into())).collect();
        Ok(endpoint)
    }

    /// The list of models, or null from a server that has none.
    fn models(&self) -> Result<Value> {
        let address = &self.address;
        let request = self.authorize(self.agent.get(address.endpoint("/models")));
        let response = match as_query(request).call() {
            Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                return Ok(Value::Null);
            }
            response => response.with_context(|| format!("cannot reach {address}"))?,
        };
        match response.status() {
            StatusCode::UNAUTHORIZED => {
                bail!("{address} wants a valid --api-key: {}", refusal(response))
            }
            StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE => {
                bail!("{address} is not ready: {}", refusal(response))
            }
            _ => Ok(json_of(response).unwrap_or_default()),
        }
    }

    /// The model that generated requests ask for.
    fn model(&self) -> Option<&String> {
        self.terms.model.as_ref().or(self.models.first())
    }

    /// The models that answer, given those that recorded requests ask for, fit to be shown.
    pub fn model_names(&self, recorded: &BTreeSet<String>) -> Option<String> {
        // A server with one model answers to any name.
        if self.terms.model.is_some() || self.models.len() == 1 || recorded.is_empty() {
            return self.model().map(|model| self.shown(model));
        }
        Some(self.shown(&Vec::from_iter(recorded.iter().map(String::as_str)).join(", ")))
    }

    /// The version of llama.cpp, if that is the server, fit to be shown.
    pub fn build(&self) -> Option<String> {
        if !self.is_llama_server {
            return None;
        }
        let request = self.authorize(self.agent.get(self.address.native_endpoint("/props")));
        Some(self.shown(json_of(as_query(request).call().ok()?)?["build_info"].as_str()?))
    }

    /// Ordinary tokens of the model, if the server takes prompts as token ids and tells them.
    pub fn vocabulary(&self) -> Option<Vocabulary> {
        if !self.is_llama_server {
            return None;
        }
        let body = json!({ "model": self.model(), "content": Vocabulary::sample() });
        let response =
            as_query(self.post(self.address.native_endpoint("/tokenize"))).send(body.to_string());
        let tokens = json_of(response.ok()?)?.get_mut("tokens")?.take();
        Vocabulary::new(serde_json::from_value(tokens).ok()?).ok()
    }

    /// A sentence for each thing that the server has refused.
    pub fn concessions(&self) -> impl Iterator<Item = String> {
        let chat_only = (self.takes_prompts.get() == Some(&false))
            .then_some(("plain prompts", "each is sent as a chat, and its template adds tokens"));
        let refused = self.refused_fields().chain(chat_only);
        refused.map(|(it, consequence)| format!("{} refuses {it}, so {consequence}", self.address))
    }

    /// Sends a request and reads its reply. If the server has only chats, a prompt becomes one.
    pub fn exchange(&self, request: &Request, vocabulary: Option<&Vocabulary>) -> Exchange {
        let text: &dyn Fn() -> String = match &request.prompt {
            Prompt::Chat(messages) => return self.send(request, &Input::Messages(messages)),
            Prompt::Recorded(body) => return self.replay(request, body),
            Prompt::Filler(filler) => &|| filler.text(),
            Prompt::Text(text) => &|| text.to_string(),
        };
        let as_chat = || {
            self.send(request, &Input::Messages(&[Message { role: Role::User, content: text() }]))
        };
        let input = match (&request.prompt, vocabulary) {
            _ if self.takes_prompts.get() == Some(&false) => return as_chat(),
            (Prompt::Filler(filler), Some(vocabulary)) => Input::Tokens(filler.tokens(vocabulary)),
            _ => Input::Prompt(text()),
        };
        let plain = self.send(request, &input);
        if plain.error.is_none() {
            self.takes_prompts.get_or_init(|| true);
        } else if plain.is_unrouted() && self.takes_prompts.get() != Some(&true) {
            let chat = as_chat();
            if !chat.is_unrouted() {
                self.takes_prompts.get_or_init(|| false);
                return chat;
            }
        }
        plain
    }

    /// If the server refuses a field that can be done without, the request starts anew.
    fn send(&self, request: &Request, input: &Input<'_>) -> Exchange {
        let is_chat = matches!(input, Input::Messages(_));
        let api = if is_chat { Api::ChatCompletions } else { Api::Completions };
        loop {
            let completion = Completion { options: self.options(request), input };
            let body = serde_json::to_string(&completion).expect("all keys are strings");
            let exchange = self.transmit(api, body);
            match &exchange.refusal {
                Some((400 | 422, words)) if self.concede(words, &completion.options) => {}
                _ => return exchange,
            }
        }
    }

    /// A recorded request changes only where an option says so.
    fn replay(&self, request: &Request, body: &Body) -> Exchange {
        let mut fields = body.limited_to(request.output_tokens);
        fields.extend(self.terms.model.as_ref().map(|model| ("model", json!(model))));
        fields.extend((!self.terms.cache_prompt).then_some(("cache_prompt", json!(false))));
        self.transmit(body.api, body.with(&fields))
    }

    fn transmit(&self, api: Api, body: String) -> Exchange {
        let mut request = self.post(self.address.endpoint(api.path()));
        if api == Api::Messages {
            request = request.header("anthropic-version", "2023-06-01");
            if let Some(key) = &self.terms.api_key {
                request = request.header("x-api-key", key);
            }
        }
        let sent = Instant::now();
        let mut reply = Reply::default();
        let mut refused = None;
        let result = match request.send(body) {
            Ok(response) if response.status().is_success() => {
                let body = BufReader::new(response.into_body().into_reader());
                reply.read(body, self.terms.timeout)
            }
            Ok(response) => {
                let status = response.status().as_u16();
                let (_, words) = refused.insert((status, refusal(response)));
                let place =
                    is_unrouted(status).then(|| format!("{}{}: ", self.address, api.path()));
                Err(anyhow!("{}{words}", place.unwrap_or_default()))
            }
            Err(ureq::Error::Timeout(_)) => Err(anyhow!("no token came within --timeout")),
            Err(error) => Err(error.into()),
        };
        let error = result.err().map(|error| self.describe(&error));
        Exchange { sent, ended: Instant::now(), reply, error, refusal: refused }
    }

    fn options(&self, request: &Request) -> Value {
        let mut options = serde_json::Map::new();
        let mut set = |name: &str, value| drop(options.insert(name.into(), value));
        set("stream", json!(true));
        set("stream_options", json!({ "include_usage": true }));
        set("max_tokens", json!(request.output_tokens));
        set("temperature", json!(0));
        if let Some(model) = self.model() {
            set("model", json!(model));
        }
        if request.ignore_eos {
            set("ignore_eos", json!(true));
        }
        if !self.terms.cache_prompt {
            set("cache_prompt", json!(false));
        }
        for (field, _) in self.refused_fields() {
            if let (Some(limit), "max_tokens") = (options.remove(field), field) {
                options.insert("max_completion_tokens".into(), limit);
            }
        }
        options.into()
    }

    fn refused_fields(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let fields = OPTIONAL_FIELDS.into_iter().zip(&self.refused);
        fields.filter(|(_, refused)| refused.load(Ordering::Relaxed)).map(|(field, _)| field)
    }

    /// Gives up the first field that was sent and that `refusal` names, if there is one.
    fn concede(&self, refusal: &str, sent: &Value) -> bool {
        let is_named = |field: &str| match field {
            // It is also named when a prompt is too long, and that is no reason to drop it.
            "max_tokens" => {
                refusal.contains("max_completion_tokens") && refusal.contains("support")
            }
            _ => refusal.contains(field),
        };
        let mut fields = OPTIONAL_FIELDS.iter().zip(&self.refused);
        let culprit = fields.find(|((field, _), _)| sent.get(field).is_some() && is_named(field));
        culprit.inspect(|(_, refused)| refused.store(true, Ordering::Relaxed)).is_some()
    }

    fn post(&self, url: String) -> RequestBuilder<WithBody> {
        self.authorize(self.agent.post(url)).content_type("application/json")
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.terms.api_key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        self.shown(&format!("{error:#}"))
    }

    /// A server's text without the secrets that it may repeat.
    fn shown(&self, text: &str) -> String {
        let secrets = self.terms.api_key.as_deref().into_iter().chain(self.address.secrets());
        let hide = |text: String, secret| text.replace(secret, "***");
        text::excerpt(&secrets.filter(|it| !it.is_empty()).fold(text.into(), hide), ERROR_LENGTH)
    }
}
