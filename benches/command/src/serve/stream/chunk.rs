//! What a chunk, or a whole reply, says in OpenAI's APIs and in Anthropic's.

use serde_json::Value;

/// The counts that a chunk has.
pub struct Usage {
    /// With the cached ones.
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
}

/// The error that it reports.
pub fn error(chunk: &Value) -> Option<&Value> {
    let reply = reply_in(chunk);
    let is_error = chunk["object"] == "error" || chunk["type"] == "error";
    (is_error || !reply["error"].is_null()).then_some(reply)
}

/// Whether it holds anything that the model generated. A role or an empty block is sent before that.
pub fn has_text(chunk: &Value) -> bool {
    let choice = &chunk["choices"][0];
    let delta = &choice["delta"];
    let texts = ["content", "reasoning_content", "reasoning", "refusal"].map(|name| &delta[name]);
    let anthropics = ["text", "thinking", "partial_json"].map(|name| &chunk["delta"][name]);
    let texts = texts.into_iter().chain(anthropics).chain([&choice["text"], &chunk["delta"]]);
    texts.filter_map(Value::as_str).any(|text| !text.is_empty())
        || !delta["tool_calls"][0].is_null()
        || chunk["content_block"]["type"] == "tool_use"
        || (chunk["type"] == "response.output_item.added" && chunk["item"]["name"].is_string())
}

/// Why the reply ends, in the API's word.
pub fn finish_reason(chunk: &Value) -> Option<&str> {
    let places = [
        "/choices/0/finish_reason",
        "/delta/stop_reason",
        "/stop_reason",
        "/incomplete_details/reason",
        "/status",
    ];
    let reason = places.iter().find_map(|place| reply_in(chunk).pointer(place)?.as_str());
    reason.filter(|reason| !["", "queued", "in_progress"].contains(reason))
}

/// `timings` is llama-server's. It is also there if the request has not asked for `usage`.
pub fn usage(chunk: &Value) -> Usage {
    // Beyond 32 bits, a count is no count, and sums could overflow.
    let count = |value: &Value| value.as_u64().filter(|count| *count < 1 << 32);
    let usage = &reply_in(chunk)["usage"];
    let timings = &chunk["timings"];
    let plus = |rest: &Value, cached: &[&Value]| {
        Some(count(rest)? + cached.iter().filter_map(|it| count(it)).sum::<u64>())
    };
    // Only Anthropic's `input_tokens` leaves the cached ones out, and only it has these fields.
    let read = &usage["cache_read_input_tokens"];
    let written = &usage["cache_creation_input_tokens"];
    let output = [&usage["completion_tokens"], &usage["output_tokens"], &timings["predicted_n"]];
    let cached = [
        &usage["prompt_tokens_details"]["cached_tokens"],
        &usage["input_tokens_details"]["cached_tokens"],
        read,
        &timings["cache_n"],
    ];
    Usage {
        prompt_tokens: count(&usage["prompt_tokens"])
            .or(plus(&usage["input_tokens"], &[read, written]))
            .or(plus(&timings["prompt_n"], &[&timings["cache_n"]])),
        output_tokens: output.into_iter().find_map(count),
        cached_tokens: cached.into_iter().find_map(count),
    }
}

/// Some events wrap the reply as it stands so far.
fn reply_in(chunk: &Value) -> &Value {
    [&chunk["response"], &chunk["message"]].into_iter().find(|it| it.is_object()).unwrap_or(chunk)
}
