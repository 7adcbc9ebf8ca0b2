//! The causes of misses that are known, how each shows, and what to do about it.

use std::sync::LazyLock;

use kvkeep_engine::counters::Reason;
use regex_lite::Regex;
use serde::Serialize;

use super::contrast::Contrast;
use crate::units::Size;

/// A regular expression that is compiled once.
macro_rules! pattern {
    ($($part:expr),+ $(,)?) => {{
        static PATTERN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&[$($part),+].concat()).expect("the tests use each pattern"));
        &*PATTERN
    }};
}

/// The markup that opens a model's reasoning.
const REASONING: &str = r"(?:<(?:\w+:)?think(?:ing)?>|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|START_THINKING\|>)";

/// A cause that has a remedy of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    AttributionHeader,
    DroppedReasoning,
    Tools,
    Date,
    Id,
    Tokenization,
    Budget,
    Upgrade,
}

impl Cause {
    /// That of a prompt which has diverged like this. The more telling signs go first.
    pub fn of(contrast: &Contrast) -> Option<Self> {
        let before = &*contrast.before;
        if pattern!(r"(?:billing-header:|cc_version=|cc_entrypoint=|\bcch=)[^;\n]*$")
            .is_match(before)
        {
            return Some(Self::AttributionHeader);
        }
        let sides = contrast.sides()?;
        let [old, new] = sides;
        let on_both = |pattern| sides.iter().all(|side| spans_difference(pattern, before, side));
        let signs = [
            (Self::DroppedReasoning, reasoning_at(before, old) > reasoning_at(before, new)),
            (Self::Tokenization, old.is_empty() || new.is_empty()),
            (Self::Tools, begins_a_tool(before, old)),
            (Self::Date, on_both(date())),
            (Self::Id, on_both(pattern!(r"(?i)\b[0-9a-f]{8}(?:-?[0-9a-f]{4,})*\b"))),
        ];
        signs.into_iter().find_map(|(cause, shows)| shows.then_some(cause))
    }

    /// Whether it shows at other tokens in each request.
    pub fn wanders(self) -> bool {
        !matches!(self, Self::Date | Self::Id)
    }
}

/// What to do about some misses. `needed_bytes` is what their longest prompt takes.
pub fn remedy(reason: Reason, cause: Option<Cause>, needed_bytes: u64) -> String {
    let text = match (cause, reason) {
        (Some(Cause::Budget), _) => {
            return format!(
                "The folder's budget is too small for one conversation, which takes {}. Give \
                 --disk several times that, or halve the rows with --store-type q8_0.",
                Size(needed_bytes)
            );
        }
        (Some(Cause::AttributionHeader), _) => {
            "Claude Code begins its system prompt with a header that changes. Start it with \
             CLAUDE_CODE_ATTRIBUTION_HEADER=0."
        }
        (Some(Cause::DroppedReasoning), _) => {
            "An earlier reply has lost its reasoning. Have the client send that back, and use a \
             chat template that keeps it: see llama-server's --reasoning-preserve."
        }
        (Some(Cause::Tools), _) => {
            "The tools come in another order, or are other tools. Send the same ones in the same \
             order, such as sorted by name, and connect all MCP servers before the first request."
        }
        (Some(Cause::Date), _) => {
            "A date or a time has changed. Move it from the system prompt to the latest message, \
             or leave it out."
        }
        (Some(Cause::Id), _) => {
            "An id has changed. Move it to the latest message, or leave it out."
        }
        (Some(Cause::Tokenization), _) => {
            "The text is the same, but was split into other tokens, as when a reply comes back. \
             Only a client that sends tokens can avoid that."
        }
        (Some(Cause::Upgrade), _) => {
            "Another build's rows are used only if a check shows that this one computes the same. \
             Each prompt misses once, and is then stored for this build."
        }
        (None, Reason::Diverged | Reason::NewText) => {
            "All behind a difference is computed again. If much of that stays the same, move what \
             changes behind it."
        }
        (None, Reason::OtherSettings) => {
            "The text is stored under other settings. Start every server with the same; `kvkeep ls` \
             shows those that the folder has."
        }
        (None, Reason::Evicted) => {
            "The rows were dropped. Give a larger --disk or --ram or a later --expire, or keep the \
             prompts with --pin."
        }
        (None, Reason::PassedThrough) => "The cache was not asked, for the reason above.",
        (None, Reason::ComputingFaster) => {
            "Reading was slower than computing. Put --dir on a faster disk, or add a pool with --ram."
        }
        (None, Reason::NoCheckpoint) => {
            "This model's reuse ends at a checkpoint, and none was near. A larger --disk keeps more."
        }
        (None, Reason::RestoreFailed) => {
            "The rows were damaged, late or gone when read. If that repeats, run `kvkeep verify`, \
             and look at the disk and the server's log."
        }
    };
    text.into()
}

/// Whether a match in one prompt's text has the first character that differs, or ends before it.
fn spans_difference(pattern: &Regex, before: &str, side: &str) -> bool {
    let text = [before, side].concat();
    pattern.find_iter(&text).any(|found| (found.start()..=found.end()).contains(&before.len()))
}

