//! A server that makes random calls to its context through a manager, and checks every answer.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io};

use fastrand::Rng;
use kvkeep_engine::config::{Config, GpuBudget};
use kvkeep_engine::pool::{Backing, Driver};
use kvkeep_engine::{Key, Store, Token};
use kvkeep_manager::{
    Batch, CacheManager, DecodeMode, Edit, Entry, Host, Limits, Loaded, Options, PassLog, Position,
    Positions, Requests, Salt, SavedState, Scope, SeqId, Streams,
};
use tempfile::TempDir;

use crate::fake_head::FakeHead;
use crate::fake_host::{FakeHost, describe};
use crate::memory::PAST_STATES;
use crate::model::{Kind, entry_of};

const MAX_TOKENS: usize = 400;
/// In a draft head's part of one batch.
const MAX_EMPTY_ROWS: usize = 2;
/// Tokens from here on stand only in private requests, and each in just one.
const FIRST_SECRET: Token = 1000;

/// What the server takes one sequence to hold.
#[derive(Clone, Default)]
struct Slot {
    inputs: Vec<Token>,
    adapters: Option<Key>,
    /// The rest of its prompt.
    to_send: VecDeque<Token>,
    /// From this row on, a server without a cache would not compute what the inputs give either.
    first_wrong: Option<usize>,
    is_private: bool,
    shares_cells: bool,
    /// Whether a call has failed since it was last cleared.
    may_fail: bool,
    /// Its partial states, each with its number of rows.
    checkpoints: Vec<(usize, Vec<u8>)>,
}

/// One context at a time, on one store.
pub struct Server {
    random: Rng,
    kind: Kind,
    streams: Streams,
    limits: Limits,
    options: Options,
    store: Store,
    dir: TempDir,
    host: Arc<FakeHost>,
    manager: CacheManager,
    head: Option<Arc<FakeHead>>,
    /// Whether the cache may have lost rows after it had found them.
    has_damage: bool,
    slots: Vec<Slot>,
    /// Whole states, each with the slot that it was saved from.
    saved: Vec<(Slot, Vec<u8>)>,
    /// The copies that a server without a cache has yet to make.
    pending_copies: Vec<(usize, usize)>,
    /// The logits of the last batch, by index.
    expected: Vec<(i32, u64)>,
    /// What slots have held, rightly or not.
    history: Vec<Slot>,
    next_secret: Token,
    pub sent_tokens: usize,
    pub computed_tokens: usize,
}

impl Server {
    pub fn new(kind: Kind, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let sequences = [1, 2, 3, 3][random.usize(..4)];
        let count = if random.bool() { sequences } else { 1 };
        let streams = Streams { count, cells: (MAX_TOKENS + 100) * sequences / count };
        let limits = Limits {
            sequences,
            cells: count * streams.cells,
            batch: 48,
            micro_batch: 16,
            words: i32::MAX,
        };
        let options = Options {
            root: Key([1; 32]),
            on_request: random.u8(..5) == 0,
            shifting: None,
            defrag_thold: 0.0,
        };
        trace!("{streams:?}, on request: {}", options.on_request);
        let dir = tempfile::tempdir().unwrap();
        let [disk, ram] = if random.u8(..4) == 0 { [1 << 30, 0] } else { [0, 64 << 20] }.map(Some);
        let store = Store::open(&Config { disk, ram, block_size: 64, ..crate::config(dir.path()) })
            .unwrap();
        let host = FakeHost::new(kind, streams, limits, random.fork());
        Self {
            manager: manager_for(&host, &store, options, random.bool()),
            head: None,
            has_damage: false,
            slots: vec![Slot::default(); sequences],
            saved: Vec::new(),
            pending_copies: Vec::new(),
            expected: Vec::new(),
            history: Vec::new(),
            next_secret: FIRST_SECRET,
            sent_tokens: 0,
            computed_tokens: 0,
            random,
            kind,
            streams,
            limits,
            options,
            store,
            dir,
            host,
        }
    }

