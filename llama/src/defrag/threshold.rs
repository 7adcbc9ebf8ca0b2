//! The threshold that the program itself was given. llama.cpp still takes one, and ignores it.

use std::env;
use std::ffi::OsString;

use kvkeep_engine::config::parse_defrag_thold;

const FLAGS: [&str; 3] = ["-dt", "--defrag-thold", "--defrag_thold"];

/// The program's own flag goes before our setting, and its variable behind.
pub fn of_program() -> Option<f64> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let given = last_flag(env::args_os()).or_else(|| {
        variable("LLAMA_ARG_DEFRAG_THOLD").filter(|_| variable("KVKEEP_DEFRAG_THOLD").is_none())
    })?;
    let ignore = |why: &String| {
        log::warn!("ignoring the program's --defrag-thold '{}': {why}", given.display());
    };
    parse_defrag_thold(&given.to_string_lossy()).inspect_err(ignore).ok()
}

fn last_flag(arguments: impl Iterator<Item = OsString>) -> Option<OsString> {
    let arguments = Vec::from_iter(arguments.skip(1));
    let pair = arguments.windows(2).rfind(|pair| FLAGS.iter().any(|flag| pair[0] == *flag))?;
    Some(pair[1].clone())
}
