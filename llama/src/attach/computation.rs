//! Reads what a context computes from the graph of a probe far into a prompt.

use kvkeep_engine::Key;
use kvkeep_engine::kernels::Cell;

use super::probe::{PROBE_START, PROBE_TOKENS, Probe};
use super::rope::{self, Ropes};
use super::{Error, GraphInfo, hyperparameters, signature};
use crate::api::{Graph, Position, Tensor};
use crate::call_trace::Purpose;

/// The tokens that follow the first ones, so that kernels meet whole tiles and a remainder.
const MORE_TOKENS: usize = 35;

pub struct Computation {
    pub signature: Key,
    pub hyperparameters: Key,
    /// Whether RoPE scales keys as it turns them, as YaRN does. A context shift turns every key of
    /// every sequence, if only by nothing, and so scales them all once more.
    pub shift_scales_keys: bool,
    /// How keys depend on their position, or why that is more than a turn.
    pub ropes: Result<Ropes, String>,
}

impl Computation {
    /// Refuses a context that does more than predict tokens. It leaves some cells in the probe's
    /// sequence, and also returns those by position.
    pub(super) fn of(probe: &Probe, info: &GraphInfo) -> Result<(Self, Vec<Cell>), Error> {
        let context = probe.context;
        let moves_cells = context.ask_for_own_defrag();
        let tensors = info.clone();
        let read = move |graph: Graph<'_>| Self {
            signature: signature::of(graph, &tensors),
            hyperparameters: hyperparameters::of(graph),
            shift_scales_keys: graph.nodes().any(is_scaling_rope),
            ropes: rope::of(graph, &tensors),
        };
        // A memory that is not understood may have no place for a far position.
        let start = if info.is_opaque { Position::FIRST } else { PROBE_START };
        let (computation, first) = probe.examine(start, &[0; PROBE_TOKENS], read)?;
        let next = context.next_position(probe.seq);
        let more = match probe.dry_run(next, &[0; MORE_TOKENS], probe.trace(Purpose::DryRun)) {
            Err(error) if error.is_full() => Default::default(),
            outcome => outcome?,
        };
        if first.has_eval_callback || more.has_eval_callback {
            return Err("the program inspects graphs as they run".into());
        }
        let has_one_stream = !info.planes.is_empty() && info.streams.count == 1;
        if moves_cells && has_one_stream && !first.stopped_defrag {
            return Err("this llama.cpp moves cells by itself, out of our sight".into());
        }
        if first.has_other_results() {
            return Err("the context computes embeddings or hidden states".into());
        }
        if !first.has_same_cells() || !more.has_same_cells() {
            return Err("the parts of its memory have chosen different cells".into());
        }
        context.synchronize();
        let cells = first.placed.iter().chain(&more.placed).map(|(_, cell)| *cell);
        Ok((computation, cells.collect()))
    }
}

fn is_scaling_rope(node: Tensor<'_>) -> bool {
    let float = |index: usize| f32::from_bits(node.parameters()[index].cast_unsigned());
    let extrapolation = float(7);
    let magnitude = float(8);
    node.operation() == "ROPE" && (extrapolation != 0.0 || magnitude != 1.0)
}
