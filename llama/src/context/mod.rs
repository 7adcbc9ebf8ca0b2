//! What we keep for each of the process's contexts: its settings, and its cache manager from the first
//! batch on that could be cached.

mod pairing;

use std::cell::RefCell;
use std::sync::Arc;

use kvkeep_engine::config::{Config, Reuse};
use kvkeep_manager::{
    Batch, BatchSummary, CacheManager, Edit, Error, ErrorKind, FORK_WATCH, HOST_LOCK, Loaded,
    Options, PassLog, Reports, Result, SavedState, Scope, Shifting,
};
use parking_lot::{Mutex, ReentrantMutex, RwLock};

use self::pairing::Pairing;
use crate::adapters::AdapterChange;
use crate::api::{Context, HostBatch, SeqId, Vocabulary};
use crate::attach::{self, Attachment};
use crate::host::LlamaHost;
use crate::logging::{self, contain};
use crate::privacy::Privacies;
use crate::process::{self, Process};
use crate::server::{self, Privacy};
use crate::settings::{Mode, Settings};
use crate::sys::real;
use crate::{counts, model};

pub type SharedState = Arc<ReentrantMutex<RefCell<ContextState>>>;

/// A live context, with the addresses by which calls may name it.
#[derive(Clone)]
pub struct Registered {
    pub context: Context,
    pub model: usize,
    pub memory: usize,
    pub state: SharedState,
}

static CONTEXTS: RwLock<Vec<Registered>> = RwLock::new(Vec::new());

pub fn find(matches: impl Fn(&Registered) -> bool) -> Option<Registered> {
    CONTEXTS.read().iter().find(|it| matches(it)).cloned()
}

/// Registers the context if it is new.
pub fn state_of(context: Context) -> SharedState {
    find(|it| it.context == context).map(|it| it.state).unwrap_or_else(|| {
        logging::start_log();
        let state = Arc::new(ReentrantMutex::new(RefCell::new(ContextState::new(context))));
        let new = Registered {
            context,
            model: context.model(),
            memory: context.memory(),
            state: state.clone(),
        };
        CONTEXTS.write().push(new);
        state
    })
}

/// Forgets a context once its rows are saved. The caller must not hold the host lock.
pub fn free(context: Context) {
    if let Some(Registered { state, .. }) = find(|it| it.context == context) {
        if let Ok(mut state) = state.lock().try_borrow_mut() {
            state.as_head().inspect(|head| head.leave_target(None));
            state.finish();
            state.reports.as_ref().filter(|_| !FORK_WATCH.is_fork()).inspect(|it| it.close());
            state.control = Control::Freed;
        }
        counts::forget(context);
        CONTEXTS.write().retain(|it| it.context != context);
    }
}

/// Runs the body of a hook under the context's lock and the host lock. llama.cpp calls its own API,
/// and those calls reach our hooks too. They find the state in use, get none, and are only forwarded.
pub fn enter<T>(
    state: Option<SharedState>,
    body: impl FnOnce(Option<&mut ContextState>) -> T,
) -> T {
    let lock = state.as_deref().map(ReentrantMutex::lock);
    let mut state = lock.as_deref().and_then(|state| state.try_borrow_mut().ok());
    let _host_lock = (!FORK_WATCH.is_fork()).then(|| HOST_LOCK.read_recursive());
    body(state.as_deref_mut())
}

/// The host decodes a batch. `real` is its own call, which returns the status.
pub fn decode(
    context: Option<Context>,
    batch: impl FnOnce(Context) -> HostBatch,
    real: impl FnOnce() -> i32,
) -> i32 {
    enter(context.map(state_of), |state| match state {
        Some(state) => state.decode(batch, real),
        None => real(),
    })
}

/// Who decides what a context caches. It never becomes automatic again, so that no salted rows are
/// stored without their salt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Control {
    Automatic,
    Attached,
    /// An attachment has failed or ended.
    Detached,
    /// The context is gone.
    Freed,
}

