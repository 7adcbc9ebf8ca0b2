//! What a hook reports: one function for each kind of call that the host makes to llama.cpp.
//!
//! Each takes the real call as a closure, and returns its result.

use std::cell::RefCell;
use std::fs::File;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use kvkeep_engine::WatchedFile;
use kvkeep_manager::{CacheManager, Edit, KeptLogits, Scope};
pub use kvkeep_manager::{SavedState, StateFile};

use crate::adapters::{self, AdapterChange};
use crate::api::{BatchBuilder, Context, Export, Graph, Scheduler, SeqId};
use crate::call_trace::{self, CallTrace, Write};
use crate::context::{self, ContextState, Registered, SharedState, enter, state_of};
use crate::logging::contain;
use crate::settings::{Exported, Mode};
use crate::{model, process, sys};

thread_local! {
    /// For llama.cpp's own calls to its getters, which find the context's state in use.
    static LENT_LOGITS: RefCell<Option<KeptLogits>> = const { RefCell::new(None) };
}

static HAS_SEEN_A_MODEL: AtomicBool = AtomicBool::new(false);

/// Whether the host's calls reach our hooks. One that has a context has loaded a model.
pub(crate) fn has_seen_a_model() -> bool {
    HAS_SEEN_A_MODEL.load(Ordering::Relaxed)
}

fn owner_of(memory: usize) -> Option<SharedState> {
    context::find(|it| it.memory == memory).map(|it| it.state)
}

/// Runs the body of a hook whose call may need the last batch's output.
fn hook<T>(state: Option<SharedState>, body: impl FnOnce(Option<&mut ContextState>) -> T) -> T {
    enter(state, |mut state| {
        state.as_deref_mut().map(ContextState::produce_output);
        body(state)
    })
}

fn on<T>(context: Option<Context>, body: impl FnOnce(Option<&mut ContextState>) -> T) -> T {
    hook(context.map(state_of), body)
}

/// kvkeep has been loaded beside llama.cpp. A router never loads a model, so unless `kvkeep run`
/// serves its metrics, this is the only time to start.
pub fn start() {
    if std::env::var_os(kvkeep_metrics::SERVED_VARIABLE).is_none() {
        process::export_metrics();
    }
}

/// The host loads a model.
pub fn load_model<M>(real: impl FnOnce() -> *mut M) -> *mut M {
    // One of the loading functions calls another.
    if call_trace::report(|_| ()).is_some() {
        return real();
    }
    HAS_SEEN_A_MODEL.store(true, Ordering::Relaxed);
    sys::UNKNOWN_CALL_OBSERVER.get_or_init(|| unknown_call);
    process::export_metrics();
    let (model, seen) = CallTrace::default().during(real);
    contain(|| model::register(model.addr(), seen.files));
    model
}

/// The host is about to free the model at this address. A context that it has left behind is of no
/// use from then on, also to a writer.
pub fn free_model(address: usize) {
    while let Some(registered) = context::find(|it| it.model == address) {
        context::free(registered.context);
    }
    model::forget(address);
}

/// The host loads a LoRA adapter. It can be identified if llama.cpp opens its file meanwhile.
pub fn load_lora<A>(real: impl FnOnce() -> *mut A) -> *mut A {
    // One of the loading functions calls another.
    if call_trace::report(|_| ()).is_some() {
        return real();
    }
    let (adapter, seen) = CallTrace::default().during(|| wait(real));
    contain(|| adapters::register(adapter.addr(), seen.files));
    adapter
}

/// The host is about to free the LoRA adapter at this address.
pub fn free_lora(address: usize) {
    adapters::forget(address);
}

/// The host has made a context.
pub fn create(context: Option<Context>) {
    context.map(state_of);
}

/// The host is about to call a function that we do not know, with these first arguments. Any of
/// them may be a context, a memory or a batch.
fn unknown_call(function: &'static str, arguments: [usize; 2]) {
    for address in arguments.into_iter().filter(|address| *address != 0) {
        BatchBuilder::see_unknown_call(address, function);
        let is_meant =
            |it: &Registered| it.context.as_ptr().addr() == address || it.memory == address;
        let state = context::find(is_meant).map(|it| it.state);
        hook(state, |state| state.map(|state| state.see_unknown_call(function)));
    }
}

/// The host is about to free a context. This returns once its rows are saved.
pub fn free(context: Option<Context>) {
    if let Some(context) = context {
        context::free(context);
    }
}