    /// Does one random thing, in which one of the host's calls may fail.
    pub fn operate(&mut self) {
        let slot = self.random.usize(..self.slots.len());
        let other = self.random.usize(..self.slots.len());
        self.host.state().calls_until_failure =
            (self.random.u8(..8) == 0).then(|| self.random.usize(..4));
        match self.random.u16(..1000) {
            0..480 => self.decode(),
            480..600 if self.slots[slot].to_send.is_empty() || self.random.u8(..8) == 0 => {
                self.begin_request(slot)
            }
            600..640 => {
                let len = self.slots[slot].inputs.len().saturating_sub(self.random.usize(..12));
                self.roll_back(slot, len);
            }
            640..720 => self.save_checkpoint(slot),
            720..760 if slot != other => self.copy(slot, other),
            760..780 => self.save(slot),
            780..800 => self.load_any(slot),
            800..815 => self.shift(slot),
            815..820 => self.keep(slot),
            820..825 => self.damage_a_file(),
            825..830 => self.restart(),
            830..880 => self.host.state().now += Duration::from_millis(self.random.u64(..400)),
            _ => (0..self.random.u8(..6)).for_each(|_| _ = self.manager.write_next()),
        }
        self.note_failure();
        if self.random.bool() {
            self.check_logits();
        }
    }

    /// Sends again what slots have held, each to a new context. All of it has to come out right,
    /// whatever went wrong when it was first computed, and no secret may have been kept.
    pub fn audit(&mut self) {
        self.restart();
        self.host.state().calls_until_failure = None;
        let mut history = std::mem::take(&mut self.history);
        history.retain(|slot| {
            slot.first_wrong.is_some() || slot.is_private || self.random.u8(..4) == 0
        });
        for Slot { inputs, adapters, .. } in history {
            let secrets = inputs.iter().skip_while(|input| **input < FIRST_SECRET).count();
            self.slots[0].adapters = adapters;
            self.complete(0, [&inputs[..], &[0]].concat());
            assert!(self.host.state().computed_tokens > secrets, "a private request was cached");
            // This context saves nothing, so that it does not hide what the others have saved.
            self.manager.turn_off();
            self.restart();
        }
    }

    /// Decodes until a slot holds a prompt, and checks its answer.
    fn complete(&mut self, slot: usize, prompt: Vec<Token>) {
        self.send(slot, prompt);
        while !self.slots[slot].to_send.is_empty() {
            self.decode();
        }
        self.check_logits();
    }

    fn restart(&mut self) {
        trace!("restart");
        if self.random.u8(..4) > 0 {
            self.manager.finish();
        }
        self.computed_tokens += self.host.state().computed_tokens;
        self.host = FakeHost::new(self.kind, self.streams, self.limits, self.random.fork());
        self.manager = manager_for(&self.host, &self.store, self.options, self.random.bool());
        let has_head = !self.options.on_request && self.random.u8(..3) == 0;
        self.head = has_head.then(|| FakeHead::new(self.random.bool().then_some(20)));
        self.manager.set_draft(self.head.as_ref().map(|head| head.as_draft(&self.store)));
        self.history.extend(self.slots.iter_mut().map(std::mem::take));
        // A state in memory may be a placeholder, which only its own process understands.
        self.saved.retain(|(_, state)| !state.starts_with(b"kvkeep"));
        self.pending_copies.clear();
        self.expected.clear();
    }

    /// The manager, for a call that is not a decode.
    fn hook(&mut self) -> &mut CacheManager {
        self.manager.produce_output();
        &mut self.manager
    }

    fn note_failure(&mut self) {
        if std::mem::take(&mut self.host.state().has_failed) {
            self.slots.iter_mut().for_each(|slot| slot.may_fail = true);
        }
    }

    fn edit(&mut self, edit: Edit) -> bool {
        trace!("{edit:?}");
        let host = self.host.clone();
        let is_done = self.hook().edit(edit, || host.state().memory.edit(edit));
        if let Some(head) = self.head.as_ref().filter(|_| is_done) {
            self.manager.edit_draft(Some(edit));
            head.remove(|other, position| match edit {
                Edit::Remove(seq, at) => seq.includes(other) && at.range().contains(&position),
                Edit::Keep(kept) => other != kept,
                Edit::Copy(_, seq, _) | Edit::Shift(seq, ..) | Edit::Divide(seq, ..) => {
                    other == seq
                }
            });
        }
        is_done
    }