/// Its methods run inside the host's calls, and none of them lets a panic out.
pub struct ContextState {
    context: Context,
    pub control: Control,
    /// Whether it is going to be examined at its next batch that could be cached.
    is_waiting: bool,
    settings: Arc<Mutex<Settings>>,
    privacies: Privacies,
    pairing: Pairing,
    managed: Option<(CacheManager, Arc<LlamaHost>)>,
    /// It has them from its first batch on.
    reports: Option<Reports>,
    pub log: PassLog,
}

impl ContextState {
    fn new(context: Context) -> Self {
        Self {
            context,
            control: Control::Automatic,
            is_waiting: true,
            settings: Arc::default(),
            privacies: Privacies::default(),
            pairing: Pairing::Alone,
            managed: None,
            reports: None,
            log: PassLog::default(),
        }
    }

    pub fn manager(&mut self) -> Option<&mut CacheManager> {
        self.managed.as_mut().map(|(manager, _)| manager)
    }

    /// See [`CacheManager::produce_output`].
    pub fn produce_output(&mut self) {
        let context = self.context;
        if let Some(manager) = self.manager().filter(|it| it.has_deferred_output()) {
            manager.produce_output();
            contain(|| counts::follow_output(context, manager));
        }
    }

    fn decode(
        &mut self,
        batch: impl FnOnce(Context) -> HostBatch,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        let context = self.context;
        if let Some(head) = self.as_head() {
            return head.decode(|| batch(context), real);
        }
        if self.is_waiting && FORK_WATCH.is_fork() {
            self.leave("this process was forked from one that caches");
        }
        if self.control == Control::Automatic && process::may_have_tenants() {
            self.leave("the program may have tenants, and has not attached this context");
        }
        self.manager().map(CacheManager::forget_outputs);
        let is_followed = self.is_waiting || self.active_manager().is_some();
        // A llama.cpp that lacks a function cannot even be asked what a batch holds.
        let can_report = !FORK_WATCH.is_fork() && real::first_missing().is_none();
        let describe = || match batch(self.context) {
            batch if is_followed => self.examine(batch),
            batch => Batch { entries: batch.entries, ..Batch::default() },
        };
        let Some(batch) = (is_followed || can_report).then(|| contain(describe)).flatten() else {
            self.turn_off();
            self.hidden_states(|states| states.see_original());
            return real();
        };
        let summary = BatchSummary::of(&batch.entries);
        self.hidden_states(|states| states.begin_batch(&batch.entries));
        let status = match self.active_manager() {
            Some(manager) => {
                manager.decode(batch, Some(Box::new(real))).err().map_or(0, |error| error.status())
            }
            None => {
                self.hidden_states(|states| states.see_original());
                real()
            }
        };
        self.hidden_states(|states| states.end_batch());
        if status == 0 && can_report {
            contain(|| self.report(summary));
        }
        status
    }

    /// The manager, unless nothing is left for it to do with a batch.
    fn active_manager(&mut self) -> Option<&mut CacheManager> {
        self.manager().and_then(|it| (it.is_caching() || it.has_deferred()).then_some(it))
    }

    /// Finds what a batch is computed under, and attaches at the first that could be cached.
    fn examine(&mut self, mut batch: HostBatch) -> Batch {
        if let Some(function) = batch.unknown_call {
            self.see_unknown_call(function);
        }
        self.examine_head();
        if !batch.entries.is_empty() {
            self.attach_if_due(&batch);
        }
        let mode = self.settings.lock().mode_for(&batch, &self.log);
        if let Some(manager) = self.manager().filter(|_| batch.implies_positions) {
            manager.add_deferred_positions(&mut batch.entries);
        }
        // A program that uses the API says itself what is cached.
        let sequences = batch.entries.chunk_by(|a, b| a.seq == b.seq).map(|entries| entries[0].seq);
        let is_private = |seq: &SeqId| {
            self.control == Control::Automatic && self.privacies.of(*seq) == Privacy::Private
        };
        Batch {
            private: sequences.filter(is_private).collect(),
            mode,
            shares_tokens: batch.shares_tokens,
            entries: batch.entries,
        }
    }

