//! Examines a context when it is first seen, and decides whether and how it is cached.

mod anatomy;
mod back_end;
mod booking_test;
mod defrag_test;
mod label;
mod medium;
mod root;
mod rope;
mod self_test;
mod shift_test;
mod signature;
mod unpaged_test;

use std::env;
use std::path::Path;
use std::sync::Arc;

use kvkeep_engine::config::{Reuse, StoreType};
use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Key, KvCache, MemoryKind, memory_kind};

pub use self::anatomy::{Anatomy, masked_value};
use self::back_end::Route;
pub use self::signature::attention_mask;
use crate::api::{CellTable, Context, Entry, Position, SeqId, TensorId};
use crate::model::{self, Model};
use crate::process::Process;
use crate::reserve::FULL;
use crate::session::Shifting;
use crate::unpaged::Unpaged;
use crate::watch::{Purpose, Watch};

/// The tokens in the graph that is examined. Its signature depends on their number.
const PROBE_TOKENS: usize = 2;
/// Their first position. Settings such as an attention temperature only show far into a prompt.
const PROBE_START: Position = Position(1_000_003);
/// The tokens that the self-test adds, so that kernels meet whole tiles and a remainder.
const SELF_TEST_TOKENS: usize = 35;

/// All that a session needs to know of its context.
pub struct Attachment {
    pub context: Context,
    pub model: Arc<Model>,
    /// The key of all that a row depends on, but for the tokens.
    pub root: Key,
    /// If it caches on request, this is that key, and `root` stands for it until a request comes.
    pub public_root: Option<Key>,
    /// Its payloads are as the tiers keep them, which may be lossy.
    pub cache: KvCache,
    /// What was asked for. It may apply to some planes only, or to none.
    store_type: StoreType,
    /// Whether copies call ggml, and so must wait until the host is outside llama.cpp.
    pub calls_ggml: bool,
    /// Whether a booking may take the place of a ghost.
    pub can_book: bool,
    /// The table of the paged cells, if those can be moved.
    pub table: Option<CellTable>,
    pub streams: Streams,
    /// See [`Anatomy::shift_scales_keys`].
    pub shift_scales_keys: bool,
    /// Why its rows cannot be moved to another position. Otherwise the planes of `cache` have
    /// their RoPE.
    pub cannot_shift: Option<String>,
    /// How it reuses text that has moved, if it does.
    pub shifting: Option<Shifting>,
    /// The first layer's keys and the size of their rows. Writes to them show where a loaded
    /// state goes.
    pub first_plane: Option<(TensorId, usize)>,
    /// The rest of its memory, if that is not a plain KV cache. It is kept in checkpoints.
    pub unpaged: Option<Arc<Unpaged>>,
    anatomy: Anatomy,
}

impl Attachment {
    /// What is kept of it, for the log.
    pub fn summary(&self) -> String {
        let (bytes, back_ends) = (self.cache.token_bytes(), self.cache.back_ends());
        let rows = (bytes > 0).then(|| format!("{bytes} bytes a token, moved by {back_ends}"));
        let checkpoints = self.unpaged.as_ref().map(|unpaged| {
            let (bytes, interval) = (unpaged.bytes, unpaged.spacing.interval);
            format!("checkpoints of {bytes} bytes, at most {interval} tokens apart")
        });
        let codec =
            (self.store_type == StoreType::Q8_0).then(|| match self.cache.quantized_planes() {
                0 => "stored losslessly, as q8_0 applies to no plane".into(),
                planes => format!("{planes} planes stored as q8_0, which is lossy"),
            });
        let shifting = self.shifting.map(|_| "moved text is shifted, which is approximate".into());
        Vec::from_iter([rows, checkpoints, codec, shifting].into_iter().flatten()).join("; ")
    }

    /// An error says why it must not be cached any more.
    pub fn check_model(&self) -> Result<(), &'static str> {
        match self.model.was_written() {
            true => Err("the model's file was written while it is loaded"),
            false => Ok(()),
        }
    }

    pub fn is_on_request(&self) -> bool {
        self.public_root.is_some()
    }

    pub fn has_window(&self) -> bool {
        self.unpaged.as_ref().is_some_and(|unpaged| unpaged.window.is_some())
    }

    pub fn unpaged_tensors(&self) -> &[TensorId] {
        self.unpaged.as_ref().map_or(&[], |unpaged| &unpaged.tensors)
    }
}

/// How a KV cache's cells are divided. A unified cache is one stream; otherwise sequence `n` has
/// stream `n` to itself.
#[derive(Clone, Copy, Debug)]
pub struct Streams {
    pub count: usize,
    pub cells: usize,
}

/// Why a context is not cached.
pub enum Refusal {
    /// It has no room for a probe just now.
    NotYet,
    /// For this reason.
    Never(String),
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self::Never(reason.into())
    }
}

