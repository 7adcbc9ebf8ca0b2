//! Where a sequence stops for a checkpoint.

use kvkeep_engine::{CheckpointChain, Role};

use super::messages::{Chat, Header};
use crate::batch::SeqId;
use crate::cache::Cache;
use crate::host::Host;
use crate::sequence::{PROMPT_TAIL, Transcript};
use crate::sharing::MIN_SHARED_ROWS;

/// What is known of the rows that lie ahead of a sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckpointHints {
    /// The last row at which it may stop.
    pub last: usize,
    /// Where it leaves all prompts that were seen before.
    pub branch: Option<usize>,
    /// Where its prompt's checkpoint belongs.
    pub prompt: Option<usize>,
    pub messages: Messages,
}

/// The user's messages that get a checkpoint before them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Messages {
    /// Before it lie the system prompt and the tools, which other conversations share.
    first: Option<Message>,
    latest: Option<Message>,
}

#[derive(Clone, Copy, Debug)]
struct Message {
    /// The rows of its header.
    start: usize,
    end: usize,
    /// Whether it is found again without a checkpoint at its very start.
    is_special: bool,
}

impl Messages {
    /// Those of a transcript. `batch_start` is the latest of them at which the host has begun a batch.
    ///
    /// llama-server does so for the first message and for the latest. That hint spares a long
    /// history a stop in each of its batches, where any message might be the latest.
    pub fn of(
        cache: &mut Cache<'_>,
        seq: SeqId,
        transcript: &Transcript,
        batch_start: Option<usize>,
    ) -> Self {
        let Some(chat) = Chat::of(cache.host, &transcript.prefix, &cache.sequence(seq).state.chain)
        else {
            return Self::default();
        };
        let hinted = batch_start.and_then(|row| chat.user_message_at(row));
        let first =
            chat.user_messages().next().into_iter().chain(hinted.clone()).min_by_key(|it| it.start);
        let latest =
            hinted.or_else(|| first.as_ref().and_then(|_| chat.user_messages().next_back()));
        let message =
            |Header { start, end }| Message { start, end, is_special: chat.is_special(start) };
        Self { first: first.map(message), latest: latest.map(message) }
    }
}

/// Whether a user's message begins at a row of a transcript.
pub fn begins_message(host: &dyn Host, transcript: &Transcript, row: usize) -> bool {
    let chat = Chat::of(host, &transcript.prefix, &CheckpointChain::default());
    chat.is_some_and(|chat| chat.user_message_at(row).is_some())
}

impl CheckpointHints {
    /// For a prompt whose checkpoint belongs at its very end.
    pub fn to_prompt_end(end: usize) -> Self {
        Self { last: end, prompt: Some(end), ..Self::default() }
    }
}

/// The row and the role of a sequence's next checkpoint along a transcript, or else along its
/// own. It may be due right here.
pub fn next(
    cache: &mut Cache<'_>,
    seq: SeqId,
    transcript: Option<&Transcript>,
    hints: CheckpointHints,
) -> Option<(usize, Role)> {
    let spacing = cache.layout.state.as_ref()?.spacing;
    (cache.is_exact(seq) && !cache.sequence(seq).is_private).then_some(())?;
    let sequence = &*cache.sequence(seq);
    let transcript = transcript.unwrap_or(&sequence.transcript);
    let here = sequence.len();
    let chain = &sequence.state.chain;

    let periodic = (spacing.next_periodic(chain), Role::Lasting);
    let branch = hints.branch.filter(|at| *at >= here).and_then(|at| spacing.for_branch(chain, at));
    let has_one_near =
        |at| chain.last().is_some_and(|(has, role)| role != Role::Idle && has + PROMPT_TAIL >= at);
    let prompt = hints.prompt.filter(|at| !has_one_near(*at));
    let prompt = prompt.map(|at| (at, spacing.role_of_prompt(chain, at.max(here))));
    let before = |message: Option<Message>, role| {
        let Message { start, end, is_special } = message?;
        let is_new =
            here <= end && chain.last().is_none_or(|(at, role)| at < start || role == Role::Idle);
        (is_new && (!is_special || spacing.is_worthwhile(chain, start, role)))
            .then_some((start, role))
    };
    let system = before(hints.messages.first, Role::Lasting);
    let message = before(hints.messages.latest, Role::Prompt);
    let stops = [Some(periodic), system, branch, prompt, message].into_iter().flatten();
    let stops = stops.filter_map(|(at, role)| Some((transcript.stop_from(at.max(here))?, role)));
    stops.filter(|(at, _)| (spacing.first..=hints.last).contains(at)).min_by_key(|(at, _)| *at)
}

/// Takes the checkpoints that are due where a sequence is.
pub fn checkpoint_here(cache: &mut Cache<'_>, seq: SeqId, hints: CheckpointHints) {
    while let Some((_, role)) = next(cache, seq, None, hints) {
        cache.checkpoint(seq, role);
    }
}

/// Takes a checkpoint of the sequence that is furthest along a transcript, if `seq` is about to pass it.
pub fn checkpoint_neighbour(cache: &mut Cache<'_>, seq: SeqId, transcript: &Transcript) {
    let least = cache.sequence(seq).len() + MIN_SHARED_ROWS;
    let ahead = cache
        .those(|_, it| it.len() >= least && it.prefix().shared_len(&transcript.prefix) == it.len());
    if let Some(neighbour) = ahead.into_iter().max_by_key(|seq| cache.sequences[seq].len()) {
        cache.checkpoint_idle(neighbour);
    }
}