    fn clear(&mut self, slot: usize) {
        assert!(self.edit(Edit::Remove(seq(slot), Positions::ALL)));
        self.forget(slot);
    }

    fn forget(&mut self, slot: usize) {
        self.history.push(std::mem::take(&mut self.slots[slot]));
    }

    /// Gives a slot a prompt that has more or less in common with earlier ones.
    fn begin_request(&mut self, slot: usize) {
        let base = match self.random.u8(..4) {
            0 => Some(&self.slots[slot]),
            1 => self.random.choice(&self.slots),
            _ => self.random.choice(self.history.iter().rev().take(10).collect::<Vec<_>>()),
        };
        let Slot { inputs: mut prompt, to_send, mut adapters, .. } =
            base.cloned().unwrap_or_default();
        prompt.extend(to_send);
        let public =
            prompt.iter().take_while(|input| **input < FIRST_SECRET).count().min(MAX_TOKENS - 130);
        prompt.truncate(if self.random.bool() { public } else { self.random.usize(..=public) });
        if self.random.u8(..30) == 0 {
            adapters = self.random.bool().then_some(Key([7; 32]));
        }
        let is_private = !self.options.on_request && self.random.u8(..20) == 0;
        if is_private {
            prompt.push(self.next_secret);
            self.next_secret += 1;
        }
        if self.random.u8(..10) == 0 && !self.options.on_request {
            prompt.extend([self.random.i32(-4..-1); 8]);
        }
        let longest = [1, 8, 100][self.random.usize(..3)];
        prompt.extend((0..self.random.usize(1..=longest)).map(|_| self.random.i32(0..3)));

        let held = &self.slots[slot];
        let common =
            held.inputs.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        self.roll_back(slot, if is_private || held.adapters != adapters { 0 } else { common });
        self.slots[slot].adapters = adapters;
        self.slots[slot].is_private = is_private;
        self.send(slot, prompt);
    }

    /// Has a slot go on to the end of a prompt whose start it holds.
    fn send(&mut self, slot: usize, prompt: Vec<Token>) {
        if self.options.on_request {
            self.use_adapters(self.slots[slot].adapters);
            trace!("restore {} tokens to {slot}", prompt.len());
            let restored = Requests(self.hook()).restore(seq(slot), &prompt, Salt::new(b"tenant"));
            match restored {
                Ok(len) => {
                    self.sent_tokens += len - self.slots[slot].inputs.len();
                    self.slots[slot].inputs = prompt[..len].into();
                }
                Err(_) if self.random.bool() => return self.clear(slot),
                Err(_) => {}
            }
        }
        self.slots[slot].to_send = prompt[self.slots[slot].inputs.len()..].to_vec().into();
    }

    /// Leaves a slot at most `len` rows, as llama-server does: by removing the others if the memory
    /// allows that, and else from a checkpoint.
    fn roll_back(&mut self, slot: usize, mut len: usize) {
        self.slots[slot].to_send.clear();
        let real = self.host.state().memory.positions(seq(slot));
        let first = self.manager.positions(seq(slot)).unwrap_or(real).0.max(0) as usize;
        let is_allowed = match self.kind {
            Kind { keeps_past_states: true, .. } => {
                len + PAST_STATES >= self.slots[slot].inputs.len()
            }
            Kind { is_recurrent: true, .. } => false,
            Kind { has_all_cells: true, .. } => first < len,
            Kind { window: Some(_), .. } => first <= self.kind.first_seen_by(len),
            _ => true,
        };
        if len < self.slots[slot].inputs.len() && !is_allowed {
            let checkpoint =
                self.slots[slot].checkpoints.iter().rfind(|(at, _)| *at <= len).cloned();
            len = checkpoint.map_or(0, |(at, state)| {
                self.load_state(slot, Scope::Unpaged, &state);
                at
            });
        }
        if len == 0 || !self.edit(Edit::Remove(seq(slot), Positions(len as i32, -1))) {
            return self.clear(slot);
        }
        self.history.push(self.slots[slot].clone());
        let slot = &mut self.slots[slot];
        slot.inputs.truncate(len);
        slot.checkpoints.retain(|(at, _)| *at <= len);
        slot.first_wrong.take_if(|row| *row >= len);
    }

