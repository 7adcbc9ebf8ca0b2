//! Examines a draft head's context, so that its rows can be paged.

use std::sync::Arc;

use kvkeep_engine::config::StoreType;
use kvkeep_engine::{Key, KeyBuilder};
use kvkeep_manager::{Draft, DraftPart, Error};

use super::parts::{self, CacheTensor, Part};
use super::probe::{PROBE_TOKENS, Probe};
use super::{
    Attachment, copy_test, direct_test, graph_info, hyperparameters, label, memory_kind, root,
};
use crate::api::{Context, Export, Graph, HiddenState, Position};
use crate::call_trace::{KnownTensors, MAX_CACHES, Purpose};
use crate::draft::{Head, Layer};
use crate::model;
use crate::process::Process;

const NOT_PAGED: &str = "its memory is not just rows";

/// What one draft layer's graph shows.
struct Found {
    /// Each cache's planes, and whether it is a window.
    caches: Vec<(Vec<CacheTensor>, bool)>,
    known: KnownTensors,
    /// Its rows cannot change an answer, so they go with the target's to any build that accepts those.
    hyperparameters: Key,
}

/// Probes the context of a target's draft head. An error says why its rows cannot be paged.
pub fn attach_draft(
    context: Context,
    target: &Attachment,
    process: &Process,
) -> Result<(Draft, Arc<Head>), Error> {
    check_exports(target)?;
    let model = model::find(context.model()).ok_or("its files could not be identified")?;
    let identity = model.identity(process.store.folder()).map_err(|error| error.to_string())?;
    let mut probe = Probe::borrow(context)?;
    let zeros = vec![0.0; context.export_width(Export::Last)];
    probe.hidden = Some(HiddenState::Previous(zeros.into()));

    let mut parts = Vec::new();
    let examined = (0..context.draft_layers()).map(|number| {
        context.set_draft_layer(number);
        let Found { caches, known, hyperparameters } = examine(&probe)?;
        let mut layer = Layer { known, parts: Vec::new(), window: None, direct: None };
        let trace = probe.trace(Purpose::DryRun).knowing(known);
        let seen = probe.dry_run(Position::FIRST, &[0; PROBE_TOKENS], trace)?;
        context.synchronize();
        for ((planes, is_window), placed) in caches.into_iter().zip(seen.placed_in_each()) {
            let cells = placed.into_iter().map(|(_, cell)| cell).collect();
            let rows = copy_test::choose_path(&probe, &planes, cells, StoreType::Native)?.cache;
            let mut key = KeyBuilder::new("draft");
            key.bytes(target.root.0).bytes(identity.0).bytes(hyperparameters.0);
            key.number(parts.len() as i64);
            let root = root::add_planes(&mut key, &planes).finish();
            label::write_for_draft(root, process, target, &planes);
            layer.parts.push((parts.len(), planes[0].streams));
            let window = context.window_tokens().filter(|_| is_window);
            layer.window = layer.window.or(window.map(|_| parts.len()));
            let store = process.host_store_for(&rows, None);
            parts.push(Arc::new(DraftPart { rows, root, window, store }));
        }
        let has_one_cache = layer.parts.len() == 1 && layer.window.is_none();
        probe.known = known;
        // The server tries a head with two tokens, so every graph takes that many.
        let tokens = &direct_test::TOKENS[..PROBE_TOKENS];
        let table = has_one_cache.then(|| probe.table()).flatten();
        layer.direct =
            table.and_then(|it| direct_test::prove(&probe, it, layer.parts[0].1, None, tokens));
        probe.clear();
        Ok(layer)
    });
    let layers = examined.collect::<Result<_, Error>>();
    context.set_draft_layer(0);
    let head = Arc::new(Head::new(context, layers?));
    Ok((Draft { host: head.clone(), parts }, head))
}

/// A batch that we have changed needs its hidden states put in order, so we must know where they go.
fn check_exports(target: &Attachment) -> Result<(), Error> {
    let mut probe = Probe::borrow(target.context)?;
    probe.known.exports = true;
    let seen = probe.dry_run(Position::FIRST, &[0], probe.trace(Purpose::DryRun))?;
    let is_seen = seen.fetched_results || !seen.device_buffers.is_empty();
    if is_seen { Ok(()) } else { Err("the hidden states reach it out of our sight".into()) }
}

fn examine(probe: &Probe) -> Result<Found, Error> {
    let (held, _) = memory_kind::held(probe)?;
    let tokens = probe.words(0, PROBE_TOKENS);
    let words = tokens.clone();
    let read = move |graph: Graph<'_>| {
        let mut caches = Vec::new();
        for part in parts::of(graph, &held)? {
            match part {
                Part::Rows(planes) => caches.push((planes, false)),
                Part::Window(planes) => caches.push((planes, true)),
                Part::State(_) => return None,
                Part::Unused(_) => {}
            }
        }
        // A row of zeros stands for one that could not be computed.
        for plane in caches.iter_mut().flat_map(|(planes, _)| planes) {
            plane.value_type = plane.element_type.value_type()?;
        }
        let known = KnownTensors {
            embeddings: graph_info::embeddings(graph, &words),
            ..KnownTensors::of_caches(caches.iter().map(|(planes, _)| planes[0].tensor))
        };
        let hyperparameters = hyperparameters::of(graph);
        (1..=MAX_CACHES).contains(&caches.len()).then_some(Found { caches, known, hyperparameters })
    };
    let (found, _) = probe.examine(Position::FIRST, &tokens, read)?;
    probe.clear();
    Ok(found.ok_or(NOT_PAGED)?)
}
