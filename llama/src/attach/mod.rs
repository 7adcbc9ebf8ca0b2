//! Examines a context when it is first seen, and decides whether and how it is cached.

mod anchors;
mod back_end;
mod computation;
mod copy_test;
mod defrag_test;
mod direct_test;
mod draft;
mod graph_info;
mod hyperparameters;
mod label;
mod memory_kind;
mod other_build;
mod parts;
mod probe;
mod root;
mod rope;
mod sample;
mod self_test;
mod shift_test;
mod signature;
mod unpaged_test;
mod verdict;

use std::sync::Arc;

use kvkeep_compat::programs::CommandLine;
use kvkeep_engine::config::{Reuse, StoreType};
use kvkeep_engine::{Claimant, Key, KvCache};
use kvkeep_manager::{Error, MemoryLayout, Streams};

use self::back_end::CopyPath;
use self::computation::Computation;
pub use self::draft::attach_draft;
use self::graph_info::GraphInfo;
use self::probe::Probe;
use self::sample::Memory;
use crate::adapters::Adapters;
use crate::api::{CellTable, Context};
use crate::call_trace::KnownTensors;
use crate::model::{self, Model};
use crate::process::Process;
use crate::reserve::Direct;
use crate::unpaged::Unpaged;

/// All that was proven of a context.
pub struct Attachment {
    pub context: Context,
    pub model: Arc<Model>,
    /// The key of all that a row depends on, but for the tokens.
    pub root: Key,
    /// Its payloads are as the tiers keep them, which may be lossy.
    pub cache: KvCache,
    /// What was asked for. It may apply to some planes only, or to none.
    store_type: StoreType,
    /// Whether copies call ggml, and so must wait until the host is outside llama.cpp.
    pub calls_ggml: bool,
    /// It has this if a direct reservation may take the place of a dry run.
    pub direct: Option<Direct>,
    /// The table of the paged cells, if those can be moved.
    pub table: Option<CellTable>,
    pub streams: Streams,
    /// See [`Computation::shift_scales_keys`].
    shift_scales_keys: bool,
    /// Why its rows cannot be moved to another position. Otherwise the planes of `cache` have
    /// their RoPE.
    pub cannot_shift: Option<String>,
    /// The rest of its memory, if that is not a plain KV cache. It is kept in checkpoints.
    pub unpaged: Option<Unpaged>,
    pub known: KnownTensors,
    /// How many tokens were computed to test it.
    tested_tokens: usize,
    pub info: GraphInfo,
}

impl Attachment {
    /// What is kept of it, for the log.
    pub fn summary(&self, shifts: bool) -> String {
        let bytes = self.cache.token_bytes();
        let back_ends = self.cache.back_ends();
        let rows = (bytes > 0).then(|| format!("{bytes} bytes a token, moved by {back_ends}"));
        let checkpoints = self.unpaged.as_ref().map(|unpaged| {
            let bytes = unpaged.layout.bytes;
            let interval = unpaged.layout.spacing.interval;
            match unpaged.layout.is_whole {
                true => format!("whole states as checkpoints, at most {interval} tokens apart"),
                false => format!("checkpoints of {bytes} bytes, at most {interval} tokens apart"),
            }
        });
        let codec =
            (self.store_type == StoreType::Q8_0).then(|| match self.cache.quantized_planes() {
                0 => "stored losslessly, as q8_0 applies to no plane".into(),
                planes => format!("{planes} planes stored as q8_0, which is lossy"),
            });
        let shifting = shifts.then(|| "moved text is shifted, which is approximate".into());
        let tested = Some(format!("tested with {} tokens", self.tested_tokens));
        Vec::from_iter([rows, checkpoints, codec, shifting, tested].into_iter().flatten())
            .join("; ")
    }

    pub fn layout(&self) -> MemoryLayout {
        MemoryLayout {
            rows: self.cache.stored_as(self.store_type),
            streams: self.streams,
            state: self.unpaged.as_ref().map(|unpaged| unpaged.layout.clone()),
            copies_need_host: self.calls_ggml,
            shift_scales_keys: self.shift_scales_keys,
            has_pooled_rows: self.info.has_pooled_rows(),
        }
    }
}

