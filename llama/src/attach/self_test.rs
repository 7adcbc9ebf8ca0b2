//! Saves a prompt, restores it elsewhere, and demands the logits that it had where it was computed.
//!
//! The controls restore another prompt's rows or checkpoint. They show how far off wrong ones are
//! on this model, so the test needs no tolerance of its own.

use kvkeep_engine::relative_error;

use super::Error;
use super::probe::{Probe, examining};
use super::sample::{Memory, Sample};
use crate::api::{Entry, Graph, Position, Tensor, TensorId};
use crate::call_trace::Purpose;

const PROMPT_TOKENS: usize = 16;
/// Attention sums in the same order over cells that lie a multiple of this apart.
const TILE_CELLS: usize = 256;
/// The most that a restore may be off, as a share of how far a control is.
const MOST_ERROR: f64 = 0.5;

/// `Ok`, or what went wrong.
pub(super) type Verdict = Result<(), String>;

/// It empties the probe's sequence. An error means that the test could not be run.
pub(super) fn run(probe: &Probe, memory: Memory<'_>) -> Result<Verdict, Error> {
    let right = sample(probe, memory, 1)?;
    let expected = next_logits(probe, &right)?;
    // It takes the same cells, so the right rows are nowhere but in our hands.
    let wrong = sample(probe, memory, 2)?;
    probe.clear();

    let another = probe.another();
    let target = another.as_ref().unwrap_or(probe);
    if another.is_some() {
        fill_neighbour(probe);
    }
    let neighbour = || another.is_some().then(|| probe.context.state_of(probe.seq));
    let mut has_harmed = false;
    let mut error_of = |rows: &Sample, state: &Sample| {
        target.clear();
        // A decode may use the free parts of pooled rows as scratch, also those of a neighbour.
        let before = neighbour();
        restore(target, memory, rows, state)?;
        has_harmed |= neighbour() != before;
        Ok::<_, Error>(relative_error(&next_logits(target, &right)?, &expected))
    };
    let error = error_of(&right, &right)?;
    let mut controls = Vec::new();
    if !right.rows.is_empty() {
        controls.push(("rows", error_of(&wrong, &right)?));
    }
    if !right.state.is_empty() {
        controls.push(("checkpoint", error_of(&right, &wrong)?));
    }
    probe.clear();
    if let Some(another) = &another {
        probe.computed.set(probe.computed.get() + another.computed.get());
    }

    let is_distinct = |control: f64| error < MOST_ERROR * control;
    Ok(match controls.into_iter().find(|(_, control)| !is_distinct(*control)) {
        _ if has_harmed => Err("a restore changes another sequence".into()),
        Some((part, control)) => Err(format!(
            "a restore is off by {error:.1e}, and by {control:.1e} with another prompt's {part}"
        )),
        None => Ok(()),
    })
}

fn sample(probe: &Probe, memory: Memory<'_>, seed: usize) -> Result<Sample, Error> {
    // A window's cells only differ from the paged ones once its ring has wrapped.
    let ring = memory.info.window.first().map_or(0, |plane| plane.streams.cells);
    let filler = if ring + 2 * PROMPT_TOKENS <= memory.info.streams.cells { ring } else { 0 };
    probe.clear();
    probe.fill(filler)?;
    let start = Position::of_row(filler);
    let mut tokens = probe.prompt(seed, PROMPT_TOKENS);
    let mut cells = probe.compute(start, &tokens)?;
    if probe.context.keeps_past_states() {
        // A checkpoint behind a rejected draft has to be that of the token before it.
        let last = Position::of_row(filler + tokens.len() - 1);
        probe.context.remove_from(probe.seq, last);
        if probe.context.next_position(probe.seq) == last {
            tokens.pop();
            cells.pop();
        }
    }
    Sample::of(probe, memory, start, tokens, &cells)
}

/// Gives a sequence the cells that the samples had, if there is room.
fn fill_neighbour(probe: &Probe) {
    let window = probe.context.window_tokens().unwrap_or(TILE_CELLS);
    let room = probe.context.cells().saturating_sub(probe.tokens_in_context() + 2 * PROMPT_TOKENS);
    // Without it, the rest of the test still holds.
    let _ = probe.fill(TILE_CELLS.min(window).min(room));
}

/// Restores one sample's rows, and the checkpoint of the same or another.
fn restore(probe: &Probe, memory: Memory<'_>, rows: &Sample, state: &Sample) -> Result<(), Error> {
    if !rows.rows.is_empty() {
        let cells = probe.reserve(memory.direct, rows.start, &rows.tokens)?;
        let scattered = memory.cache.scatter(&cells, &rows.rows, 0);
        scattered.map_err(|error| format!("the self-test cannot restore rows: {error}"))?;
    }
    if let Some(unpaged) = memory.unpaged {
        unpaged.write(probe.seq, &state.state).ok_or("the self-test cannot load a checkpoint")?;
    }
    Ok(())
}

/// Computes a fixed token behind a sample's. Logits that the model has ruled out count as 0.
fn next_logits(probe: &Probe, sample: &Sample) -> Result<Vec<f32>, Error> {
    let context = probe.context;
    let position = Position(sample.start.0 + sample.tokens.len() as i32);
    let entry = Entry { output: true, ..Entry::new(probe.seq, position, probe.words(3, 1)[0]) };
    let words = context.words() as usize;
    let find = move |graph: Graph<'_>| logits_before_samplers(graph, words);
    let (trace, found) = examining(probe.trace(Purpose::Test), find);
    probe.decode(&[entry], trace)?;
    context.synchronize();
    let logits = match found.take().flatten() {
        // SAFETY: the context keeps its last graph, with the values of its outputs.
        Some(tensor) => unsafe { tensor.floats() },
        None => context.logits(-1).ok_or("the self-test gets no logits")?,
    };
    Ok(logits.into_iter().map(|logit| if logit < -1e30 { 0.0 } else { logit }).collect())
}

/// The logits of a graph that goes on to sample, since llama.cpp then keeps only what the samplers
/// have left. Those have not drawn their numbers, and get zeros.
fn logits_before_samplers(graph: Graph<'_>, words: usize) -> Option<TensorId> {
    let is_logits = |node: &Tensor<'_>| node.is_output() && node.extents() == [words, 1, 1, 1];
    let mut nodes = graph.nodes().skip_while(|node| !is_logits(node));
    let logits = nodes.next()?;
    let samplers = Vec::from_iter(nodes);
    for source in samplers.iter().flat_map(|node| node.sources()) {
        source.zero_input();
    }
    (!samplers.is_empty()).then(|| logits.id())
}