/// The host encodes a batch of so many tokens, which leaves the memory alone but replaces the outputs.
pub fn encode(context: Option<Context>, tokens: usize, real: impl FnOnce() -> i32) -> i32 {
    on(context, |state| {
        let Some((state, context)) = state.zip(context) else { return real() };
        state.manager().map(CacheManager::forget_outputs);
        let width = || context.export_width(Export::Last);
        if state.as_head().is_none_or(|head| head.should_encode(tokens, width())) {
            real()
        } else {
            0
        }
    })
}

/// The host starts or stops exporting some hidden states.
pub fn export(
    context: Option<Context>,
    export: Export,
    tokens: Option<Exported>,
    real: impl FnOnce(),
) {
    on(context, |state| {
        if let Some(state) = state {
            state.set_export(export, tokens);
        }
        real();
    });
}

/// The host asks for the exported states of its last batch from an index on. If llama.cpp does not
/// have them in that order, this returns where ours begin, or null if the index has none.
pub fn exported(context: Option<Context>, export: Export, index: i32) -> Option<*mut f32> {
    let index = usize::try_from(index).ok()?;
    enter(context.map(state_of), |state| state?.exported(export, index))
}

/// The host chooses the layer that a draft head runs next.
pub fn choose_draft_layer(context: Option<Context>, layer: i32, real: impl FnOnce()) {
    on(context, |state| {
        if let Some(head) = state.and_then(ContextState::as_head) {
            head.choose_layer(usize::try_from(layer).unwrap_or(usize::MAX));
        }
        real();
    });
}

/// The host asks for the output at an index of its last batch. `real` gets llama.cpp's index.
pub fn output<T>(context: Option<Context>, index: i32, real: impl FnOnce(i32) -> T) -> T {
    on(context, |state| {
        let Some(manager) = state.and_then(ContextState::manager) else { return real(index) };
        let Some(kept) = manager.kept_logits() else { return real(manager.output_index(index)) };
        let _ = LENT_LOGITS.try_with(|lent| lent.replace(Some(kept)));
        let result = real(index);
        let _ = LENT_LOGITS.try_with(RefCell::take);
        result
    })
}

/// The host asks for the logits at an index, or for all. If llama.cpp no longer has them, this
/// returns where ours begin, or null if the index has none.
pub fn kept_logits(context: Option<Context>, index: Option<i32>) -> Option<*mut f32> {
    let kept = on(context, |state| match state {
        Some(state) => state.manager()?.kept_logits(),
        None => LENT_LOGITS.try_with(|lent| lent.borrow().clone()).ok()?,
    })?;
    let logits = index.map_or(Some(kept.all()), |index| kept.at(index));
    Some(logits.map_or(ptr::null_mut(), |logits| logits.as_ptr().cast_mut().cast()))
}

/// The host makes a call that waits for the device, and changes nothing that we track.
pub fn wait<T>(real: impl FnOnce() -> T) -> T {
    hook(None, |_| real())
}

/// The host has an older llama.cpp do now what it would do at the start of the next decode.
pub fn update(real: impl FnOnce()) {
    CallTrace::default().during(|| wait(real));
}

/// The host turns a mode on or off.
pub fn set_mode<T>(context: Option<Context>, mode: Mode, on: bool, real: impl FnOnce() -> T) -> T {
    hook(context.map(state_of), |state| {
        if let Some(state) = state {
            state.set_mode(mode, on);
        }
        real()
    })
}

/// The host changes a context's adapters. Nothing changes unless `real` returns 0.
pub fn adapt(
    context: Option<Context>,
    change: AdapterChange<'_>,
    real: impl FnOnce() -> i32,
) -> i32 {
    on(context, |state| match state {
        Some(state) => state.adapt(change, real),
        None => real(),
    })
}

/// The host changes the memory at this address. `real` returns whether llama.cpp did.
pub fn edit(memory: usize, edit: Edit, real: impl FnOnce() -> bool) -> bool {
    hook(owner_of(memory), |state| match state {
        Some(state) => state.edit(edit, real),
        None => real(),
    })
}

/// The host asks how far a sequence reaches in the memory at this address. This returns its first
/// and its last position, unless llama.cpp's answer is right.
pub fn positions(memory: usize, seq: SeqId) -> Option<(i32, i32)> {
    enter(owner_of(memory), |state| state?.manager()?.positions(seq))
}

/// The host saves the state of a whole context, or measures it. The default stands for failure.
pub fn save_all<T: Default>(context: Option<Context>, real: impl FnOnce() -> T) -> T {
    on(context, |state| {
        let is_whole =
            state.and_then(ContextState::manager).is_none_or(CacheManager::make_all_whole);
        if is_whole { real() } else { T::default() }
    })
}

