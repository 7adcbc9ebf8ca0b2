//! Gathers the host's batches into requests, which are whole prompts, and reports those to the metrics.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use kvkeep_engine::Store;
use kvkeep_engine::counters::{self, Counter, Reason};
use kvkeep_metrics::{Context, Destination, Miss, MissCause, MissQuery, Report, Request, Speller};

use crate::batch::{Entry, Position, SeqId};
use crate::cache::Cache;
use crate::host::Vocabulary;
use crate::manager::CacheManager;
use crate::pass_log::PassLog;
use crate::sequence::{MAX_DRAFT_TOKENS, MIN_TOKENS, PROMPT_TAIL, Shape};
use crate::stats::RequestStats;

const PRIVATE: &str = "requests that ask not to be cached";

/// A context's requests. It has them with or without a manager.
pub struct Reports {
    context: Arc<Context>,
    batch_size: usize,
    log: PassLog,
    speller: Speller,
    open_store: fn() -> Option<Store>,
    open: BTreeMap<SeqId, OpenRequest>,
    /// The last position of each sequence's last request.
    ends: BTreeMap<SeqId, Position>,
    /// What was reused before it was known what that saves.
    unpriced: RequestStats,
}

/// A batch as far as requests are concerned.
pub struct BatchSummary {
    parts: BTreeMap<SeqId, Part>,
    began: Instant,
}

/// One sequence's entries in a batch.
#[derive(Clone, Copy, Default)]
struct Part {
    first: Position,
    last: Position,
    shape: Shape,
}

/// A prompt that may go on.
struct OpenRequest {
    began: Instant,
    latest: Part,
    batches: usize,
    /// Its length.
    tokens: usize,
    /// How much of it the host has sent.
    sent: usize,
    /// How long its batches have taken.
    time: Duration,
    stats: RequestStats,
    /// Its first token that passed through.
    passed_from: Option<usize>,
    /// This is kept up to date, since the tokens of a prompt that is given up are gone when we learn of it.
    cause: MissCause,
}

impl BatchSummary {
    /// That of a batch whose decode begins now.
    pub fn of(entries: &[Entry]) -> Self {
        let mut parts = BTreeMap::new();
        for entries in entries.chunk_by(|a, b| a.seq == b.seq) {
            let part = parts
                .entry(entries[0].seq)
                .or_insert(Part { first: entries[0].position, ..Part::default() });
            part.last = entries[entries.len() - 1].position;
            part.shape.tokens += entries.len();
            part.shape.outputs += Shape::of(entries).outputs;
        }
        Self { parts, began: Instant::now() }
    }

    /// How many tokens it has of a sequence, and how many outputs, unless it has none.
    pub fn part_of(&self, seq: SeqId) -> Option<(usize, usize)> {
        self.parts.get(&seq).map(|part| (part.shape.tokens, part.shape.outputs))
    }
}

impl CacheManager {
    /// What has become of a sequence's prompt since [`Reports`] last followed a batch of it.
    pub fn unreported(&mut self, seq: SeqId) -> RequestStats {
        self.cache
            .ask(|cache| cache.stats.requests.get(&seq).copied())
            .flatten()
            .unwrap_or_default()
    }
}

impl Reports {
    /// Shows a context in the metrics. `open_store` is called when a request passes through, as
    /// nothing else may have opened the folder where `kvkeep top` and `kvkeep why` look. The
    /// vocabulary is used from another thread, until [`Self::close`].
    pub fn new(
        model: String,
        vocabulary: Option<impl Vocabulary + Send + 'static>,
        batch_size: usize,
        log: PassLog,
        open_store: fn() -> Option<Store>,
    ) -> Self {
        let spell = move |token| {
            let mut text = Vec::new();
            vocabulary.as_ref()?.spell(token, &mut text).map(|()| text)
        };
        Self {
            context: Context::new(model),
            batch_size,
            log,
            speller: Speller::new(spell),
            open_store,
            open: BTreeMap::new(),
            ends: BTreeMap::new(),
            unpriced: RequestStats::default(),
        }
    }

    /// Follows a batch that has been decoded.
    pub fn follow(
        &mut self,
        BatchSummary { parts, began }: BatchSummary,
        mut manager: Option<&mut CacheManager>,
    ) {
        for (seq, part) in parts {
            self.follow_part(&mut manager, seq, part, began);
        }
    }

