//! Those who do a workload: kvkeep and its peers. Each checks its first run, which is not timed.

mod ggml;
mod kvkeep;
mod llama;
mod memcpy;
mod pool;

use crate::setup::{Run, Setup};
use crate::workload::Workload;

/// The last part of an id, and how to get its run ready.
pub type Entrant = (&'static str, for<'a> fn(Setup<'a>) -> Run<'a>);

pub fn entrants(workload: &Workload) -> Vec<Entrant> {
    let mut all: Vec<Entrant> = vec![("kvkeep", kvkeep::prepare), ("memcpy", memcpy::prepare)];
    if workload.device.is_cpu() && workload.case.is_like_ggml() {
        all.push(("ggml", ggml::prepare));
    }
    if workload.case.beside_llama && llama::is_provided(&workload.name()) {
        all.push(("llama", llama::prepare));
    }
    all
}