/// The host loads the state of a whole context.
pub fn load_all<T>(context: Option<Context>, real: impl FnOnce() -> T) -> T {
    on(context, |state| {
        if let Some(state) = state {
            state.as_head().inspect(|head| head.see_change(None));
            state.manager().map(CacheManager::load_all);
        }
        real()
    })
}

/// The host saves a sequence, or measures its state. `real` returns the size, and the state if it
/// can be read. `give` does the call with other bytes in the state's place.
pub fn save<'a>(
    context: Option<Context>,
    seq: SeqId,
    scope: Scope,
    give: impl FnOnce(&[u8]) -> usize,
    real: impl FnOnce() -> (usize, Option<SavedState<'a>>),
) -> usize {
    on(context, |state| match state.and_then(ContextState::manager) {
        Some(manager) => manager.save(seq, scope, give, real),
        None => real().0,
    })
}

/// The host loads a sequence from `given`, or from a file. `real` returns the size, and the state
/// if it can be read.
pub fn load<'a>(
    context: Option<Context>,
    seq: SeqId,
    scope: Scope,
    given: &[u8],
    real: impl FnOnce() -> (usize, Option<SavedState<'a>>),
) -> usize {
    on(context, |state| match state {
        Some(state) => state.load(seq, scope, given, real),
        None => real().0,
    })
}

/// What llama.cpp does inside the calls above. These look, and skip what a dry run does not need.
pub mod inner {
    use super::*;

    /// It is about to compute a graph. False if it must not.
    pub fn should_compute(scheduler: Scheduler, graph: Graph<'_>) -> bool {
        let skips = |trace: &mut CallTrace| {
            trace.scheduler = Some(scheduler);
            contain(|| trace.see_graph(graph) && trace.is_dry_run())
        };
        !call_trace::report(skips).flatten().unwrap_or(false)
    }

    /// It is about to fill an attention mask. False if nothing is going to read it.
    pub fn should_fill_mask() -> bool {
        call_trace::report(|trace| trace.skips_mask()) != Some(true)
    }

    /// It is about to have the host's samplers draw their random numbers. False if it must not.
    pub fn should_draw() -> bool {
        call_trace::report(|trace| trace.is_test()) != Some(true)
    }

    /// It is about to enter a micro-batch's tokens into their cells.
    pub fn see_entering(entering: crate::Entering) {
        call_trace::report(|trace| trace.see_entering(entering));
    }

    /// It is about to write a state's records. False if we only want to know its cells.
    pub fn should_write_records() -> bool {
        call_trace::report(|trace| trace.used_cells.is_none()) != Some(false)
    }

    /// It is about to write the rows of these cells to a state. False in the same case.
    pub fn should_write_rows(cells: crate::UsedCells) -> bool {
        call_trace::report(|trace| trace.see_used_cells(cells)) != Some(false)
    }

    /// An older version is about to defragment its cache. False if we may know rows by their cells.
    pub fn may_move_cells() -> bool {
        call_trace::report(|trace| trace.stopped_defrag = true).is_none()
    }

    /// It is about to fetch bytes of a graph's result. False if that graph has not run.
    pub fn should_fetch_result(bytes: usize) -> bool {
        let has_run = |trace: &mut CallTrace| {
            trace.fetched_results |= bytes > 0;
            !trace.is_dry_run()
        };
        call_trace::report(has_run).unwrap_or(true)
    }

    /// It installs the host's callback for graphs, or none.
    pub fn sets_eval_callback(present: bool) {
        call_trace::report(|trace| trace.has_eval_callback |= present);
    }

    /// It sets bytes of tensors. One such call may make others, which must not count again.
    pub fn sets_tensors<'a>(writes: impl Iterator<Item = Write<'a>>, real: impl FnOnce()) {
        match call_trace::report(|trace| trace.see_writes(writes)) {
            Some(true) => CallTrace::default().during(real).0,
            _ => real(),
        }
    }

    /// It reads tensors to some addresses. The same holds of that.
    pub fn gets_tensors<'a>(
        reads: impl Iterator<Item = (crate::Tensor<'a>, std::ops::Range<usize>)>,
        real: impl FnOnce(),
    ) {
        match call_trace::report(|trace| trace.see_reads(reads)) {
            Some(true) => CallTrace::default().during(real).0,
            _ => real(),
        }
    }

    /// It has opened a file, of which `duplicate` makes a second handle.
    pub fn opened(path: &std::path::Path, duplicate: impl FnOnce() -> std::io::Result<File>) {
        let file = || Some(duplicate().and_then(WatchedFile::new).ok()?.named(path));
        call_trace::report(|trace| trace.files.push(file()));
    }
}
