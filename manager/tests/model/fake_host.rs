//! A host without llama.cpp, whose calls fail when they are told to.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use kvkeep_engine::kernels::{self, Cell, Layout, Place, Plane};
use kvkeep_engine::{Key, KvCache, PlaneGroup, Section, Spacing, StateFormat, Token};
use kvkeep_manager::{
    DecodeMode, DefragRequest, DefragStep, Edit, Entry, Error, Host, Limits, MemoryLayout,
    Original, Position, Positions, Result, SeqId, StateLayout, Streams, Trace, Vocabulary,
};
use parking_lot::{Mutex, MutexGuard};

use crate::memory::Memory;
use crate::model::Kind;

/// The tokens of a chat template. Random prompts are made of the first three.
pub const START: Token = 0;
pub const USER: Token = 1;
pub const NEWLINE: Token = 2;
pub const ASSISTANT: Token = 3;
pub const TOOL_RESULT: Token = 4;

pub struct FakeHost {
    kind: Kind,
    streams: Streams,
    limits: Limits,
    state: Mutex<State>,
}

pub struct State {
    pub memory: Memory,
    pub adapters: Option<Key>,
    pub now: Instant,
    /// How many calls that can fail are going to succeed before one fails.
    pub calls_until_failure: Option<usize>,
    pub has_failed: bool,
    pub computed_tokens: usize,
    /// The tokens whose hidden states a draft head can have.
    pub exported: BTreeSet<(SeqId, Position)>,
    logits: Vec<Option<u64>>,
    random: Rng,
}

impl State {
    fn fails(&mut self) -> bool {
        let fails = self.calls_until_failure == Some(0);
        self.calls_until_failure = self.calls_until_failure.and_then(|calls| calls.checked_sub(1));
        if fails {
            trace!("    fails");
            self.has_failed = true;
        }
        fails
    }

    fn continues(&self, entries: &[Entry]) -> bool {
        let next = self.memory.positions(entries[0].seq).1 + 1;
        entries.iter().map(|entry| entry.position.0).eq(next..next + entries.len() as i32)
    }
}

/// Its states have no floats.
struct Integers;

impl StateFormat for Integers {
    fn sections(&self, _: &[u8], _: usize) -> Vec<Section> {
        Vec::new()
    }
}