    /// Reports the prompts that were left unfinished.
    pub fn end_all(&mut self, mut manager: Option<&mut CacheManager>) {
        while let Some((&seq, _)) = self.open.first_key_value() {
            self.end(&mut manager, seq);
        }
    }

    /// To be called before the context's model is freed.
    pub fn close(&self) {
        self.speller.close();
    }

    fn follow_part(
        &mut self,
        manager: &mut Option<&mut CacheManager>,
        seq: SeqId,
        part: Part,
        began: Instant,
    ) {
        let Shape { tokens, outputs } = part.shape;
        let tracked = ask(manager, |cache| {
            let stats = cache.stats.requests.remove(&seq).unwrap_or_default();
            let sequence = cache.sequence(seq);
            (stats, (sequence.end() > part.last).then(|| sequence.len()))
        });
        let (mut stats, rows) = tracked.unwrap_or_default();
        let is_deferred = manager.as_ref().is_some_and(|manager| manager.deferred.has(seq));
        let is_passed = rows.is_none() && !is_deferred;
        match self.open.get_mut(&seq) {
            // An image's rows may all have one position.
            Some(open) if part.first < open.latest.last || part.first == Position::FIRST => {
                self.end(manager, seq)
            }
            Some(open) if open.latest.shape.outputs > 0 && outputs == tokens => {
                // Deferred tokens may have been computed when the host read that output.
                open.stats.add(stats);
                self.find_cause(manager, seq);
                return self.end(manager, seq);
            }
            _ => {}
        }
        // A draft model goes back to just behind its prompt in each round.
        let guessed = self.ends.get(&seq).map_or(0, |end| part.first.0.saturating_sub(end.0));
        let is_guess = (1..=MAX_DRAFT_TOKENS as i32).contains(&guessed);
        // Anything else is a step of generation.
        let begins = match is_passed {
            true => part.first == Position::FIRST || part.shape.is_prompt_like(),
            false if outputs < tokens || part.first == Position::FIRST => {
                is_deferred || stats.tokens() > 0
            }
            false => tokens == 1 && stats.tokens() > usize::from(is_guess),
        };
        let before = usize::try_from(part.first.0).unwrap_or(0);
        if !(self.open.contains_key(&seq) || begins && before + tokens >= MIN_TOKENS) {
            return;
        }
        let open = self.open.entry(seq).or_insert_with(|| OpenRequest::new(began, before));
        if is_passed {
            open.passed_from.get_or_insert(open.tokens);
            stats.computed += tokens;
            counters::add(Counter::TokensComputed, tokens as u64);
        }
        // Some programs want the last output of each batch, so a full one may not be the last.
        let may_go_on = (open.batches == 0 || open.latest.shape.outputs > 0)
            && (tokens, outputs) == (self.batch_size, 1);
        open.latest = part;
        open.batches += 1;
        open.tokens = rows.unwrap_or(open.tokens + tokens);
        open.sent += tokens;
        open.time += began.elapsed();
        open.stats.add(stats);
        self.find_cause(manager, seq);
        if outputs > 0 && !may_go_on {
            self.end(manager, seq);
        }
    }

    fn find_cause(&mut self, manager: &mut Option<&mut CacheManager>, seq: SeqId) {
        let Some(open) = self.open.get_mut(&seq) else { return };
        open.cause = if ask(manager, |cache| cache.sequence(seq).is_private) == Some(true) {
            self.log.log(PRIVATE);
            passed_through(0, PRIVATE)
        } else if let Some(token) = open.passed_from {
            (self.open_store)();
            passed_through(
                token,
                self.log.latest().as_deref().unwrap_or("rows of an unknown origin precede it"),
            )
        } else {
            let cause = ask(manager, |cache| open.cause_of_miss(cache, seq, &self.speller));
            cause.unwrap_or(MissCause::Known(None))
        };
    }