    fn report(&mut self, summary: BatchSummary) {
        if let Some((manager, _)) = &mut self.managed {
            counts::follow(self.context, &summary, manager);
        }
        let open_store = || process::with_any(|process| process.store.without_gpu());
        let new = || {
            Reports::new(
                model::name(self.context),
                Vocabulary::of(self.context),
                self.context.batch_size(),
                self.log.clone(),
                open_store,
            )
        };
        let reports = self.reports.get_or_insert_with(new);
        if !self.settings.lock().modes.contains(&Mode::Warmup) {
            reports.follow(summary, self.managed.as_mut().map(|(manager, _)| manager));
        }
    }

    fn attach_if_due(&mut self, batch: &HostBatch) {
        if self.is_waiting
            && self.settings.lock().mode_for(batch, &self.log).is_some_and(|it| it.causal)
        {
            self.is_waiting = false;
            process::get().inspect(|process| self.attach(process));
        }
    }

    fn attach(&mut self, process: &Process) {
        match self.start_manager(process) {
            Ok(managed) => self.managed = Some(managed),
            Err(error) if error.is_full() => {
                self.is_waiting = true;
                self.log.note("until a sequence and a few cells are free for the self-test");
            }
            Err(error) => self.log.note(&error.detail),
        }
    }

    fn start_manager(&mut self, process: &Process) -> Result<(CacheManager, Arc<LlamaHost>)> {
        let on_request = self.control != Control::Automatic;
        if !on_request {
            self.privacies.default = server::default_privacy()?;
        }
        let adapters = self.settings.lock().adapters.clone();
        let exports = !self.settings.lock().exports.is_empty();
        let attachment = attach::attach(self.context, &adapters, exports, process)?;
        let shifting = choose_shifting(&process.config, &attachment, on_request);
        let options = Options {
            root: attachment.root,
            on_request,
            shifting,
            defrag_thold: process.config.defrag_thold,
        };
        let summary = attachment.summary(shifting.is_some());
        let layout = attachment.layout();
        let store = process.store_for(&layout)?;
        let host = Arc::new(LlamaHost::new(attachment, self.settings.clone(), self.log.clone()));
        let manager = CacheManager::new(host.clone(), layout, options, store, self.log.clone());
        manager.spawn_threads()?;
        log::info!("caching in {} ({summary})", process.config.dir.display());
        if self.privacies.default == Privacy::Cached {
            server::say_requests_are_hidden();
        }
        Ok((manager, host))
    }

    pub fn set_mode(&mut self, mode: Mode, on: bool) {
        // Hosts switch attention for each image, and that we can switch back.
        if on && mode != Mode::NonCausal {
            self.manager().map(CacheManager::catch_up_all);
        }
        self.settings.lock().set(mode, on);
        if mode == Mode::Training {
            model::forget(self.context.model());
        }
    }

    /// Runs a call that changes the adapters. Nothing changes unless it returns 0.
    pub fn adapt(&mut self, change: AdapterChange<'_>, real: impl FnOnce() -> i32) -> i32 {
        let mut adapters = self.settings.lock().adapters.clone();
        let before = adapters.key();
        if contain(|| adapters.apply(change)).is_none() {
            self.turn_off();
        }
        if adapters.key() != before {
            self.manager().map(CacheManager::catch_up_all);
        }
        let status = real();
        if status == 0 {
            self.settings.lock().adapters = adapters;
        }
        status
    }

    /// Runs a call that changes the memory. It returns whether llama.cpp did.
    pub fn edit(&mut self, edit: Edit, real: impl FnOnce() -> bool) -> bool {
        if let (Some(prompt), Edit::Remove(_, removed)) =
            (self.privacies.follow(self.context, edit), edit)
            && let Some(manager) = self.manager()
        {
            manager.expect_prompt(&prompt, removed.range().start);
        }
        self.as_head().inspect(|head| head.see_change(Some(edit)));
        match self.manager() {
            Some(manager) => manager.edit(edit, real),
            None => real(),
        }
    }

