//! What is known of one request.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::endpoint::Exchange;
use super::text;
use super::workload::{Prompt, Request};

/// The characters of a prompt that are kept, by which to know it.
const EXCERPT_LENGTH: usize = 80;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Failed,
    /// The run ended first.
    Cancelled,
}

/// An entry of `requests`. docs/benchmarking.md explains each field.
#[derive(Serialize)]
pub struct Record {
    pub index: usize,
    pub conversation: u64,
    pub turn: u32,
    pub server: usize,
    pub status: Status,
    pub arrival_ms: f64,
    pub queue_ms: f64,
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub latency_ms: f64,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub truncated: bool,
    pub finish_reason: Option<String>,
    pub prompt: Option<String>,
    pub error: Option<String>,
    /// The time from each chunk to the next.
    #[serde(skip)]
    pub gaps_ms: Vec<f32>,
    /// Whether the server has counted the tokens.
    #[serde(skip)]
    pub has_usage: bool,
    /// Whether the reply came in one piece.
    #[serde(skip)]
    pub is_whole: bool,
    #[serde(skip)]
    max_tokens: u64,
    #[serde(skip)]
    ignore_eos: bool,
}

impl Record {
    /// A request that is being sent. It stays cancelled unless it is completed.
    pub fn new(index: usize, request: &Request, server: usize, sent: Duration) -> Self {
        let (prompt_tokens, text) = match &request.prompt {
            Prompt::Filler(filler) => (Some(filler.len().into()), None),
            Prompt::Text(text) => (None, Some(&**text)),
            Prompt::Chat(messages) => (None, messages.last().map(|last| &*last.content)),
            Prompt::Recorded(body) => (None, body.messages.last().map(String::as_str)),
        };
        Self {
            index,
            conversation: request.conversation,
            turn: request.turn,
            server,
            status: Status::Cancelled,
            arrival_ms: ms(request.arrival),
            queue_ms: ms(sent.saturating_sub(request.arrival)),
            ttft_ms: None,
            tpot_ms: None,
            latency_ms: 0.0,
            prompt_tokens,
            cached_tokens: None,
            output_tokens: 0,
            truncated: false,
            finish_reason: None,
            prompt: text.map(|text| text::excerpt(text, EXCERPT_LENGTH)),
            error: None,
            gaps_ms: Vec::new(),
            has_usage: false,
            is_whole: false,
            max_tokens: request.output_tokens.into(),
            ignore_eos: request.ignore_eos,
        }
    }

    /// Enters what came back, in a run that began at `start`.
    pub fn complete(&mut self, exchange: Exchange, start: Instant) {
        let Exchange { sent, ended, reply, error, .. } = exchange;
        let (finished, reason) = reply.finish.unzip();
        self.queue_ms = rounded(ms(sent - start) - self.arrival_ms).max(0.0);
        self.prompt_tokens = reply.prompt_tokens.or(self.prompt_tokens);
        self.cached_tokens = reply.cached_tokens;
        self.output_tokens = reply.output_tokens.unwrap_or(reply.chunks.len() as u64);
        self.has_usage = reply.output_tokens.is_some();
        self.is_whole = reply.is_whole;
        self.ttft_ms = reply.chunks.first().map(|first| ms(*first - sent));
        if error.is_some() {
            self.status = Status::Failed;
            self.error = error;
            self.latency_ms = ms(ended - sent);
            return;
        }

        self.status = Status::Ok;
        self.latency_ms = ms(finished.max(reply.chunks.last().copied()).unwrap_or(ended) - sent);
        // A reply may be nothing but a token without text.
        let ttft_ms = *self.ttft_ms.get_or_insert(self.latency_ms);
        self.tpot_ms = (self.output_tokens > 1 && !self.is_whole)
            .then(|| (self.latency_ms - ttft_ms) / (self.output_tokens - 1) as f64);
        self.gaps_ms = reply.chunks.windows(2).map(|pair| ms(pair[1] - pair[0]) as f32).collect();
        let is_at_limit = self.output_tokens >= self.max_tokens;
        let is_cut = match reason.as_deref() {
            Some("length" | "max_tokens" | "max_output_tokens") => true,
            // llama-server calls every response that.
            Some("completed") => is_at_limit,
            _ => false,
        };
        // A reply of a set length ends at its limit by design.
        self.truncated = is_cut && !(self.ignore_eos && is_at_limit);
        self.finish_reason = reason.map(|reason| text::excerpt(&reason, EXCERPT_LENGTH));
    }

    /// Ends a request that is still open when the run is `elapsed` old.
    pub fn cancel(&mut self, elapsed: Duration) {
        self.latency_ms = rounded(ms(elapsed) - self.sent_ms()).max(0.0);
    }

    pub fn sent_ms(&self) -> f64 {
        self.arrival_ms + self.queue_ms
    }

    pub fn end_ms(&self) -> f64 {
        self.sent_ms() + self.latency_ms
    }
}

/// Milliseconds, to the microsecond.
pub fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn rounded(ms: f64) -> f64 {
    (ms * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::serve::stream::Reply;

    /// It arrives at 100 ms and is sent at 130. The times of `chunks` are the run's too.
    fn record(chunks: &[u64], output_tokens: Option<u64>, ignore_eos: bool) -> Record {
        let start = Instant::now();
        let at = |ms: &u64| start + Duration::from_millis(*ms);
        let arrival = Duration::from_millis(100);
        let prompt = Prompt::Text("hello".into());
        let request =
            Request { arrival, prompt, output_tokens: 5, ignore_eos, conversation: 0, turn: 0 };
        let reply = Reply {
            chunks: chunks.iter().map(at).collect(),
            finish: Some((at(&400), "length".into())),
            output_tokens,
            ..Reply::default()
        };
        let mut record = Record::new(0, &request, 0, arrival);
        let sent = at(&130);
        let ended = at(&900);
        record.complete(Exchange { sent, ended, reply, error: None, refusal: None }, start);
        record
    }

    #[test]
    fn times_count_from_sending_and_tpot_divides_by_the_servers_tokens() {
        let record = record(&[200, 250, 400], Some(5), true);
        assert_eq!((record.queue_ms, record.ttft_ms), (30.0, Some(70.0)));
        assert_eq!((record.latency_ms, record.tpot_ms), (270.0, Some(50.0)));
        assert_eq!(record.gaps_ms, [50.0, 150.0]);
    }

    #[test]
    fn without_usage_chunks_are_counted_and_one_token_has_no_tpot() {
        assert_eq!(record(&[200, 400], None, true).tpot_ms, Some(200.0));
        let silent = record(&[], Some(1), true);
        assert_eq!((silent.ttft_ms, silent.tpot_ms), (Some(270.0), None));
    }

    #[test]
    fn a_reply_of_the_length_that_was_forced_is_not_truncated() {
        assert!(!record(&[200], Some(5), true).truncated);
        assert!(record(&[200], Some(4), true).truncated);
        assert!(record(&[200], Some(5), false).truncated);
    }
}
