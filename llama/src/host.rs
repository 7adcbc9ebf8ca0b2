//! A llama.cpp context as the cache manager sees it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvkeep_compat::slot_file;
use kvkeep_compat::state_format::{header_bytes, positions_in_state};
use kvkeep_engine::anchors::SegmentBackend;
use kvkeep_engine::kernels::Cell;
use kvkeep_manager::{
    DecodeMode, DefragRequest, DefragStep, Error, Host, Limits, Loaded, Original, PassLog, Result,
    SavedState, StateFile, Trace,
};
use parking_lot::Mutex;

use crate::api::{Entry, Events, HostBatch, Position, SeqId, Vocabulary};
use crate::attach::Attachment;
use crate::call_trace::{CallTrace, KnownTensors};
use crate::defrag::{Cells, Passes};
use crate::draft::HiddenStates;
use crate::locate::{self, Located, Split};
use crate::logging::contain;
use crate::reserve::Request;
use crate::settings::{Mode, Settings};
use crate::window_check::WindowCheck;

pub struct LlamaHost {
    pub attachment: Attachment,
    /// It has them while the rows of its draft head are paged.
    pub hidden_states: Mutex<Option<HiddenStates>>,
    limits: Limits,
    vocabulary: Option<Vocabulary>,
    settings: Arc<Mutex<Settings>>,
    log: PassLog,
    /// Those behind the latest decode.
    events: Mutex<Option<Events>>,
    passes: Mutex<Passes>,
    anchors: Mutex<AnchorSupport>,
}

/// What is known of whether anchors work on a context.
#[derive(Default)]
enum AnchorSupport {
    #[default]
    Unknown,
    /// Its rows can be read. Whether they can be moved has not been tried.
    Untested(Arc<SegmentBackend>),
    Proven(Arc<SegmentBackend>),
    None,
}

impl LlamaHost {
    pub fn new(attachment: Attachment, settings: Arc<Mutex<Settings>>, log: PassLog) -> Self {
        let context = attachment.context;
        let limits = Limits {
            sequences: context.sequences().count(),
            cells: context.cells(),
            batch: context.batch_size(),
            micro_batch: context.micro_batch_size(),
            words: context.words(),
        };
        Self {
            attachment,
            limits,
            vocabulary: Vocabulary::of(context),
            hidden_states: Mutex::default(),
            settings,
            log,
            events: Mutex::default(),
            passes: Mutex::default(),
            anchors: Mutex::default(),
        }
    }

    fn known(&self) -> KnownTensors {
        KnownTensors { exports: self.hidden_states.lock().is_some(), ..self.attachment.known }
    }

    /// To be called right after a decode. Waits for the one before it, which stalls no device, since each
    /// has this one to go on with. False if it cannot.
    fn wait_for_earlier(&self, entries: &[Entry], seen: &CallTrace) -> bool {
        // Rows that ggml moves are out of reach during a decode, and an output is waited for anyway.
        let is_of_use = !self.attachment.calls_ggml && !entries.iter().any(|entry| entry.output);
        // SAFETY: it has just had this decode's graphs.
        let events = seen.scheduler.filter(|_| is_of_use).map(|it| unsafe { Events::record(it) });
        std::mem::replace(&mut *self.events.lock(), events).map(Events::wait).is_some()
    }

    /// The cells of the entries that were computed. `None` if the graphs did not show them.
    fn locate(&self, entries: &[Entry], seen: &CallTrace) -> Option<Located> {
        let Attachment { cache, streams, unpaged, .. } = &self.attachment;
        if cache.token_bytes() == 0 {
            return Some(locate::collect(entries.iter().map(|entry| (entry, Cell(0)))));
        }
        let split = match unpaged.as_ref().map(|unpaged| &unpaged.layout) {
            Some(state) if state.keeps_past_states => Split::SharesOfFirst,
            Some(state) if state.is_recurrent => Split::Shares,
            _ => Split::InOrder,
        };
        seen.has_same_cells().then_some(())?;
        locate::locate(entries, seen.placed.clone(), &seen.graph_sizes, *streams, split)
    }

    /// Runs a call that loads all of a sequence, and sees which cells it fills.
    pub fn trace_load<'a>(
        &self,
        real: impl FnOnce() -> (usize, Option<SavedState<'a>>),
    ) -> Loaded<'a> {
        let planes = Vec::from_iter(self.attachment.info.caches.iter().map(|(plane, _)| *plane));
        let ((size, state), seen) = CallTrace::of_writes_to(&planes).during(real);
        let state = state.filter(|_| !seen.touched.is_empty());
        let cells = state.and_then(|state| contain(|| self.loaded_cells(state, &seen))?);
        let state = state.map(|state| match state {
            SavedState::File(file) => {
                SavedState::File(StateFile { tokens: slot_file::prompt(file.tokens), ..file })
            }
            other => other,
        });
        Loaded { size, state, cells: cells.unwrap_or_default() }
    }

    /// The position and the cell of each row of a state, if all paged caches have it in the same cells.
    fn loaded_cells(
        &self,
        state: SavedState<'_>,
        seen: &CallTrace,
    ) -> Option<Vec<(Position, Cell)>> {
        let mut caches = self.attachment.info.caches.iter().map(|(plane, row_bytes)| {
            let written = seen.written.get(plane).into_iter().flatten();
            let rows = written.flat_map(|bytes| bytes.start / row_bytes..bytes.end / row_bytes);
            Vec::from_iter(rows.map(|row| Cell(row as u32)))
        });
        let cells = caches.next().filter(|first| caches.all(|cells| cells == *first))?;
        let streams = self.attachment.streams.count;
        let positions = match state {
            SavedState::Bytes(bytes) | SavedState::OnDevice(bytes) => {
                positions_in_state(bytes, streams, cells.len())?
            }
            SavedState::File(StateFile { path, tokens, .. }) => {
                let mut header = vec![0; header_bytes(streams, cells.len())];
                let offset = slot_file::HEADER_BYTES + size_of_val(tokens);
                File::open(path).ok()?.read_at(&mut header, offset as u64).ok()?;
                positions_in_state(&header, streams, cells.len())?
            }
        };
        Some(positions.into_iter().map(Position).zip(cells).collect())
    }
}