    fn use_adapters(&mut self, adapters: Option<Key>) {
        if self.host.state().adapters != adapters {
            trace!("other adapters");
            self.hook().catch_up_all();
            self.host.state().adapters = adapters;
        }
    }

    /// Decodes a part of some slots' prompts, and a few tokens of the others' replies.
    fn decode(&mut self) {
        let is_active =
            |slot: &Slot| !slot.to_send.is_empty() || (1..MAX_TOKENS).contains(&slot.inputs.len());
        let mut slots =
            Vec::from_iter((0..self.slots.len()).filter(|slot| is_active(&self.slots[*slot])));
        self.random.shuffle(&mut slots);
        let Some(adapters) = slots.first().map(|slot| self.slots[*slot].adapters) else { return };
        self.use_adapters(adapters);
        // Before each batch of a prompt, the server removes whatever lies behind the slot's tokens.
        for slot in slots.clone() {
            if !self.slots[slot].to_send.is_empty() && self.random.bool() {
                let end = self.slots[slot].inputs.len() as i32;
                self.edit(Edit::Remove(seq(slot), Positions(end, -1)));
            }
        }
        let mut entries = Vec::new();
        let mut parts = Vec::new();
        for slot in slots {
            let inputs = self.next_inputs(slot, &entries);
            if self.slots[slot].adapters == adapters
                && (entries.is_empty() || self.random.u8(..4) > 0)
            {
                let start = self.slots[slot].inputs.len();
                let entry =
                    |(at, &(input, output))| Entry { output, ..entry_of(seq(slot), at, input) };
                entries.extend((start..).zip(&inputs).map(entry));
                parts.extend((!inputs.is_empty()).then_some((slot, inputs)));
            }
        }
        trace!("decode {}", describe(&entries));
        let private = BTreeSet::from_iter(
            parts.iter().map(|(slot, _)| *slot).filter(|it| self.slots[*it].is_private).map(seq),
        );
        self.host.state().exported.clear();
        let result = self
            .manager
            .decode(Batch { private, ..Batch::new(entries, DecodeMode::causal(adapters)) }, None);
        self.note_failure();
        self.expected.clear();
        if let Err(error) = result {
            assert!(
                parts.iter().any(|(slot, _)| self.slots[*slot].may_fail),
                "a decode has failed for no reason: {error}"
            );
            // Without room or after an abort, the next decode goes on from where this one began.
            for (slot, _) in parts.iter().filter(|_| error.status() < 0) {
                self.clear(*slot);
            }
            return;
        }
        self.pending_copies.clear();
        let mut index = 0;
        let mut states = Vec::new();
        for (number, inputs) in parts {
            let slot = &mut self.slots[number];
            let start = slot.inputs.len();
            slot.to_send.drain(..inputs.len().min(slot.to_send.len()));
            slot.inputs.extend(inputs.iter().map(|(input, _)| input));
            let logits = self.kind.logits(&slot.inputs, adapters);
            states.extend(
                (start..logits.len()).map(|row| (number, Position::of_row(row), logits[row])),
            );
            let outputs = (index..)
                .zip(&inputs)
                .zip(&logits[start..])
                .filter(|((_, (_, output)), _)| *output);
            self.expected.extend(
                outputs
                    .filter(|_| slot.first_wrong.is_none())
                    .map(|((index, _), logits)| (index, *logits)),
            );
            index += inputs.len() as i32;
            self.sent_tokens += inputs.len();
            if self.options.on_request && slot.to_send.is_empty() && self.random.bool() {
                let _ = Requests(self.hook()).store(seq(number), Salt::new(b"tenant"));
            }
        }
        self.feed_head(&states);
    }

