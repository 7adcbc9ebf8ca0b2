//! Reads libkvkeep's lines out of a server's log. Only they tell its hits from the server's own.

use anyhow::{Context, Result, bail};

const PREFIX: &str = "kvkeep: ";

/// One hit, as the library logs it.
#[derive(Debug, PartialEq)]
pub struct Restore {
    /// The tokens that were not computed.
    pub tokens: u64,
    /// The tokens beyond those that got approximate rows.
    pub shifted: u64,
    /// The tiers that they came from, joined by `+`.
    pub source: String,
    /// The time that it took.
    pub ms: f64,
    /// The size of the rows.
    pub bytes: u64,
    /// llama.cpp's sequence, which is the server's slot.
    pub sequence: u32,
}

/// The hits in `log`, in order.
pub fn restores(log: &str) -> Result<Vec<Restore>> {
    let hits = messages(log).filter(|message| message.starts_with("restored "));
    hits.map(|hit| parse_restore(hit).with_context(|| format!("cannot understand '{PREFIX}{hit}'")))
        .collect()
}

/// Fails unless the library said that it caches.
pub fn ensure_caching(log: &str) -> Result<()> {
    if messages(log).any(|message| message.starts_with("caching ")) {
        return Ok(());
    }
    match messages(log).last() {
        Some(reason) => bail!("kvkeep does not cache on this server: {reason}"),
        None => bail!("kvkeep never attached to the server; `kvkeep doctor` may tell why"),
    }
}

/// Fails if the library is present, which would spoil a comparison with it.
pub fn ensure_absent(log: &str) -> Result<()> {
    if messages(log).next().is_some() {
        bail!("kvkeep is loaded into a server that must run without it; check LD_PRELOAD");
    }
    Ok(())
}

/// The server logs from a thread of its own, so a message may follow an unfinished line.
fn messages(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter_map(|line| Some(line.split_once(PREFIX)?.1))
}

fn parse_restore(message: &str) -> Option<Restore> {
    let (tokens, rest) = message.strip_prefix("restored ")?.split_once(" of ")?;
    let (_prompt, rest) = rest.split_once(" tokens from ")?;
    let (source, rest) = rest.split_once(" in ")?;
    let (ms, rest) = rest.split_once(" ms (")?;
    let (bytes, rest) = rest.split_once(" bytes, sequence ")?;
    let shifted = rest.split_once("; shifted ").and_then(|(_, rest)| rest.split(' ').next());
    Some(Restore {
        tokens: tokens.parse().ok()?,
        shifted: shifted.unwrap_or("0").parse().ok()?,
        source: source.into(),
        ms: ms.parse().ok()?,
        bytes: bytes.parse().ok()?,
        sequence: rest.split_once(')')?.0.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_is_found_among_the_servers_lines() {
        let log = "srv  main: model loaded\n\
                   slot update: kvkeep: restored 1500 of 1512 tokens from ram+disk in 9.1 ms \
                   (34560000 bytes, sequence 2), 0.4 ms of that to reserve cells\
                   ; shifted 7 more, which are approximate\n";
        let source = "ram+disk".into();
        let hit =
            Restore { tokens: 1500, shifted: 7, source, ms: 9.1, bytes: 34_560_000, sequence: 2 };
        assert_eq!(restores(log).unwrap(), [hit]);
    }

    #[test]
    fn a_hit_in_another_form_is_an_error_and_not_a_miss() {
        let error = restores("kvkeep: restored 1500 tokens\n").unwrap_err();
        assert!(error.to_string().contains("restored 1500 tokens"), "{error}");
    }

    #[test]
    fn only_the_librarys_own_word_counts_as_caching() {
        assert!(ensure_caching("kvkeep: caching model.gguf\n").is_ok());
        assert!(ensure_caching("srv: caching prompts\n").is_err());
        let error = ensure_caching("kvkeep: passing through: a hybrid model\n").unwrap_err();
        assert!(error.to_string().contains("a hybrid model"), "{error}");
    }
}