impl Host for LlamaHost {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn vocabulary(&self) -> Option<&dyn kvkeep_manager::Vocabulary> {
        self.vocabulary.as_ref().map(|vocabulary| vocabulary as _)
    }

    fn next_position(&self, seq: SeqId) -> Position {
        self.attachment.context.next_position(seq)
    }

    fn first_position(&self, seq: SeqId) -> Position {
        self.attachment.context.first_position(seq)
    }

    fn decode(&self, entries: &[Entry], original: Option<Original<'_>>) -> Result<Trace> {
        let Attachment { context, unpaged, .. } = &self.attachment;
        let window = unpaged.as_ref().and_then(|unpaged| unpaged.layout.window);
        let check = window.map(|window| WindowCheck::of(entries, window)).unwrap_or_default();
        let trace = CallTrace::default().knowing(self.known()).checking(check);
        let is_original = original.is_some();
        let (status, seen) =
            trace.during(|| original.map_or_else(|| context.decode(entries), |decode| decode()));
        Error::check_status(status)?;
        if let Some(states) = &mut *self.hidden_states.lock() {
            contain(|| match is_original {
                true => states.see_original(),
                false => states.collect(entries, &seen.device_buffers),
            });
        }
        let cells = contain(|| self.locate(entries, &seen)).flatten().unwrap_or_default();
        let has_finished_earlier = self.wait_for_earlier(entries, &seen);
        let short_windows = seen.windows.short.into_iter().collect();
        Ok(Trace { cells, short_windows, has_finished_earlier })
    }

    fn reserve(&self, entries: &[Entry], needs_decode: bool) -> Result<Vec<Cell>> {
        let Attachment { context, direct, .. } = self.attachment;
        Request { context, entries, known: self.known() }.reserve(direct, needs_decode)
    }

    fn remove_from(&self, seq: SeqId, position: Position) {
        self.attachment.context.remove_from(seq, position);
    }

    fn save_state(&self, seq: SeqId, state: &mut Vec<u8>) -> Option<()> {
        self.attachment.unpaged.as_ref()?.read(seq, state)
    }

    fn load_state(&self, seq: SeqId, state: &[u8]) -> Option<()> {
        self.attachment.unpaged.as_ref()?.write(seq, state)
    }

    fn logits(&self, index: i32) -> Option<Vec<f32>> {
        self.attachment.context.logits(index)
    }

    fn mode(&self) -> Option<DecodeMode> {
        self.settings.lock().mode_for(&HostBatch::default(), &self.log)
    }

    fn switch_mode(&self, mode: DecodeMode) -> bool {
        self.settings.lock().switch_to(mode, self.attachment.context)
    }

    fn synchronize(&self) {
        self.attachment.context.synchronize();
    }

    fn has_changed_weights(&self) -> bool {
        self.attachment.model.was_written()
    }

    fn defragment(&self, request: DefragRequest<'_>) -> Result<DefragStep> {
        let Attachment { context, table, ref cache, streams, calls_ggml, .. } = self.attachment;
        // A draft head without rows of its own may be using the same cells.
        let may_move = {
            let settings = self.settings.lock();
            settings.modes.iter().all(|mode| *mode == Mode::NonCausal)
                && (settings.exports.is_empty() || self.known().exports)
        };
        match table.filter(|_| may_move) {
            Some(table) => self
                .passes
                .lock()
                .step(Cells { context, table, cache, streams, calls_ggml }, request),
            None => Ok(DefragStep { moves: Vec::new(), is_unfinished: !may_move }),
        }
    }

    fn anchor_backend(&self, empty: Option<SeqId>) -> Result<Option<Arc<SegmentBackend>>> {
        let unfit = |reason: String| {
            log::info!("anchors do not work on this model, so every prefill is dense: {reason}");
            AnchorSupport::None
        };
        let support = &mut *self.anchors.lock();
        if let AnchorSupport::Unknown = support {
            *support = self
                .attachment
                .anchor_backend()
                .map_or_else(unfit, |it| AnchorSupport::Untested(it.into()));
        }
        if let (AnchorSupport::Untested(backend), Some(seq)) = (&*support, empty) {
            *support = match self.attachment.try_shifting(seq) {
                Ok(()) => AnchorSupport::Proven(Arc::clone(backend)),
                Err(error) if error.is_full() => return Err(error),
                Err(error) => unfit(error.detail),
            };
        }
        Ok(match support {
            AnchorSupport::Untested(backend) | AnchorSupport::Proven(backend) => {
                Some(Arc::clone(backend))
            }
            AnchorSupport::Unknown | AnchorSupport::None => None,
        })
    }
}
