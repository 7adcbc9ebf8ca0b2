//! Reads a reply: server-sent events, each with a [`chunk`] in JSON, or else one whole object.

mod chunk;

use std::io::BufRead;
use std::mem;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// No chunk is nearly as long.
const MAX_EVENT_BYTES: usize = 4 << 20;

/// What has come of a reply so far.
#[derive(Debug, Default)]
pub struct Reply {
    /// When each chunk with generated text came. A chunk may hold several tokens.
    pub chunks: Vec<Instant>,
    /// When the server said why the reply ends, and its reason.
    pub finish: Option<(Instant, String)>,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// The prompt tokens that the server says it had.
    pub cached_tokens: Option<u64>,
    /// Whether it came in one piece, and not as a stream.
    pub is_whole: bool,
}

/// The event that is being read.
#[derive(Default)]
struct Event {
    name: String,
    data: String,
}

impl Reply {
    /// Reads to the reply's end, which must never be `timeout` without text. After an error,
    /// `self` has what came before.
    pub fn read(&mut self, mut body: impl BufRead, timeout: Duration) -> Result<()> {
        if body.fill_buf().context("the reply broke off")?.starts_with(b"{") {
            return self.read_whole(body);
        }
        let mut lines = Lines { body, after_return: false };
        let start = Instant::now();
        let mut event = Event::default();
        let mut stray = None;
        loop {
            let line = match lines.next() {
                Ok(Some(line)) => line,
                // Only the usage can be missing.
                Ok(None) | Err(_) if self.finish.is_some() => return Ok(()),
                Ok(None) => break,
                Err(error) => return Err(error.context("the reply broke off")),
            };
            let now = Instant::now();
            let silence = now - *self.chunks.last().unwrap_or(&start);
            ensure!(silence <= timeout, "no token came within --timeout");

            let line = line.trim_start_matches('\u{feff}');
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            match (field, value.trim()) {
                ("", _) if line.is_empty() => self.end_event(mem::take(&mut event), now)?,
                ("" | "id" | "retry", _) => {}
                ("event", name) => event.name = name.into(),
                ("data", "[DONE]") => {
                    let is_empty = self.chunks.is_empty() && self.finish.is_none();
                    ensure!(!is_empty, "the stream ended without a reply");
                    return Ok(());
                }
                ("data", data) => self.add_data(&mut event, data, now)?,
                // Older versions of llama-server.
                ("error", error) => bail!("{}", complaint(error)),
                _ => drop(stray.get_or_insert_with(|| line.to_owned())),
            }
        }
        match stray.filter(|_| self.chunks.is_empty()) {
            Some(line) => bail!("the answer is no event stream: {}", complaint(&line)),
            None => bail!("the reply broke off"),
        }
    }

    fn read_whole(&mut self, body: impl BufRead) -> Result<()> {
        self.is_whole = true;
        let reply = serde_json::from_reader(body.take(MAX_EVENT_BYTES as u64));
        let reply = reply.context("the answer is neither an event stream nor JSON")?;
        self.add_chunk(&reply, Instant::now())?;
        ensure!(self.finish.is_some(), "the answer is no reply: {}", complaint(&reply.to_string()));
        Ok(())
    }

    /// A chunk on one line counts at once, as some servers leave out the blank line behind it.
    fn add_data(&mut self, event: &mut Event, data: &str, now: Instant) -> Result<()> {
        if event.data.is_empty()
            && event.name != "error"
            && let Ok(chunk @ Value::Object(_)) = serde_json::from_str(data)
        {
            return self.add_chunk(&chunk, now);
        }
        event.data += data;
        ensure!(event.data.len() <= MAX_EVENT_BYTES, "an event is longer than 4 MiB");
        Ok(())
    }

    fn end_event(&mut self, Event { name, data }: Event, now: Instant) -> Result<()> {
        match name.as_str() {
            "error" => bail!("{}", complaint(&data)),
            "" | "message" if !data.is_empty() => {
                let chunk = serde_json::from_str(&data).ok();
                self.add_chunk(&chunk.with_context(|| format!("a chunk is no JSON: {data}"))?, now)
            }
            _ => Ok(()),
        }
    }

