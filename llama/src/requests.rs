//! What the C ABI calls: caches that a program opens, and contexts that it attaches to them.

use std::cell::Cell;
use std::sync::Arc;

use kvkeep_engine::Token;
use kvkeep_engine::config::Config;
use kvkeep_engine::folder::{self, Stats};

use crate::api::{Context, SeqId};
pub use crate::error::{Error, ErrorKind};
use crate::events::{self, Shared};
use crate::keeper::Keeper;
use crate::process::{self, GATE, Process};
pub use crate::session::Salt;

const NOT_HOOKED: &str = "kvkeep has seen no model being loaded. Load libkvkeep before the model, \
    or start the program with `kvkeep run` and use the copy that it preloads. A static llama.cpp \
    needs libkvkeep.a and its flags, or llama.cmake";

/// Runs a call of the API, so that a panic ends as an error.
pub fn contain<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    process::contain(call).unwrap_or_else(|| Err(Error::internal()))
}

/// Settings and their tiers. Attached contexts keep the tiers open.
pub struct Cache(Arc<Process>);

impl Cache {
    /// Opens a cache. Each setting has the name of an option of `kvkeep run`, and stands before its
    /// variable.
    pub fn open(settings: &[(&str, &std::ffi::OsStr)]) -> Result<Self, Error> {
        let config = Config::from_settings(settings)
            .map_err(|error| ErrorKind::InvalidArgument.because(error.to_string()))?;
        Process::open_another(config).map(Self).map_err(|why| ErrorKind::Storage.because(why))
    }

    /// What its folder holds, and what all processes have done with it.
    pub fn stats(&self) -> Result<Stats, Error> {
        let dir = &self.0.config.dir;
        let problem = |error| format!("cannot read the cache folder {}: {error}", dir.display());
        folder::stats(dir).map_err(|error| ErrorKind::Storage.because(problem(error)))
    }

    /// Attaches a context, which from now on never caches by itself, whatever comes of this.
    pub fn attach(&self, context: Context) -> Result<Attachment, Error> {
        // Without the hooks, we would not even learn that the context is freed.
        if !events::has_seen_a_model() {
            return Err(ErrorKind::NotHooked.because(NOT_HOOKED));
        }
        let keeper = events::keeper_of(context);
        alone(&keeper, |keeper| {
            gated(|| keeper.take_control())?;
            keeper.finish();
            gated(|| keeper.attach_to(&self.0))
        })?;
        Ok(Attachment(keeper))
    }
}

/// A context that caches on request. It may outlive the context and the cache.
pub struct Attachment(Shared);

impl Attachment {
    /// Appends what the cache has of a prompt to a sequence, and returns how many tokens it holds.
    pub fn restore(&self, seq: SeqId, prompt: &[Token], salt: Salt) -> Result<usize, Error> {
        self.request(|keeper| keeper.restore(seq, prompt, salt))
    }

    /// Has a sequence saved, and returns how many of its tokens are known.
    pub fn store(&self, seq: SeqId, salt: Salt) -> Result<usize, Error> {
        self.request(|keeper| keeper.store(seq, salt))
    }

    /// What [`Self::restore`] would return for an empty sequence.
    pub fn look_up(&self, prompt: &[Token], salt: Salt) -> Result<usize, Error> {
        self.request(|keeper| keeper.look_up(prompt, salt))
    }

    /// Has a prompt's rows brought closer in the background.
    pub fn prefetch(&self, prompt: &[Token], salt: Salt) -> Result<(), Error> {
        self.request(|keeper| keeper.prefetch(prompt, salt))
    }

    /// Keeps the rows of these tokens from being dropped.
    pub fn pin(&self, tokens: &[Token], salt: Salt) -> Result<(), Error> {
        self.request(|keeper| keeper.pin(tokens, salt))
    }

    /// Undoes the pin of exactly these tokens, if there is one.
    pub fn unpin(&self, tokens: &[Token], salt: Salt) -> Result<(), Error> {
        self.request(|keeper| keeper.unpin(tokens, salt))
    }

    /// Defragments the cells and the pools, and returns how many cells were moved.
    pub fn defragment(&self) -> Result<usize, Error> {
        self.request(|keeper| keeper.compact_pools().map(|()| keeper.defragment()))
    }

    /// Waits for all that goes on in the background.
    pub fn flush(&self) -> Result<(), Error> {
        alone(&self.0, Keeper::flush)
    }

    fn request<T>(&self, work: impl FnOnce(&mut Keeper) -> Result<T, Error>) -> Result<T, Error> {
        alone(&self.0, |keeper| gated(|| work(keeper)))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Ok(mut keeper) = self.0.lock().try_borrow_mut() {
            keeper.detach();
        }
    }
}

/// Runs work with a keeper, unless another call has it: on another thread, or further up this one.
fn alone<T>(
    keeper: &Shared,
    work: impl FnOnce(&mut Keeper) -> Result<T, Error>,
) -> Result<T, Error> {
    if process::is_fork() {
        return Err(ErrorKind::Unsupported.because("this process was forked from one that caches"));
    }
    let busy = || ErrorKind::Busy.because("another call is using the context");
    let lock = keeper.try_lock().ok_or_else(busy)?;
    let mut keeper = lock.try_borrow_mut().map_err(|_| busy())?;
    if keeper.is_freed() {
        return Err(ErrorKind::ContextFreed.because("its attachment can only be freed"));
    }
    work(&mut keeper)
}

fn gated<T>(work: impl FnOnce() -> T) -> T {
    let _gate = GATE.read_recursive();
    work()
}

thread_local! {
    static SYNCHRONIZED: Cell<Option<Context>> = const { Cell::new(None) };
}

/// The host synchronizes a context.
pub fn note_synchronized(context: Option<Context>) {
    SYNCHRONIZED.set(context);
}

/// The context that this thread has last synchronized, if it has since it last asked.
pub fn take_synchronized() -> Option<Context> {
    SYNCHRONIZED.take()
}
