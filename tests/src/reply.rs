//! A completion, and how to compare two.

use serde_json::Value;

use crate::Token;

/// What a server answered.
#[derive(Debug)]
pub struct Reply {
    /// The generated tokens.
    pub tokens: Vec<Token>,
    /// The prompt tokens that were really computed. It means nothing if requests overlapped.
    pub computed: usize,
    /// The likeliest tokens at each step, with their log-probabilities.
    pub top: Vec<Vec<(Token, f64)>>,
    /// The server's whole answer.
    pub json: Value,
}

impl Reply {
    /// Reads an answer, during which `counted` tokens were computed in all.
    pub fn new(json: Value, counted: usize) -> Self {
        assert!(json["error"].is_null(), "{json}");
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let token = |value: &Value| value.as_u64().unwrap() as Token;
        let tokens = Vec::from_iter(list(&json["tokens"]).iter().map(token));
        let candidate = |value: &Value| (token(&value["id"]), value["logprob"].as_f64().unwrap());
        let step = |step: &Value| list(&step["top_logprobs"]).iter().map(candidate).collect();
        let top = list(&json["completion_probabilities"]).iter().map(step).collect();
        // The last token of a reply is not decoded.
        let computed = counted.saturating_sub(tokens.len().saturating_sub(1));
        Self { tokens, computed, top, json }
    }

    /// The largest difference in log-probability among the first step's likeliest tokens.
    /// Later steps may rightly follow other tokens.
    pub fn distance(&self, other: &Self) -> f64 {
        self.distance_at(0, other)
    }

    /// The same at any step, for replies that have had the same tokens before it.
    pub fn distance_at(&self, step: usize, other: &Self) -> f64 {
        let difference = |(token, ours): &(Token, f64)| {
            let theirs = other.top[step].iter().find(|(candidate, _)| candidate == token);
            theirs.map_or(f64::INFINITY, |(_, theirs)| (ours - theirs).abs())
        };
        self.top[step][..5].iter().map(difference).fold(0.0, f64::max)
    }

    /// Demands the very same log-probabilities at every step.
    #[track_caller]
    pub fn assert_equals(&self, control: &Self) {
        assert!(!self.top.is_empty(), "the reply has no log-probabilities");
        assert_eq!(self.top, control.top);
    }

    /// Demands no more difference than another order of summing makes. Wrong rows give 0.1 or more.
    #[track_caller]
    pub fn assert_close_to(&self, control: &Self) {
        let distance = self.distance(control);
        assert!(distance < 0.03, "log-probabilities differ by {distance}");
    }
}
