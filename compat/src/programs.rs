//! What llama.cpp's own programs say of themselves in their arguments and variables.

use std::ffi::{OsStr, OsString};
use std::path::Path;

/// The methods of llama-server's `server_tokens` that show whether a request may be cached.
pub const REQUEST_SYMBOLS: [&str; 3] = [
    crate::private_symbol!(validate),
    crate::private_symbol!(get_common_prefix),
    crate::private_symbol!(keep_first),
];

/// The methods that show how it reads its counts. Like those above, they are not libllama's.
pub const COUNT_SYMBOLS: [&str; 3] = [
    crate::private_symbol!(stats_to_json),
    crate::private_symbol!(dump_json),
    crate::private_symbol!(destroy_json),
];

/// What the log says of a server whose counts cannot be corrected, and `kvkeep doctor` looks for.
pub const UNCOUNTED_HITS: &str = "its replies count our hits as computed";

/// A program's name and its arguments.
pub struct CommandLine(pub Vec<OsString>);

impl CommandLine {
    /// That of this process.
    pub fn own() -> Self {
        Self(std::env::args_os().collect())
    }

    /// Why a cache would falsify its results, if it would. Its batches look like any prompt's.
    pub fn measurement(&self) -> Option<&'static str> {
        if self.runs("perplexity") {
            return Some("the program measures perplexity");
        }
        (self.runs("bench") || self.runs("batched-bench")).then_some("the program measures speed")
    }

    /// Whether it is a server, whose requests may have `cache_prompt`.
    pub fn is_server(&self) -> bool {
        self.runs("serve")
    }

    /// Whether requests are not to be cached unless they ask for it. As in llama.cpp, the last flag
    /// goes before the variables.
    pub fn turns_caching_off(&self, variable: impl Fn(&str) -> Option<OsString>) -> bool {
        let flag = |argument: &OsString| match &*argument.to_str()?.replace('_', "-") {
            "--no-cache-prompt" => Some(true),
            "--cache-prompt" => Some(false),
            _ => None,
        };
        let is_off =
            |value: OsString| ["off", "disabled", "false", "0"].iter().any(|it| value == *it);
        self.0.iter().skip(1).rev().find_map(flag).unwrap_or_else(|| {
            variable("LLAMA_ARG_NO_CACHE_PROMPT").is_some()
                || variable("LLAMA_ARG_CACHE_PROMPT").is_some_and(is_off)
        })
    }

    /// Whether it is `llama-TOOL`, perhaps with a suffix such as a version's, or `llama TOOL`.
    fn runs(&self, tool: &str) -> bool {
        let name = self.0.first().and_then(|path| Path::new(path).file_name());
        let name = name.map(OsStr::to_string_lossy).unwrap_or_default();
        let command = self.0.get(1).and_then(|command| command.to_str());
        name.strip_prefix("llama-").is_some_and(|rest| rest.starts_with(tool))
            || name.starts_with("llama") && command.is_some_and(|it| it.starts_with(tool))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(words: &str) -> CommandLine {
        CommandLine(words.split(' ').map(OsString::from).collect())
    }

    #[test]
    fn a_tool_is_known_by_its_name_or_as_a_command() {
        let measuring =
            ["/bin/llama-bench", "llama-bench-b9222", "llama bench", "llama-batched-bench"];
        assert!(measuring.iter().all(|words| line(words).measurement().is_some()));
        let others = ["llama-server -m bench", "python bench.py", "/llama-bench/llama-cli"];
        assert!(others.iter().all(|words| line(words).measurement().is_none()));
        let servers = ["llama-server", "llama serve", "llama server", "llama-cli", "python server"];
        assert_eq!(servers.map(|words| line(words).is_server()), [true, true, true, false, false]);
    }

    #[test]
    fn the_last_flag_goes_before_the_variables() {
        let is_off = |words, set: &str| {
            let value = |name: &str| Some(set.strip_prefix(name)?.strip_prefix('=')?.into());
            line(words).turns_caching_off(value)
        };
        assert!(is_off("s --cache-prompt --no_cache_prompt", "LLAMA_ARG_CACHE_PROMPT=1"));
        assert!(is_off("s", "LLAMA_ARG_CACHE_PROMPT=off"));
        assert!(is_off("s", "LLAMA_ARG_NO_CACHE_PROMPT="));
        assert!(!is_off("s --no-cache-prompt --cache-prompt", "LLAMA_ARG_CACHE_PROMPT=0"));
        assert!(!is_off("s", "LLAMA_ARG_CACHE_PROMPT=true"));
    }
}
