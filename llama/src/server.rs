//! Learns from llama-server's own calls whether a request has `cache_prompt` on, and its prompt.
//!
//! The server validates a task when it gives it a slot. To begin its prompt, it compares the slot's
//! tokens with the task's, but only if caching is on. It then keeps the first of them, and removes
//! the others from the slot's sequence in each of its contexts. All that is on one thread.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Arc;

use kvkeep_compat::layouts::ServerTokens;
use kvkeep_compat::private_symbol;
use kvkeep_compat::programs::{CommandLine, REQUEST_SYMBOLS, UNCOUNTED_HITS};
use kvkeep_engine::Token;
use parking_lot::Once;

use crate::api::{Context, SeqId};
use crate::counts::{self, Slot};
use crate::sys::{is_linked_statically, routing};

/// Whether a request's rows may leave its sequence, and come from elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Privacy {
    Cached,
    Private,
}

/// A prompt that is beginning.
#[derive(Clone)]
pub(crate) struct Beginning {
    pub privacy: Privacy,
    /// Its tokens up to the first medium, as a hint. A private prompt has none.
    pub text: Arc<[Token]>,
}

#[derive(Default)]
struct Calls {
    /// The addresses of the lists of tokens that were compared since a task was launched or begun.
    compared: Vec<usize>,
    /// The address and the text of the last list that they were compared with.
    prompt: (usize, Arc<[Token]>),
    /// With its sequence, once a removal has named that.
    beginning: Option<(Beginning, Option<SeqId>)>,
    /// Its slot, until then.
    slot: Option<Slot>,
}

/// Other threads compare too, and never begin a prompt.
const MAX_COMPARED: usize = 16;

thread_local! {
    static CALLS: RefCell<Calls> = RefCell::default();
}

fn with_calls<T>(work: impl FnOnce(&mut Calls) -> T) -> Option<T> {
    CALLS.try_with(|calls| work(&mut calls.borrow_mut())).ok()
}

/// The server gives a task a slot. What it has compared so far was to choose that slot.
pub fn launches_task() {
    with_calls(|calls| *calls = Calls::default());
}

/// It compares the list of tokens at this address with another, whose text is only read if it is new.
pub fn compares(tokens: usize, other: usize, text: impl FnOnce() -> Arc<[Token]>) {
    let text = (with_calls(|calls| calls.prompt.0 != other) == Some(true)).then(text);
    with_calls(|Calls { compared, prompt, .. }| {
        if let Some(text) = text {
            *prompt = (other, text);
        }
        compared.drain(..(compared.len() + 1).saturating_sub(MAX_COMPARED));
        compared.push(tokens);
    });
}

/// The text of a list, or none unless it has a vector of just its length where that is expected.
///
/// # Safety
///
/// It is a live `server_tokens` with `len` tokens.
pub unsafe fn text_of(list: *const c_void, len: usize) -> Arc<[Token]> {
    // SAFETY: it has a map and a vector in any layout, and words that fit so well are that vector.
    let tokens = unsafe { (*list.cast::<ServerTokens>()).tokens.elements_within(len..=len) };
    tokens.and_then(|it| it.split(|token| *token < 0).next()).unwrap_or_default().into()
}

/// It cuts such a list. Without a comparison, a prompt keeps nothing, and a rejected draft some.
pub fn keeps_first(tokens: usize, count: usize) {
    with_calls(|calls| {
        let Calls { compared, prompt: (_, text), .. } = std::mem::take(calls);
        let private = || Beginning { privacy: Privacy::Private, text: Arc::default() };
        let beginning = match compared.contains(&tokens) {
            true => Some(Beginning { privacy: Privacy::Cached, text }),
            false => (count == 0).then(private),
        };
        calls.beginning = beginning.map(|it| (it, None));
        calls.slot = Some(Slot::cut_to(tokens, count)).filter(|_| calls.beginning.is_some());
    });
}

/// It removes rows of a sequence. If that begins a prompt there, this says which.
pub(crate) fn removes_from(context: Context, seq: SeqId) -> Option<Beginning> {
    with_calls(|Calls { beginning, slot, .. }| {
        // The first context is the one that answers, and any other drafts for it.
        if let Some(slot) = slot.take() {
            counts::begin(context, seq, slot);
        }
        beginning.take_if(|(_, named)| *named.get_or_insert(seq) != seq);
        beginning.as_ref().map(|(beginning, _)| beginning.clone())
    })?
}

/// What a sequence is until a prompt begins in it. An error says why nothing may be cached.
pub(crate) fn default_privacy() -> Result<Privacy, &'static str> {
    if shows_requests() {
        return Ok(Privacy::Private);
    }
    match CommandLine::own().turns_caching_off(|name| std::env::var_os(name)) {
        true => Err("the program was told not to cache prompts"),
        false => Ok(Privacy::Cached),
    }
}

/// Tells the user of a server once that its requests cannot be seen.
pub(crate) fn say_requests_are_hidden() {
    static SAY: Once = Once::new();
    // It may have been started by a link of another name.
    let file = std::env::current_exe().unwrap_or_default().into();
    let by_file = CommandLine([file].into_iter().chain(std::env::args_os().skip(1)).collect());
    if CommandLine::own().is_server() || by_file.is_server() {
        SAY.call_once(|| {
            log::info!(
                "this server does not show us single requests, so {UNCOUNTED_HITS}, and \
                 requests with \"cache_prompt\": false are cached too; only --no-cache-prompt \
                 turns the cache off"
            );
        });
    }
}

fn shows_requests() -> bool {
    if !is_linked_statically() {
        return REQUEST_SYMBOLS.into_iter().all(routing::reaches_us);
    }
    let linked = [
        crate::symbol!(private_symbol!(validate)),
        crate::symbol!(private_symbol!(get_common_prefix)),
        crate::symbol!(private_symbol!(keep_first)),
    ];
    linked.iter().all(|symbol| symbol.address().is_some())
}
