//! The part of llama-server's HTTP API that benchmarks use.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

/// For all requests but completions, whose prefill may rightly take hours.
const QUERY_TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));

/// A token's id.
pub type Token = u32;

/// A client of one server.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    address: SocketAddr,
}

/// A request for exactly `n_predict` greedy tokens. The names are the server's.
#[derive(Serialize)]
pub struct Completion {
    /// The prompt, which the server takes as it is.
    pub prompt: Vec<Token>,
    /// The length of the reply.
    pub n_predict: u32,
    /// Whether the server may reuse what its slot holds.
    pub cache_prompt: bool,
    /// The slot to use, unless the server is to choose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_slot: Option<u32>,
}

/// How a completion went.
pub struct Reply {
    /// When the request was sent.
    pub sent: Instant,
    /// When the first token arrived.
    pub first_token: Instant,
    /// When the reply ended.
    pub finished: Instant,
    /// The slot that served it, which is also llama.cpp's sequence.
    pub slot: u32,
    /// The server's own account.
    pub timings: Timings,
}

/// The server's account of a completion.
#[derive(Deserialize)]
pub struct Timings {
    /// The prompt tokens that it did not have. On some builds, that includes those which kvkeep restored.
    pub prompt_n: u64,
    /// The time that they took, with any restore.
    pub prompt_ms: f64,
    predicted_n: u32,
}

/// The last event of a streamed reply.
#[derive(Deserialize)]
struct Summary {
    id_slot: u32,
    timings: Timings,
}

impl Client {
    /// A client that ignores proxy variables, since the server is on this machine.
    pub fn new(address: SocketAddr) -> Self {
        // The server drops idle connections, and a request on a dropped one would fail.
        let config = Agent::config_builder().max_idle_connections(0);
        Self { agent: config.proxy(None).http_status_as_error(false).build().into(), address }
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether the model is loaded.
    pub fn is_ready(&self) -> bool {
        self.query::<Value>("/health", None).is_ok()
    }

    /// The context length that the model was trained for.
    pub fn trained_context(&self) -> Result<u64> {
        let models: Value = self.query("/v1/models", None)?;
        models["data"][0]["meta"]["n_ctx_train"].as_u64().context("/v1/models lacks n_ctx_train")
    }

    /// The tokens of `text`, without special ones.
    pub fn tokenize(&self, text: &str) -> Result<Vec<Token>> {
        #[derive(Deserialize)]
        struct Tokens {
            tokens: Vec<Token>,
        }
        Ok(self.query::<Tokens>("/tokenize", Some(json!({ "content": text })))?.tokens)
    }

    /// Streams a completion, and times it.
    pub fn complete(&self, completion: &Completion) -> Result<Reply> {
        let mut request = serde_json::to_value(completion)?;
        request["stream"] = json!(true);
        request["temperature"] = json!(0);
        request["ignore_eos"] = json!(true);
        let request = request.to_string();

        let sent = Instant::now();
        let body = self.send("/completion", Some(request), None)?;
        let mut first_token = None;
        for line in BufReader::new(body.into_reader()).lines() {
            let line = line?;
            let now = Instant::now();
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let first_token = *first_token.get_or_insert(now);
            let event: Value = serde_json::from_str(data)?;
            ensure!(event["error"].is_null(), "the server answered {}", event["error"]);
            if event["stop"] == true {
                let Summary { id_slot: slot, timings } = serde_json::from_value(event)?;
                let got = timings.predicted_n;
                let wanted = completion.n_predict;
                ensure!(got == wanted, "the reply has {got} tokens instead of {wanted}");
                return Ok(Reply { sent, first_token, finished: now, slot, timings });
            }
        }
        bail!("the reply broke off")
    }

    fn query<T: DeserializeOwned>(&self, path: &str, request: Option<Value>) -> Result<T> {
        let body = self.send(path, request.map(|json| json.to_string()), QUERY_TIMEOUT)?;
        serde_json::from_reader(body.into_reader())
            .with_context(|| format!("cannot understand the answer to {path}"))
    }

    fn send(&self, path: &str, json: Option<String>, timeout: Option<Duration>) -> Result<Body> {
        let url = format!("http://{}{path}", self.address);
        let response = match json {
            None => self.agent.get(&url).config().timeout_global(timeout).build().call(),
            Some(json) => {
                let request = self.agent.post(&url).content_type("application/json");
                request.config().timeout_global(timeout).build().send(json)
            }
        };
        response.map_err(Into::into).and_then(body_of).with_context(|| format!("{url} failed"))
    }
}

fn body_of(response: Response<Body>) -> Result<Body> {
    let status = response.status();
    let mut body = response.into_body();
    ensure!(status.is_success(), "{status}: {}", body.read_to_string()?);
    Ok(body)
}