/// Probes a context. It is left as it was found, but for the outputs of its last decode. An error
/// says why it is not cached, or that it is too full for a probe just now. `exports` says whether it
/// is known to export hidden states.
pub fn attach(
    context: Context,
    adapters: &Adapters,
    exports: bool,
    process: &Process,
) -> Result<Attachment, Error> {
    check_kind(context)?;
    let model = model::find(context.model())
        .ok_or("the model was not loaded from files that could be identified")?;
    let mut probe = Probe::borrow(context)?;
    let _suspension = adapters.suspend(context);

    let mut info = memory_kind::examine(&probe)?;
    probe.known = KnownTensors { exports, ..info.known() };
    let examine = || unpaged_test::examine(&probe, &info);
    let unpaged = info.has_unpaged().then(examine).transpose()?;
    let (computation, cells) = Computation::of(&probe, &info)?;
    for plane in &mut info.planes {
        plane.rope = computation.ropes.as_ref().ok().and_then(|it| it.get(&plane.tensor).cloned());
    }
    let store_type = process.config.store_type;
    copy_test::check_cells(&probe, &info, &cells)?;
    let CopyPath { cache, calls_ggml } =
        copy_test::choose_path(&probe, &info.planes, cells, store_type)?;
    let has_one_table = info.caches.len() == 1;
    let table = has_one_table.then(|| probe.table()).flatten();
    // A window has a table of its own, which would lag behind.
    let could_reserve_directly = has_one_table && info.window.is_empty();
    let direct = table.filter(|_| could_reserve_directly).and_then(|table| {
        direct_test::prove(&probe, table, info.streams, unpaged.as_ref(), direct_test::TOKENS)
    });

    // Checkpoints were spaced by native rows, so the store's type does not change what hits.
    let stored = cache.stored_as(store_type);
    let memory = Memory { info: &info, cache: &cache, unpaged: unpaged.as_ref(), direct };
    let (key, record) = root::identify(process, &model, memory, &computation, stored.is_lossy())?;
    verdict::check(&probe, memory, key, process.store.folder())?;
    let fingerprint = sample::fingerprint(&probe, memory)?;
    let cells = info.streams.cells;
    let taken = if info.streams.count == 1 { probe.tokens_in_context() } else { 0 };
    let free_cells = cells.saturating_sub(taken);
    let claimant = Claimant { key, record, fingerprint, cells, free_cells };
    let check = |texts: &[_]| other_build::check(&probe, memory, process, &stored, texts);
    let claim = process.store.claim_root(claimant, check)?;
    label::write(claim, process, context, &model, &info, stored.is_lossy());

    if could_reserve_directly && direct.is_none() && unpaged.is_none() {
        log::info!("this llama.cpp reserves cells in an unknown way, so long restores are slower");
    }
    let table = table.filter(|table| defrag_test::passes(&probe, *table, &cache, info.streams));
    if has_one_table && table.is_none() && process.config.defrag_thold >= 0.0 {
        log::info!("moving cells failed its self-test, so the KV cache is not defragmented");
    }
    let mut cannot_shift = shift_test::by_graph(&info, &computation).err();
    if process.config.reuse == Reuse::Shifted && cannot_shift.is_none() {
        match shift_test::by_trial(&probe, &info, &cache) {
            Err(error) if !error.is_full() => cannot_shift = Some(error.detail),
            outcome => outcome?,
        }
    }
    Ok(Attachment {
        context,
        model,
        root: claim.root,
        cache: stored,
        store_type,
        calls_ggml,
        direct,
        table,
        streams: info.streams,
        shift_scales_keys: computation.shift_scales_keys,
        cannot_shift,
        unpaged,
        known: probe.known,
        tested_tokens: probe.computed.get(),
        info,
    })
}

/// Refuses all that is not a decoder which predicts tokens from tokens.
fn check_kind(context: Context) -> Result<(), String> {
    if let Some(reason) = CommandLine::own().measurement() {
        return Err(reason.into());
    }
    if let Some(name) = crate::sys::real::first_missing() {
        return Err(format!("this llama.cpp has no function {name}"));
    }
    if context.pools() || context.memory() == 0 {
        return Err("the context computes embeddings".into());
    }
    if context.has_encoder() {
        return Err("the model has an encoder".into());
    }
    if context.other().is_some() {
        return Err("the context is a draft head".into());
    }
    Ok(())
}