/// 2 if a reply's reasoning begins at the difference, 1 if that is empty, and else 0.
fn reasoning_at(before: &str, side: &str) -> usize {
    let patterns = [
        pattern!(r"\s*", REASONING, r"\s*"),
        pattern!(r"\s*", REASONING, r"(?:<\|message\|>)?\s*[^\s<\[]"),
    ];
    patterns.iter().filter(|pattern| spans_difference(pattern, before, side)).count()
}

/// Whether the difference lies where a chat template begins to declare a tool. A call has a name too,
/// but no description.
fn begins_a_tool(before: &str, side: &str) -> bool {
    let start = pattern!(
        r#""name":\s*"[\w.:-]*",\s*"(?:description|parameters)"|"#,
        r#""function":\s*\{\s*"(?:name|description)":\s*"[^"]*|"#,
        r"<function>\s*<name>[\w.:-]*|declaration:[\w.:-]*\{|",
        r"(?:namespace functions \{|=> any;)\s*(?://|type) .*",
    );
    spans_difference(start, before, side)
}

fn date() -> &'static Regex {
    const MONTH: &str = concat!(
        "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|",
        "Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)",
    );
    pattern!(
        r"\b(?:(?i:(?:mon|tues|wednes|thurs|fri|satur|sun)day)|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|",
        r"\b(?:\d\d?(?:\.|st|nd|rd|th)? )?",
        MONTH,
        r"\b\.?(?: \d\d?(?:st|nd|rd|th)?\b)?(?:,? \d{4})?|",
        r"\d{4}[-/.年]\d\d?[-/.月]\d\d?|\b\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?|",
        r"(?i:date|time(?:stamp)?)\W{1,4}(?:is )?\d[\d.]*",
    )
}

#[cfg(test)]
mod tests {
    use kvkeep_metrics::Difference;

    use super::*;

    /// `template` has `@` for what differs.
    fn cause(template: &str, sides: [&str; 2]) -> Option<Cause> {
        let [old, new] = sides.map(|side| Some(template.replace('@', side).into_bytes()));
        Cause::of(&Contrast::of(&Difference { offset: 0, old, new }).unwrap())
    }

    #[test]
    fn each_cause_is_known_in_the_forms_that_clients_and_templates_give_it() {
        use Cause::*;
        let tools = ["read_file", "run"];
        for (expected, template, sides) in [
            (
                AttributionHeader,
                "x-anthropic-billing-header: cc_version=2.1.9.@; cc_e",
                ["e51", "e07"],
            ),
            (AttributionHeader, "cc_entrypoint=cli; cch=@;You are", ["a5145", "0f3c2"]),
            (Date, "Today is @. You are", ["Monday", "Thursday"]),
            (Date, "Today is @. You are", ["Tuesday", "Thursday"]),
            (Date, "Today's date: @\n</env>", ["Sat Jan 02 2027", "Sun Jan 03 2027"]),
            (Date, "Today Date: @\n", ["26 Jul 2026", "27 Jul 2026"]),
            (Date, "It is @.", ["March 3, 2027", "March 31, 2027"]),
            (Date, "<current_date>@</current_date>", ["2026-12-31", "2027-01-01"]),
            (Date, "now: 2027-01-02T@Z", ["14:05:09", "14:05:41"]),
            (Date, "\"timestamp\": @,", ["1798898400", "1798898455"]),
            (Id, "session @ has", ["3f2a9c1e-77b0-4c1d", "9d41e0aa-1c2f-4e55"]),
            (Tools, r#"{"type": "function", "function": {"name": "@", "descr"#, tools),
            (Tools, r#"{"function":{"description":"@ it","name""#, ["Reads", "Runs"]),
            (Tools, r#"{"name": "@", "description": "#, tools),
            (Tools, "<function>\n<name>@</name>", tools),
            (Tools, "<|tool>declaration:@{description", tools),
            (Tools, "}) => any;\n\n// @ a file", ["Reads", "Writes"]),
            (DroppedReasoning, "assistant\n@Yes.", ["<think>\nLet me see", ""]),
            (DroppedReasoning, "assistant\n@Yes.", ["<think>\n\n</think>\n\n", ""]),
            (DroppedReasoning, "assistant\n@", ["<think>\nHm", "<tool_call>"]),
            (DroppedReasoning, "<think>@</think>Yes.", ["It is Monday", ""]),
            (DroppedReasoning, "<think>\n@\n</think>Yes.", ["Hm", ""]),
            (DroppedReasoning, "<|channel|>@<|message|>Yes", ["analysis", "final"]),
            (Tokenization, "the same text@", [" and more", ""]),
        ] {
            assert_eq!(cause(template, sides), Some(expected), "{template} {sides:?}");
        }
    }

    #[test]
    fn a_sign_that_is_only_near_the_difference_is_no_cause() {
        for (template, sides) in [
            ("Today is Monday. Your user is @.", ["Ann", "Bob"]),
            ("user\n@ is due on 2027-01-02", ["What", "Which"]),
            ("cc_entrypoint=cli; You are @", ["Claude", "an agent"]),
            (r#"<tool_call>{"name": "@", "arguments": {}}"#, ["read_file", "run"]),
            ("<think>\n@</think>", ["One way", "Another"]),
            ("assistant\n@Yes.", ["", "<think>\nHm</think>"]),
            ("I have @ apples", ["12", "13"]),
        ] {
            assert_eq!(cause(template, sides), None, "{template}");
        }
    }
}