    /// Runs a call that loads a sequence. `real` returns the size, and the state if it can be read.
    pub fn load<'a>(
        &mut self,
        seq: SeqId,
        scope: Scope,
        given: &[u8],
        real: impl FnOnce() -> (usize, Option<SavedState<'a>>),
    ) -> usize {
        self.as_head().inspect(|head| head.see_change(None));
        let Some((manager, host)) = &mut self.managed else { return real().0 };
        let is_traced = manager.is_caching() && !manager.is_partial(scope);
        manager.load(seq, scope, given, || match is_traced {
            true => host.trace_load(real),
            false => Loaded { size: real().0, ..Loaded::default() },
        })
    }

    /// The host calls a function that may change anything.
    pub fn see_unknown_call(&mut self, function: &str) {
        if !self.settings.lock().modes.contains(&Mode::Unknown) {
            self.manager().map(CacheManager::make_all_whole);
            let reason = format!("the program calls {function}, which this kvkeep does not know");
            self.as_head().inspect(|head| head.leave_target(Some(&reason)));
            self.leave(&reason);
            self.settings.lock().set(Mode::Unknown, true);
        }
    }

    /// Gives the context all that it would have without us, and leaves it alone from then on.
    fn leave(&mut self, reason: &str) {
        if self.is_waiting || self.manager().is_some_and(CacheManager::is_caching) {
            self.manager().map(CacheManager::make_all_whole);
            self.turn_off();
            self.log.note(reason);
        }
    }

    fn turn_off(&mut self) {
        self.is_waiting = false;
        self.manager().map(CacheManager::turn_off);
    }

    /// Saves what is left. The caller must not hold the host lock.
    fn finish(&mut self) {
        self.is_waiting = false;
        self.end_requests();
        self.manager().map(CacheManager::finish);
    }

    fn end_requests(&mut self) {
        if let Some(reports) = self.reports.as_mut().filter(|_| !FORK_WATCH.is_fork()) {
            contain(|| reports.end_all(self.managed.as_mut().map(|(manager, _)| manager)));
        }
    }

    /// Has the context cache on request from now on. The caller must not hold the host lock.
    pub fn attach_to(&mut self, process: &Process) -> Result<()> {
        if self.control == Control::Attached {
            return Err(ErrorKind::AlreadyAttached.because("free its attachment first"));
        }
        self.control = Control::Detached;
        if let Some(manager) = self.manager() {
            let _host_lock = HOST_LOCK.read_recursive();
            manager.produce_output();
            // As with a saved state, nobody is going to know what a restored window lacks.
            manager.make_all_whole();
        }
        {
            let _host_lock = HOST_LOCK.read_recursive();
            self.examine_head_again();
        }
        self.finish();

        let _host_lock = HOST_LOCK.read_recursive();
        self.examine_head();
        let mode = self.settings.lock().mode_for(&HostBatch::default(), &self.log);
        if !mode.ok_or_else(|| self.log.refusal())?.causal {
            return Err("attention is not causal".into());
        }
        let has_deferred = self.manager().is_some_and(|manager| manager.has_deferred());
        if !has_deferred {
            self.manager().map(CacheManager::forget_outputs);
            contain(|| self.attach(process)).ok_or_else(Error::internal)?;
        }
        if has_deferred || std::mem::take(&mut self.is_waiting) {
            return Err(ErrorKind::ContextFull.because("attach a context while it is empty"));
        }
        if !self.manager().is_some_and(CacheManager::is_caching) {
            return Err(self.log.refusal());
        }
        self.control = Control::Attached;
        Ok(())
    }

    /// Saves what was stored. The caller must not hold the host lock.
    pub fn detach(&mut self) {
        if self.control == Control::Attached {
            self.control = Control::Detached;
            self.end_requests();
            self.manager().map(CacheManager::detach);
        }
    }
}

/// How a context shifts, if it is to and can. If it cannot, the log says why.
fn choose_shifting(config: &Config, attachment: &Attachment, on_request: bool) -> Option<Shifting> {
    let reason = match (config.reuse, &attachment.cannot_shift) {
        (Reuse::Exact, _) => return None,
        _ if on_request => "it is attached through the API",
        (_, Some(reason)) => reason,
        (_, None) => return Some(Shifting { head: config.reuse_head, tail: config.reuse_tail }),
    };
    log::info!("this context cannot shift, so it gets exact reuse: {reason}");
    None
}