    /// Gives the draft head the batch that was just decoded, each token with its slot and its logits.
    fn feed_head(&mut self, tokens: &[(usize, Position, u64)]) {
        let Some(head) = self.head.clone().filter(|_| self.manager.is_caching()) else { return };
        let exported = std::mem::take(&mut self.host.state().exported);
        let mut entries = Vec::new();
        for run in tokens.chunk_by(|a, b| a.0 == b.0) {
            let is_left_out = |(slot, at, _): &(_, _, _)| !exported.contains(&(seq(*slot), *at));
            let left_out = run.iter().rposition(is_left_out).map_or(0, |last| last + 1);
            entries.extend(run.iter().enumerate().map(|(nth, &(slot, at, logits))| {
                FakeHead::entry(seq(slot), at, (nth >= left_out).then_some(logits))
            }));
        }
        let original = Box::new(|| unreachable!("the head decodes the entries"));
        self.manager.decode_draft(&entries, |entry| entry.hidden.is_none(), original).unwrap();

        for run in tokens.chunk_by(|a, b| a.0 == b.0) {
            let rows = run
                .iter()
                .filter_map(|&(slot, at, logits)| Some((head.row(seq(slot), at)?, logits)));
            let wrong =
                Vec::from_iter(rows.filter(|(row, logits)| row != logits).map(|(row, _)| row));
            assert!(wrong.iter().all(|row| *row == 0), "the head has wrong rows: {wrong:x?}");
            // A row that lies just before a checkpoint may be empty.
            let most = if self.kind.has_state() { MAX_EMPTY_ROWS } else { 0 };
            assert!(self.has_damage || wrong.len() <= most, "the head lacks {} rows", wrong.len());
        }
    }

    /// What a slot adds to a batch, each input with whether it wants output. An image has a batch to itself.
    fn next_inputs(&mut self, slot: usize, batch: &[Entry]) -> Vec<(Token, bool)> {
        let room =
            if batch.iter().any(Entry::is_embedding) { 0 } else { self.limits.batch - batch.len() };
        let to_send = &self.slots[slot].to_send;
        let Some(is_image) = to_send.front().map(|input| *input < 0) else {
            return (0..self.random.usize(1..4).min(room))
                .map(|_| (self.random.i32(0..3), true))
                .collect();
        };
        let room = if is_image && !batch.is_empty() { 0 } else { room };
        let count = to_send.iter().take(room).take_while(|input| (**input < 0) == is_image).count();
        // Some programs want the last output of each batch.
        let has_output =
            count == to_send.len() || !is_image && self.limits.sequences == 1 && self.random.bool();
        to_send
            .iter()
            .take(count)
            .zip(1..)
            .map(|(input, nth)| (*input, has_output && nth == count))
            .collect()
    }

    fn check_logits(&mut self) {
        self.hook();
        self.note_failure();
        for &(index, expected) in &self.expected {
            let found = match self.manager.kept_logits() {
                Some(kept) => {
                    kept.at(index).map(|bits| [0, 1].map(|half| bits[half].load(Relaxed)))
                }
                None => self
                    .host
                    .logits(self.manager.output_index(index))
                    .map(|it| [it[0], it[1]].map(f32::to_bits)),
            };
            // A deferred output may have failed to be computed.
            if found.is_some() || !(self.limits.sequences == 1 && self.kind.has_state()) {
                assert_eq!(
                    found.map(bytemuck::cast::<_, u64>),
                    Some(expected),
                    "wrong logits at index {index}"
                );
            }
        }
    }

    fn save_state(&mut self, slot: usize, scope: Scope) -> Option<Vec<u8>> {
        trace!("save {slot}, {scope:?}");
        let host = self.host.clone();
        let is_partial = self.manager.is_partial(scope);
        let real = std::cell::OnceCell::new();
        let give = |placeholder: &[u8]| real.get_or_init(|| placeholder.to_vec()).len();
        let size = self.hook().save(seq(slot), scope, give, || {
            let state = real.get_or_init(|| host.state().memory.save(seq(slot), is_partial));
            (state.len(), Some(SavedState::Bytes(state)))
        });
        real.into_inner().filter(|_| size > 0)
    }