/// Probes a context. It is left as it was found, but for the outputs of its last decode.
pub fn attach(context: Context, process: &Process) -> Result<Attachment, Refusal> {
    if measures_perplexity() {
        return Err("the program measures perplexity".into());
    }
    let has_unpaged = check_kind(context)?.has_checkpoints;
    let model = model::find(context.model())
        .ok_or("the model was not loaded from files that could be identified")?;
    let is_free = |seq: &SeqId| context.next_position(*seq) == Position::FIRST;
    // In a window's cache, the probe would take the cells of other sequences' older rows.
    let has_window = has_unpaged && context.window_tokens().is_some();
    if has_window && !context.sequences().all(|seq| is_free(&seq)) {
        return Err(Refusal::NotYet);
    }
    // The last sequence shows whether we understand streams.
    let free = context.sequences().rev().find(is_free);
    let probe = Probe { context, seq: free.ok_or(Refusal::NotYet)? };

    let tensors = if has_unpaged { unpaged_test::tensors(&probe)? } else { Vec::new() };
    let (mut anatomy, cells) = probe.reserve(&tensors)?;
    let is_shifted = process.config.reuse == Reuse::Shifted;
    let is_unturned = is_shifted && shift_test::leave_unturned(&mut anatomy);
    let store_type = process.config.store_type;
    let Route { cache, calls_ggml } =
        self_test::choose_route(&probe, &anatomy, cells, has_unpaged, store_type)?;
    let examine = || unpaged_test::examine(&probe, &anatomy, tensors, cache.token_bytes());
    let unpaged = has_unpaged.then(examine).transpose()?;
    let table = (!anatomy.planes.is_empty()).then(|| {
        let unpaged = unpaged.as_ref().map_or(&[][..], |unpaged| &unpaged.tensors);
        defrag_test::table(&probe, &cache, anatomy.streams, unpaged)
    });
    if matches!(table, Some(None)) && process.config.defrag_thold >= 0.0 {
        log::info!("moving cells failed its self-test, so the KV cache is not defragmented");
    }
    let mut shifts = shift_test::by_graph(&anatomy, has_unpaged);
    if is_shifted && !is_unturned {
        shifts = shifts.and_then(|()| shift_test::by_trial(&probe, &anatomy, &cache));
    }
    // Checkpoints were spaced by native rows, so the store's type does not change what hits.
    let cache = cache.stored_as(store_type);
    let root = root::key(process, &model, &anatomy, unpaged.as_ref(), cache.is_lossy())?;
    label::write(root, process, context, &model, &anatomy, cache.is_lossy());
    // The hooks of a booking are on the methods of the plain KV cache.
    let can_book = !has_unpaged && booking_test::passes(&probe);
    if !can_book && !has_unpaged {
        log::info!("this llama.cpp reserves cells in an unknown way, so long restores are slower");
    }
    let first_plane = anatomy.planes.first().map(|plane| (plane.tensor, plane.row_bytes));
    Ok(Attachment {
        context,
        model,
        root,
        public_root: None,
        cache,
        store_type,
        calls_ggml,
        can_book,
        table: table.flatten(),
        streams: anatomy.streams,
        shift_scales_keys: anatomy.shift_scales_keys,
        cannot_shift: shifts.err(),
        shifting: None,
        first_plane,
        unpaged: unpaged.map(Arc::new),
        anatomy,
    })
}

/// Its batches would give it away too late: a long chunk begins with some that want no output,
/// just as a prompt does.
fn measures_perplexity() -> bool {
    let mut arguments = env::args_os();
    let program = arguments.next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "llama-perplexity")
        || arguments.next().is_some_and(|command| command == "perplexity")
}

/// Refuses all that is not a decoder with a kind of memory that has tests.
fn check_kind(context: Context) -> Result<MemoryKind, String> {
    if let Some(name) = crate::sys::real::first_missing() {
        return Err(format!("this llama.cpp has no function {name}"));
    }
    if context.pools() || context.memory() == 0 {
        return Err("the context computes embeddings".into());
    }
    if context.has_encoder() {
        return Err("the model has an encoder".into());
    }
    if context.keeps_past_states() {
        return Err("the context keeps past recurrent states for a draft head".into());
    }
    memory_kind(context.memory_class().ok_or("this llama.cpp was built without RTTI")?)
}

/// A free sequence, borrowed for a few ghost tokens.
struct Probe {
    context: Context,
    seq: SeqId,
}

impl Probe {
    /// Reserves some cells, and returns them by position with what the graph showed.
    fn reserve(&self, unpaged: &[TensorId]) -> Result<(Anatomy, Vec<Cell>), Refusal> {
        let watch = || Watch::new(Purpose::Probe).ignoring(unpaged);
        let moves_cells = self.context.ask_for_own_defrag();
        let first = self.first_ghost(watch())?;
        let anatomy =
            first.anatomy.ok_or("the graphs of this llama.cpp cannot be seen or read")??;
        let (_, more) = self.ghost(self.context.next_position(self.seq), SELF_TEST_TOKENS, watch());
        if first.has_eval_callback || more.has_eval_callback {
            return Err("the program inspects graphs as they run".into());
        }
        let has_one_stream = !anatomy.planes.is_empty() && anatomy.streams.count == 1;
        if moves_cells && has_one_stream && !first.stopped_defrag {
            return Err("this llama.cpp moves cells by itself, out of our sight".into());
        }
        if first.fetched_results {
            return Err("the context computes embeddings or hidden states".into());
        }
        self.context.synchronize();
        Ok((anatomy, first.placed.iter().chain(&more.placed).map(|(_, cell)| *cell).collect()))
    }

    fn first_ghost(&self, watch: Watch) -> Result<Watch, Refusal> {
        match self.ghost(PROBE_START, PROBE_TOKENS, watch) {
            (0, seen) => Ok(seen),
            (FULL, _) => Err(Refusal::NotYet),
            (status, _) => Err(format!("a trial decode failed with code {status}").into()),
        }
    }

    fn ghost(&self, start: Position, count: usize, watch: Watch) -> (i32, Watch) {
        let tokens = vec![0; count.min(self.context.batch_size())];
        watch.during(|| self.context.decode(&Entry::silent(self.seq, start, &tokens)))
    }

    fn clear(&self) {
        self.context.remove_from(self.seq, Position::FIRST);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.clear();
    }
}