    fn add_chunk(&mut self, chunk: &Value, now: Instant) -> Result<()> {
        if let Some(error) = chunk::error(chunk) {
            bail!("{}", complaint(&error.to_string()));
        }
        if chunk::has_text(chunk) {
            self.chunks.push(now);
        }
        if let Some(reason) = chunk::finish_reason(chunk) {
            let has_failed = matches!(reason, "error" | "abort" | "failed" | "cancelled");
            ensure!(!has_failed, "the reply ended with '{reason}'");
            self.finish.get_or_insert((now, reason.into()));
        }
        let usage = chunk::usage(chunk);
        // Anthropic's last event may repeat the prompt's count without its cached part.
        self.prompt_tokens = usage.prompt_tokens.max(self.prompt_tokens);
        self.output_tokens = usage.output_tokens.or(self.output_tokens);
        self.cached_tokens = usage.cached_tokens.or(self.cached_tokens);
        Ok(())
    }
}

/// The message in a server's error, or else all of it.
pub fn complaint(text: &str) -> String {
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail"];
    places.iter().find_map(|place| json.pointer(place)?.as_str()).unwrap_or(text).into()
}

/// Lines that end in LF, CRLF or CR. None waits for a byte behind its end.
struct Lines<R> {
    body: R,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    fn next(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        loop {
            let bytes = self.body.fill_buf()?;
            if bytes.is_empty() && line.is_empty() {
                return Ok(None);
            }
            if mem::take(&mut self.after_return) && bytes.starts_with(b"\n") {
                self.body.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            line.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            ensure!(line.len() <= MAX_EVENT_BYTES, "a line is longer than 4 MiB");
            self.after_return = end.is_some_and(|end| bytes[end] == b'\r');
            let used = end.map_or(bytes.len(), |end| end + 1);
            let is_over = bytes.is_empty();
            self.body.consume(used);
            if end.is_some() || is_over {
                return Ok(Some(String::from_utf8_lossy(&line).into_owned()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    const TOKEN: &str = r#"data: {"choices":[{"text":"a","finish_reason":null}],"usage":null}"#;
    const FINISH: &str = r#"data: {"choices":[{"text":"","finish_reason":"length"}]}"#;

    /// Reads a byte at a time, so that every line and every CRLF is split.
    fn read(stream: &str) -> Result<Reply> {
        let mut reply = Reply::default();
        reply.read(BufReader::with_capacity(1, stream.as_bytes()), Duration::MAX).map(|()| reply)
    }

    #[test]
    fn every_framing_gives_the_same_reply() {
        let lines = [
            &format!("\u{feff}{TOKEN}\n"),
            ": keep-alive\n",
            "event: ping\ndata: 12:00\n",
            &format!("id: 7\n{}", TOKEN.replace("data: ", "data:")),
            "data: {\"choices\":\ndata: [{\"text\": \"two lines\"}]}\n",
            FINISH,
            r#"data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":5}}"#,
            r#"data: {"timings":{"cache_n":4}}"#,
        ];
        for end in ["\n", "\r\n", "\r"] {
            let reply = read(&lines.join("\n").replace('\n', end)).unwrap();
            let counts = [reply.prompt_tokens, reply.output_tokens, reply.cached_tokens];
            assert_eq!((reply.chunks.len(), counts), (3, [9, 5, 4].map(Some)), "{end:?}");
            assert_eq!(reply.finish.unwrap().1, "length");
        }
    }

    #[test]
    fn only_generated_text_is_a_token() {
        for (delta, chunks) in [
            (r#"{"role":"assistant"}"#, 0),
            (r#"{"role":"assistant","content":"","tool_calls":[]}"#, 0),
            (r#"{"content":null}"#, 0),
            (r#"{"content":" "}"#, 1),
            (r#"{"content":null,"reasoning_content":"hm"}"#, 1),
            (r#"{"reasoning":"hm"}"#, 1),
            (r#"{"tool_calls":[{"index":0}]}"#, 1),
        ] {
            let stream = format!("data: {{\"choices\":[{{\"delta\":{delta}}}]}}\n\n{FINISH}\n\n");
            assert_eq!(read(&stream).unwrap().chunks.len(), chunks, "{delta}");
        }
    }

    #[test]
    fn every_api_gives_the_same_counts_streamed_or_not() {
        let chat = r#""usage":{"prompt_tokens":9,"completion_tokens":5,"prompt_tokens_details":{"cached_tokens":4}}"#;
        let timings = r#""timings":{"prompt_n":5,"cache_n":4,"predicted_n":5}"#;
        let anthropics =
            r#""input_tokens":3,"cache_read_input_tokens":4,"cache_creation_input_tokens":2"#;
        let response = r#"{"status":"completed","error":null,"usage":{"input_tokens":9,"output_tokens":5,"input_tokens_details":{"cached_tokens":4}}}"#;
        let events = |chunks: &[&str]| chunks.iter().map(|it| format!("data: {it}\n\n")).collect();
        let anthropics_stream = events(&[
            &format!(
                r#"{{"message":{{"stop_reason":null,"usage":{{{anthropics},"output_tokens":0}}}}}}"#
            ),
            r#"{"content_block":{"type":"thinking","thinking":""}}"#,
            r#"{"delta":{"thinking":"hm"}}"#,
            r#"{"delta":{"signature":"x"}}"#,
            r#"{"content_block":{"type":"tool_use"}}"#,
            r#"{"delta":{"partial_json":"{}"}}"#,
            r#"{"delta":{"stop_reason":"tool_use"},"usage":{"input_tokens":3,"output_tokens":5}}"#,
        ]);
        let response_stream = events(&[
            r#"{"response":{"status":"in_progress","error":null}}"#,
            r#"{"type":"response.output_item.added","item":{"type":"message"}}"#,
            r#"{"type":"response.output_text.delta","delta":"a"}"#,
            r#"{"type":"response.output_item.added","item":{"name":"read"}}"#,
            r#"{"type":"response.output_item.done","item":{"name":"read","status":"completed"}}"#,
            &format!(r#"{{"response":{response}}}"#),
        ]);
        for (text, chunks, reason) in [
            (format!(r#"{{"choices":[{{"finish_reason":"stop"}}],{chat}}}"#), 0, "stop"),
            (format!("{TOKEN}\n{FINISH}\ndata: {{{timings}}}"), 1, "length"),
            (anthropics_stream, 3, "tool_use"),
            (
                format!(
                    r#"{{"stop_reason":"end_turn","usage":{{{anthropics},"output_tokens":5}}}}"#
                ),
                0,
                "end_turn",
            ),
            (response_stream, 2, "completed"),
            (response.into(), 0, "completed"),
        ] {
            let reply = read(&text).unwrap();
            let counts = [reply.prompt_tokens, reply.output_tokens, reply.cached_tokens];
            assert_eq!((reply.chunks.len(), counts), (chunks, [9, 5, 4].map(Some)), "{text}");
            assert_eq!((&*reply.finish.unwrap().1, reply.is_whole), (reason, chunks == 0));
        }
    }

    #[test]
    fn a_reply_that_goes_wrong_midway_fails_with_the_cause() {
        for (ending, cause) in [
            ("", "the reply broke off"),
            ("data: {\"choices\":[{\"te", "the reply broke off"),
            ("data: {\"error\":{\"message\":\"full\"}}\n\ndata: [DONE]\n\n", "full"),
            ("data: {\"object\":\"error\",\"message\":\"full\"}\n\n", "full"),
            ("error: {\"code\":500,\"message\":\"full\"}\n\n", "full"),
            ("event: error\ndata: {\"detail\":\"full\"}\n\n", "full"),
            ("data: <b>\n\n", "a chunk is no JSON: <b>"),
            ("data: {\"type\":\"error\",\"message\":\"full\"}\n\n", "full"),
            ("data: {\"response\":{\"error\":{\"message\":\"full\"}}}\n\n", "full"),
            (&FINISH.replace("length", "abort"), "the reply ended with 'abort'"),
        ] {
            assert_eq!(read(&format!("{TOKEN}\n\n{ending}")).unwrap_err().to_string(), cause);
        }
    }

    #[test]
    fn an_answer_without_a_reply_is_a_failure() {
        let cause = |stream| read(stream).unwrap_err().to_string();
        assert_eq!(cause("data: [DONE]\n\n"), "the stream ended without a reply");
        assert_eq!(cause("{\"error\":\"busy\"}"), "busy");
        assert_eq!(cause("{\"detail\":\"busy\"}"), "the answer is no reply: busy");
        assert_eq!(cause("busy"), "the answer is no event stream: busy");
        assert!(read(&format!("{TOKEN}\n\ndata: [DONE]\n\n")).is_ok());
    }
}
