//! Has llama-server count the tokens that we restore as cached, in all that it says of a request.
//!
//! Its replies, their rates, `/slots` and its log all come from two numbers in the slot, so those are
//! corrected, and no reply is touched. The server counts a batch's tokens as processed once it is
//! decoded, and then reads the clock. That is when ours move from one number to the other. All this
//! is on the server's main thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::mem;
use std::ops::Range;
use std::os::fd::AsRawFd;

use kvkeep_compat::programs::UNCOUNTED_HITS;
use kvkeep_compat::slot_stats::{self, Candidate, Counts, SEARCHED_WORDS};
use kvkeep_manager::{BatchSummary, CacheManager, RequestStats};
use parking_lot::Once;

use crate::api::{Context, SeqId};
use crate::logging::contain;
use crate::sys::private;

/// A slot in which a prompt begins.
#[derive(Default)]
pub(crate) struct Slot {
    /// The address of its list of tokens.
    tokens: usize,
    /// How many of those it keeps.
    kept: u64,
    /// The server's clock has shown one of these times for this prompt, and for no earlier one.
    began: Range<u64>,
}

/// A slot's prompt, as far as it has come.
#[derive(Default)]
struct Prompt {
    slot: Slot,
    sent: u64,
    reused: u64,
    computed: u64,
    /// The tokens that have been moved to the cached ones.
    moved: u64,
    /// Whether its latest batch had an output.
    had_output: bool,
    /// Whether that batch has yet to be corrected.
    is_due: bool,
}

#[derive(Default)]
struct Server {
    /// By the context's address and the slot's sequence.
    prompts: BTreeMap<(usize, SeqId), Prompt>,
    /// How far a slot's counts lie behind its list of tokens, once that is proven.
    offset: Option<usize>,
}

thread_local! {
    static SERVER: RefCell<Server> = RefCell::default();
    /// Whether any prompt is due.
    static IS_DUE: Cell<bool> = const { Cell::new(false) };
    /// The clock's readings since a slot was last cut: the first that is possible, and the latest.
    static READINGS: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

fn with_server(work: impl FnOnce(&mut Server)) {
    let _ = SERVER.try_with(|server| {
        if let Ok(mut server) = server.try_borrow_mut() {
            work(&mut server);
            IS_DUE.set(server.prompts.values().any(|prompt| prompt.is_due));
        }
    });
}

impl Slot {
    /// The one whose list of tokens, at this address, is being cut to a length.
    pub fn cut_to(tokens: usize, kept: usize) -> Self {
        let (first, latest) = READINGS.get();
        READINGS.set((latest + 1, latest));
        Self { tokens, kept: kept as u64, began: first.max(1)..latest + 1 }
    }
}

/// A prompt begins in a slot, which is this sequence of this context.
pub(crate) fn begin(context: Context, seq: SeqId, slot: Slot) {
    let prompt = Prompt { slot, ..Prompt::default() };
    with_server(|server| _ = server.prompts.insert((address(context), seq), prompt));
}

/// A batch has been decoded, and not reported yet.
pub(crate) fn follow(context: Context, batch: &BatchSummary, manager: &mut CacheManager) {
    with_server(|server| {
        let is_proven = server.offset.is_some();
        for (seq, prompt) in server.prompts_of(context) {
            // An image may take several batches before the server counts any.
            if mem::take(&mut prompt.is_due) && prompt.had_output && !is_proven {
                say_uncounted();
            }
            if let Some((tokens, outputs)) = batch.part_of(seq) {
                prompt.sent += tokens as u64;
                prompt.had_output = outputs > 0;
                prompt.add(manager.unreported(seq));
            }
        }
    });
}

/// The output of the latest batch was deferred, and has been computed now.
pub(crate) fn follow_output(context: Context, manager: &mut CacheManager) {
    with_server(|server| {
        for (seq, prompt) in server.prompts_of(context) {
            prompt.add(manager.unreported(seq));
        }
    });
}

/// A context is freed, and its slots go with it.
pub(crate) fn forget(context: Context) {
    with_server(|server| server.prompts.retain(|(owner, _), _| *owner != address(context)));
}

/// This thread has read ggml's clock.
pub fn reads_clock(micros: i64) {
    READINGS.set((READINGS.get().0, micros.unsigned_abs()));
    if IS_DUE.get() {
        contain(|| with_server(Server::correct));
    }
}

impl Server {
    fn prompts_of(&mut self, context: Context) -> impl Iterator<Item = (SeqId, &mut Prompt)> {
        let own = self.prompts.iter_mut().filter(move |((owner, _), _)| *owner == address(context));
        own.map(|((_, seq), prompt)| (*seq, prompt))
    }

    fn correct(&mut self) {
        for prompt in self.prompts.values_mut().filter(|prompt| prompt.is_due) {
            self.offset = self.offset.or_else(|| prompt.prove_offset());
            let Some(offset) = self.offset else { continue };
            let counts = (prompt.slot.tokens + offset) as *mut Counts;
            // SAFETY: slots stay where they are for as long as their context lives, and each has its
            // counts at that offset. We write when the server has just done so on this thread.
            unsafe {
                // They differ until it has counted, and for good if the request was cancelled.
                if counts.read() == prompt.counts() {
                    prompt.moved = prompt.cached();
                    prompt.is_due = false;
                    counts.write(prompt.counts());
                }
            }
        }
    }
}

impl Prompt {
    /// Steps of generation add nothing.
    fn add(&mut self, stats: RequestStats) {
        self.reused += (stats.restored + stats.shifted) as u64;
        self.computed += stats.computed as u64;
        self.is_due |= stats.tokens() > 0;
    }

    /// Deferred tokens are neither reused nor computed yet, and shifted ones may be both. A
    /// checkpoint may also bring rows that the server counts as kept.
    fn cached(&self) -> u64 {
        self.reused.min(self.sent.saturating_sub(self.computed))
    }

    /// What the slot holds once the server has counted all that it has sent.
    fn counts(&self) -> Counts {
        [self.slot.kept + self.moved, self.sent - self.moved]
    }

    /// Finds the words that have this prompt's counts, and has the server say what they mean.
    fn prove_offset(&self) -> Option<usize> {
        let words = words_at(self.slot.tokens).ok()?;
        let candidate = Candidate::find(&words, self.counts(), &self.slot.began)?;
        // SAFETY: it is a copy of what has all signs of that struct, with other counts and times.
        let json = unsafe { private::slot_stats_as_json(&candidate.sample(&words)) }?;
        slot_stats::shows_sample(&json).then_some(candidate.start * size_of::<u64>())
    }
}

/// We do not know where the slot ends, so the kernel copies them, and fails if they are not mapped.
fn words_at(address: usize) -> io::Result<[u64; SEARCHED_WORDS]> {
    let mut words = [0; SEARCHED_WORDS];
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the kernel checks the addresses, and a new pipe has room for a page.
    unsafe { libc::syscall(libc::SYS_write, writer.as_raw_fd(), address, size_of_val(&words)) };
    drop(writer);
    reader.read_exact(bytemuck::cast_slice_mut(&mut words)).map(|()| words)
}

fn say_uncounted() {
    static SAY: Once = Once::new();
    SAY.call_once(|| {
        log::info!("this server's slots are not as we know them, so {UNCOUNTED_HITS}")
    });
}

fn address(context: Context) -> usize {
    context.as_ptr().addr()
}