    fn end(&mut self, manager: &mut Option<&mut CacheManager>, seq: SeqId) {
        let Some(OpenRequest { latest, tokens, sent, time, mut stats, passed_from, cause, .. }) =
            self.open.remove(&seq)
        else {
            return;
        };
        self.ends.insert(seq, latest.last);
        // Rows that were shifted into what turns out to be the prompt's tail are computed after all.
        if manager.as_ref().is_some_and(|manager| !manager.options.on_request) {
            stats.shifted = stats.shifted.min(sent.saturating_sub(stats.restored + stats.computed));
        }
        counters::add(Counter::TokensShifted, stats.shifted as u64);
        self.unpriced.add(stats);
        let destination = ask(manager, |cache| {
            let (used, span) = cells_in_use(cache);
            self.context.set_cells(used as u64, span as u64);
            // This is measured here, or else by an earlier process.
            if let Some(token_time) = cache.store.prefill_pace().or(cache.stats.noted_pace) {
                let RequestStats { restored, shifted, restore_time, .. } =
                    mem::take(&mut self.unpriced);
                let saved =
                    token_time.mul_f64((restored + shifted) as f64).saturating_sub(restore_time);
                counters::add(Counter::SavedMicros, saved.as_micros() as u64);
            }
            Destination { store: cache.store.without_gpu(), root: Some(cache.options.root) }
        });
        let without_manager = || passed_from.and_then(|_| (self.open_store)());
        let destination =
            destination.or_else(|| Some(Destination { store: without_manager()?, root: None }));
        let request = Request {
            ended: SystemTime::now(),
            model: self.context.model.clone(),
            tokens: tokens as u64,
            restored: stats.restored as u64,
            shifted: stats.shifted as u64,
            computed: stats.computed as u64,
            tier: stats.tier,
            restore_time: stats.restore_time,
            miss: None,
        };
        let compute_time = time.saturating_sub(stats.restore_time);
        kvkeep_metrics::report(Report { request, cause, compute_time, destination });
    }
}

impl OpenRequest {
    /// One whose sequence holds its first tokens already.
    fn new(began: Instant, tokens: usize) -> Self {
        Self {
            began,
            latest: Part::default(),
            batches: 0,
            tokens,
            sent: 0,
            time: Duration::ZERO,
            stats: RequestStats::default(),
            passed_from: None,
            cause: MissCause::Known(None),
        }
    }

    /// What is known of the miss of a prompt that its sequence still holds.
    fn cause_of_miss(&self, cache: &mut Cache<'_>, seq: SeqId, speller: &Speller) -> MissCause {
        let Cache { layout, options, .. } = *cache;
        let prefix = cache.sequence(seq).prefix();
        let first_computed = prefix.len().saturating_sub(self.stats.computed);
        // Each batch may have had to compute a token for its output.
        let unavoidable = if layout.state.is_some() { PROMPT_TAIL + 1 } else { self.batches };
        let not_asked = || passed_through(first_computed, "the program asked for no restore");
        match self.stats.shortfall {
            _ if prefix.root() != options.root => not_asked(),
            Some((row, Some(reason))) => MissCause::Known(Some(Miss::at(row, reason))),
            Some((row, None)) => {
                let query = MissQuery {
                    speller: speller.clone(),
                    prefix: prefix.clone(),
                    row,
                    time: (self.began, Instant::now()),
                    is_saved: !options.on_request,
                };
                MissCause::Open(query.into())
            }
            None if self.stats.computed <= unavoidable => MissCause::Known(None),
            None if options.on_request && self.stats.restored == 0 => not_asked(),
            None if layout.state.is_some() => {
                MissCause::Known(Some(Miss::at(first_computed, Reason::NoCheckpoint)))
            }
            None => passed_through(first_computed, "the program wants these tokens' outputs"),
        }
    }
}

fn passed_through(token: usize, why: &str) -> MissCause {
    MissCause::Known(Some(Miss::at(token, Reason::PassedThrough).with(why)))
}

fn ask<T>(
    manager: &mut Option<&mut CacheManager>,
    step: impl FnOnce(&mut Cache<'_>) -> T,
) -> Option<T> {
    manager.as_mut()?.cache.ask(step)
}

/// How many cells the tracked rows take, and how many lie up to the last of each stream.
fn cells_in_use(cache: &Cache<'_>) -> (usize, usize) {
    let size = cache.layout.streams.cells.max(1);
    let mut used = 0;
    let mut spans = BTreeMap::<usize, usize>::new();
    for sequence in cache.sequences.values().filter(|_| cache.layout.has_rows()) {
        let Some(top) = sequence.cells.iter().map(|cell| cell.index()).max() else { continue };
        let span = spans.entry(top / size).or_default();
        *span = (*span).max(top % size + 1);
        used += sequence.cells.len();
    }
    let span = spans.values().sum();
    (used.min(span), span)
}