    fn load_state(&mut self, slot: usize, scope: Scope, state: &[u8]) {
        trace!("load {slot}, {scope:?}, {} bytes", state.len());
        let host = self.host.clone();
        let is_partial = self.manager.is_partial(scope);
        let size = self.hook().load(seq(slot), scope, state, || {
            let cells = host.state().memory.load(seq(slot), state, is_partial);
            Loaded { size: state.len(), state: Some(SavedState::Bytes(state)), cells }
        });
        assert_eq!(size, state.len(), "the server aborts when a load fails");
        self.spoil_copies(slot);
        if let Some(head) = &self.head {
            self.manager.edit_draft(None);
            head.remove(|other, _| other == seq(slot));
        }
    }

    /// A copy that is still pending takes rows that were written since, or goes over them.
    fn spoil_copies(&mut self, slot: usize) {
        let mut spoiled = vec![slot];
        for &(from, to) in &self.pending_copies {
            if spoiled.contains(&from) || to == slot {
                self.slots[to].first_wrong = Some(0);
                spoiled.push(to);
            }
        }
    }

    /// A copy has no rows to save until it is made.
    fn awaits_copy(&self, slot: usize) -> bool {
        self.pending_copies.iter().any(|(_, to)| *to == slot)
    }

    fn save_checkpoint(&mut self, slot: usize) {
        if self.kind.has_state()
            && !self.kind.has_all_cells
            && !self.awaits_copy(slot)
            && let Some(state) = self.save_state(slot, Scope::Unpaged)
        {
            let slot = &mut self.slots[slot];
            slot.checkpoints.push((slot.inputs.len(), state));
        }
    }

    fn save(&mut self, slot: usize) {
        if let Some(state) = self.save_state(slot, Scope::Whole) {
            let mut saved = self.slots[slot].clone();
            saved.first_wrong = if self.awaits_copy(slot) { Some(0) } else { saved.first_wrong };
            self.saved.push((
                Slot {
                    to_send: VecDeque::new(),
                    shares_cells: false,
                    checkpoints: Vec::new(),
                    ..saved
                },
                state,
            ));
        }
    }

    /// Loads one of the whole states, which is sometimes damaged.
    fn load_any(&mut self, slot: usize) {
        let Some((mut saved, mut state)) = self.random.choice(&self.saved).cloned() else { return };
        if self.random.u8(..4) == 0 && !state.starts_with(b"kvkeep") {
            state[16] ^= self.random.u8(1..);
            saved.first_wrong = Some(0);
        }
        self.load(slot, (saved, state));
    }

    fn load(&mut self, slot: usize, (saved, state): (Slot, Vec<u8>)) {
        self.forget(slot);
        self.slots[slot] = saved;
        self.load_state(slot, Scope::Whole, &state);
    }

    fn copy(&mut self, from: usize, to: usize) {
        self.clear(to);
        self.edit(Edit::Copy(seq(from), seq(to), Positions::ALL));
        self.slots[from].shares_cells = self.streams.count == 1;
        self.slots[to] = self.slots[from].clone();
        if self.streams.count > 1 {
            self.pending_copies.push((from, to));
        }
    }

    fn keep(&mut self, kept: usize) {
        self.edit(Edit::Keep(seq(kept)));
        (0..self.slots.len()).filter(|slot| *slot != kept).for_each(|slot| self.forget(slot));
    }

    /// Drops some rows from the middle, and moves the others down, as a context shift does.
    fn shift(&mut self, slot: usize) {
        let Slot { inputs, shares_cells, .. } = &self.slots[slot];
        if self.kind.is_recurrent || *shares_cells || inputs.len() < 4 {
            return;
        }
        let start = self.random.usize(1..inputs.len() - 2);
        let end = self.random.usize(start + 1..inputs.len() - 1);
        self.shift_by(slot, start..end);
    }

