//! Reads libkvkeep's lines out of a server's log. They do not say which context they are about.

use std::path::Path;

use kvkeep_compat::programs::UNCOUNTED_HITS;

/// Why nothing is cached, if the library has given a reason and has attached to no context.
pub fn refusal(log: &str) -> Option<String> {
    if messages(log, "caching in ").next().is_some() {
        return None;
    }
    let no_cache =
        messages(log, "warning: ").filter_map(|it| it.strip_suffix("; running uncached"));
    no_cache.chain(messages(log, "passing through: ")).next().map(Into::into)
}

/// What is kept in `dir`, of all contexts.
pub fn summary(log: &str, dir: &Path) -> Option<String> {
    let start = format!("caching in {} (", dir.display());
    let summaries = Vec::from_iter(messages(log, &start).filter_map(|it| it.strip_suffix(')')));
    (!summaries.is_empty()).then(|| summaries.join("; and in another context, "))
}

/// Why no context shifts, if each has said that it cannot.
pub fn cannot_shift(log: &str) -> Option<String> {
    let reasons = messages(log, "this context cannot shift, so it gets exact reuse: ");
    let reasons = Vec::from_iter(reasons);
    let is_for_all = reasons.len() >= messages(log, "caching in ").count();
    reasons.first().filter(|_| is_for_all).map(|reason| (*reason).into())
}

/// Why the server counts hits as computed, if the library has said that it does.
pub fn uncounted(log: &str) -> Option<String> {
    let end = format!(", so {UNCOUNTED_HITS}");
    messages(log, "").find_map(|message| Some(message.split_once(&end)?.0.into()))
}

/// The rest of each message with this start. One may follow an unfinished line of the server's.
fn messages<'a>(log: &'a str, start: &'a str) -> impl Iterator<Item = &'a str> {
    log.lines().filter_map(move |line| line.split_once("kvkeep: ")?.1.strip_prefix(start))
}
