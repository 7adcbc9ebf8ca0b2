//! Loads servers that are already running.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use kvkeep_cli_common::{UsageError, options, output};

use super::Bench;
use super::address::Address;
use super::endpoint::{Endpoint, Terms};
use super::load::Target;
use super::report::{Outcome, Report};
use super::reuse::Reuse;

/// A server adds to the folder's counters from a thread of its own, soon after a prompt.
const SETTLING_TIME: Duration = Duration::from_millis(500);

/// Sends the workload to the servers at `--url`, and adds the outcome to `report`.
pub fn run(bench: &Bench<'_>, report: &mut Report) -> Result<()> {
    let args = bench.args;
    let addresses = args.url.iter().map(|url| Address::parse(url)).collect::<Option<Vec<_>>>();
    // It is not repeated, as it may hold a password.
    let addresses = addresses.ok_or_else(|| {
        UsageError("invalid value for --url: expected one such as http://HOST:PORT".into())
    })?;
    let model = args.model.as_ref().map(|name| name.to_string_lossy().into_owned());
    let api_key = api_key(args.api_key.clone())?;
    let terms = Terms { model, api_key, timeout: args.timeout, cache_prompt: true };
    let before = args.dir.as_deref().map(Reuse::of_folder).transpose()?;

    report.config.urls = addresses.iter().map(Address::to_string).collect();
    let connect = |address| Endpoint::connect(address, terms.clone());
    let endpoints: Arc<[Endpoint]> = addresses.into_iter().map(connect).collect::<Result<_>>()?;
    report.config.model = endpoints[0].model_names(&bench.workload.models);
    report.config.build = endpoints[0].build();
    let target = Target { vocabulary: endpoints[0].vocabulary().map(Arc::new), endpoints };
    output::progress(format_args!("sending to {}", report.config.urls.join(", ")));

    let mut load = bench.load("server")?;
    let result = load.run(&target, usize::MAX);
    let mut outcome = Outcome::new("server", None);
    outcome.records = load.finish();
    if let Some((dir, before)) = args.dir.as_deref().zip(before) {
        thread::sleep(SETTLING_TIME);
        outcome.reuse = Reuse::of_folder(dir).ok().map(|after| after.since(before));
    }
    report.notes.extend(target.endpoints.iter().flat_map(Endpoint::concessions));
    report.add(None, outcome, &bench.workload, target.vocabulary.as_deref())?;
    result.map(drop)
}

fn api_key(option: Option<String>) -> Result<Option<String>, UsageError> {
    let inherited = || Some(options::variable("KVKEEP_API_KEY")?.to_string_lossy().into_owned());
    let key = option.or_else(inherited).map(|key| key.trim().to_owned());
    match key.filter(|key| !key.is_empty()) {
        Some(key) if !key.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') => {
            Err(UsageError("invalid value for --api-key: expected printable ASCII".into()))
        }
        key => Ok(key),
    }
}