    fn shift_by(&mut self, slot: usize, Range { start, end }: Range<usize>) {
        self.edit(Edit::Remove(seq(slot), Positions(start as i32, end as i32)));
        self.edit(Edit::Shift(seq(slot), Positions(end as i32, -1), start as i32 - end as i32));
        let slot = &mut self.slots[slot];
        slot.inputs.drain(start..end);
        slot.checkpoints.clear();
        slot.first_wrong = Some(slot.first_wrong.unwrap_or(start).min(start));
    }

    /// Deletes a file of the folder's blocks and checkpoints, or flips a bit of it.
    fn damage_a_file(&mut self) {
        let Some(path) = self.random.choice(files_in(&self.dir.path().join("blocks"))) else {
            return;
        };
        self.has_damage = true;
        let mut bytes = fs::read(&path).unwrap();
        let at = self.random.usize(..bytes.len());
        bytes[at] ^= 1;
        if self.random.bool() { fs::write(path, bytes) } else { fs::remove_file(path) }.unwrap();
    }
}

fn seq(slot: usize) -> SeqId {
    SeqId(slot as i32)
}

pub struct NoGpu;

impl Driver for NoGpu {
    fn pinned(&self, _: usize, _: usize) -> io::Result<Box<dyn Backing>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn on_gpu(&self, _: usize, _: GpuBudget) -> io::Result<Box<dyn Backing>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn manager_for(
    host: &Arc<FakeHost>,
    store: &Store,
    options: Options,
    copies_need_host: bool,
) -> CacheManager {
    let layout = host.layout(copies_need_host);
    let store = store.for_cache(&layout.rows, &NoGpu);
    let store = store.with_checkpoints_of(layout.state.as_ref().map_or(0, |state| state.bytes));
    CacheManager::new(host.clone(), layout, options, store, PassLog::default())
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(
        paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }),
    );
    files.sort();
    files
}

/// Cases that are too rare for the usual number of random calls.
mod scripted {
    use super::*;
    use crate::{PLAIN, WINDOW};

    const RING: Kind = Kind { window: WINDOW, ..PLAIN };

    /// A server with three slots in so many streams, whose first slot has computed a prompt.
    fn warm(kind: Kind, streams: usize) -> (Server, Vec<Token>) {
        let is_fit = |it: &Server| {
            (it.slots.len(), it.streams.count) == (3, streams) && !it.options.on_request
        };
        let mut server = (0..).map(|seed| Server::new(kind, seed)).find(is_fit).unwrap();
        let prompt = Vec::from_iter((0..100).map(|index| index % 3));
        server.complete(0, prompt.clone());
        (server, prompt)
    }

    #[test]
    fn a_copy_whose_source_is_rolled_back_before_it_is_made_is_never_stored() {
        let (mut server, prompt) = warm(RING, 3);
        server.save_checkpoint(0);
        let longer = [&prompt[..], &[1; 100]].concat();
        server.complete(0, longer.clone());
        server.copy(0, 1);
        server.roll_back(0, prompt.len());
        server.complete(1, [&longer[..], &[2; 50]].concat());
        server.manager.finish();
        server.audit();
    }

    #[test]
    fn a_decode_of_known_tokens_still_makes_a_pending_copy() {
        let (mut server, prompt) = warm(RING, 3);
        server.save(0);
        server.clear(0);
        server.copy(0, 1);
        server.send(0, prompt.clone());
        server.decode();
        server.load(1, server.saved[0].clone());
        server.complete(1, [&prompt[..], &[2]].concat());
    }

    #[test]
    fn a_restored_window_is_not_rolled_back_to_rows_that_are_no_longer_known() {
        let (mut server, prompt) = warm(Kind { has_all_cells: true, ..RING }, 1);
        server.manager.finish();
        server.restart();
        server.complete(0, prompt.clone());
        server.complete(1, vec![2; 60]);
        // Both have shared cells once, so a shift of one ends what is known of the other.
        for slot in [0, 1] {
            server.edit(Edit::Copy(seq(slot), seq(2), Positions::ALL));
            server.clear(2);
        }
        server.shift_by(1, 20..30);
        server.roll_back(0, 90);
        server.complete(0, [&prompt[..90], &[2; 4]].concat());
    }
}