impl FakeHost {
    pub fn new(kind: Kind, streams: Streams, limits: Limits, random: Rng) -> Arc<Self> {
        let state = State {
            memory: Memory::new(kind, streams, limits.sequences),
            adapters: None,
            now: Instant::now(),
            calls_until_failure: None,
            has_failed: false,
            computed_tokens: 0,
            exported: BTreeSet::new(),
            logits: Vec::new(),
            random,
        };
        Arc::new(Self { kind, streams, limits, state: state.into() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn layout(&self, copies_need_host: bool) -> MemoryLayout {
        let Kind { has_rows, window, has_all_cells, is_recurrent, keeps_past_states, is_whole } =
            self.kind;
        let rows = self.state().memory.plane.clone();
        let planes =
            vec![Plane::opaque(rows.as_ptr().expose_provenance(), rows.len(), 8, 0, Layout::Rows)];
        let group = PlaneGroup { kernels: kernels::for_host(), planes, place: Some(Place::Heap) };
        // SAFETY: the manager keeps this host alive, and both run on one thread.
        let paged = unsafe { KvCache::new(vec![group]) }.unwrap();
        let rows = if has_rows && !is_whole { paged } else { KvCache::without_planes() };
        let bytes = 24 * (window.map_or(0, |window| window.tokens) + 1);
        let mut spacing = Spacing::new(bytes, 8);
        spacing.interval = 128;
        let state = StateLayout {
            is_recurrent,
            keeps_past_states,
            is_whole,
            window: window.filter(|_| !is_whole),
            has_all_cells,
            bytes,
            spacing,
            format: Arc::new(Integers),
        };
        let state = self.kind.has_state().then_some(state);
        MemoryLayout {
            rows,
            streams: self.streams,
            state,
            copies_need_host,
            shift_scales_keys: false,
            has_pooled_rows: false,
        }
    }
}

impl Vocabulary for FakeHost {
    fn is_special(&self, token: Token) -> bool {
        token == START || token == TOOL_RESULT
    }

    fn spell(&self, token: Token, text: &mut Vec<u8>) -> Option<()> {
        let markup = ["<|start|>", "user", "\n", "assistant", "<tool_response>"];
        text.extend(markup.get(usize::try_from(token).ok()?).unwrap_or(&" word").bytes());
        Some(())
    }
}

impl Host for FakeHost {
    fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        Some(self)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn next_position(&self, seq: SeqId) -> Position {
        Position(self.state().memory.positions(seq).1 + 1)
    }

    fn first_position(&self, seq: SeqId) -> Position {
        Position(self.state().memory.positions(seq).0)
    }

    fn decode(&self, entries: &[Entry], _: Option<Original<'_>>) -> Result<Trace> {
        assert!((1..=self.limits.batch).contains(&entries.len()), "a batch of {}", entries.len());
        trace!("  decode {}", describe(entries));
        let state = &mut *self.state();
        state.logits.clear();
        let parts = Vec::from_iter(entries.chunk_by(|a, b| a.seq == b.seq));
        Error::check_status(if parts.iter().all(|part| state.continues(part)) { 0 } else { -1 })?;
        state.memory.update();
        // It finds no room, or is aborted.
        Error::check_status(if state.fails() { state.random.i32(1..=2) } else { 0 })?;
        let mut trace = Trace::default();
        for part in parts {
            let seq = part[0].seq;
            // A sequence may be blamed for the window of another.
            let is_blamed = self.kind.window.is_some() && state.random.u8(..100) == 0;
            trace.short_windows.extend((is_blamed || !state.memory.has_window(seq)).then_some(seq));
            let (cells, logits): (_, Vec<_>) =
                state.memory.append(part, state.adapters, true).into_iter().unzip();
            trace.cells.insert(seq, cells);
            state.logits.extend(
                part.iter().zip(logits).map(|(entry, logits)| entry.output.then_some(logits)),
            );
        }
        state.computed_tokens += entries.len();
        state.exported.extend(entries.iter().map(|entry| (entry.seq, entry.position)));
        Ok(trace)
    }

    fn reserve(&self, entries: &[Entry], needs_decode: bool) -> Result<Vec<Cell>> {
        trace!("  reserve {}", describe(entries));
        let state = &mut *self.state();
        assert!(state.continues(entries), "a reservation does not continue its sequence");
        if needs_decode {
            state.logits.clear();
            state.memory.update();
        }
        if !state.fails() {
            return Ok(state
                .memory
                .append(entries, None, false)
                .into_iter()
                .map(|(cell, _)| cell)
                .collect());
        }
        if let count @ 1.. = state.random.usize(..entries.len()) * state.random.usize(..2) {
            state.memory.append(&entries[..count], None, false);
        }
        Err(if state.random.u8(..8) == 0 {
            "the graphs show nothing".into()
        } else {
            Error::full()
        })
    }

    fn remove_from(&self, seq: SeqId, position: Position) {
        trace!("  remove {seq} from {}", position.0);
        self.state().memory.edit(Edit::Remove(seq, Positions(position.0, -1)));
    }

    fn save_state(&self, seq: SeqId, bytes: &mut Vec<u8>) -> Option<()> {
        trace!("  save {seq} at {}", self.next_position(seq).0);
        let state = &mut *self.state();
        *bytes = state.memory.save(seq, !self.kind.is_whole);
        (!state.fails() && state.memory.has_window(seq)).then_some(())
    }

    fn load_state(&self, seq: SeqId, bytes: &[u8]) -> Option<()> {
        let state = &mut *self.state();
        let fails = state.fails();
        state.memory.load(seq, if fails { &[] } else { bytes }, !self.kind.is_whole);
        trace!("  load {seq} at {}", state.memory.positions(seq).1 + 1);
        (!fails).then_some(())
    }

    fn logits(&self, index: i32) -> Option<Vec<f32>> {
        let logits = (*self.state().logits.get(index as usize)?)?;
        Some(bytemuck::cast::<_, [f32; 2]>(logits).into())
    }

    fn mode(&self) -> Option<DecodeMode> {
        Some(DecodeMode::causal(self.state().adapters))
    }

    fn switch_mode(&self, mode: DecodeMode) -> bool {
        self.state().adapters = mode.adapters;
        true
    }

    fn synchronize(&self) {}

    fn has_changed_weights(&self) -> bool {
        false
    }

    fn defragment(&self, request: DefragRequest<'_>) -> Result<DefragStep> {
        let state = &mut *self.state();
        let seq = SeqId(state.random.i32(0..self.limits.sequences as i32));
        let count = if request.held.contains(&seq) { 0 } else { state.random.usize(..8) };
        Ok(DefragStep { moves: state.memory.move_cells(seq, count), is_unfinished: false })
    }

    fn now(&self) -> Instant {
        self.state().now
    }
}

pub fn describe(entries: &[Entry]) -> String {
    let part = |part: &[Entry]| {
        let outputs = part.iter().filter(|entry| entry.output).count();
        format!("[{}: {} + {}, {outputs} out]", part[0].seq, part[0].position.0, part.len())
    };
    entries.chunk_by(|a, b| a.seq == b.seq).map(part).collect()
}
