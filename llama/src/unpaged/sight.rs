//! Checks that each sequence of a batch really sees its whole window.
//!
//! llama.cpp first tries whether a batch's micro-batches fit, and does not take back all of that:
//! where a ring's cells are out of order, the trial drops rows that the first micro-batch still
//! needs. What is computed then is wrong, and must not outlive the request. Since it is a
//! sequence's oldest rows that go, its first token shows the loss, in its line of the mask.

use super::Window;
use crate::api::{Batch, Graph, Position, Tensor, TensorId};
use crate::attach::{attention_mask, masked_value};
use crate::watch::is_cache_write;

/// The first tokens of a batch's sequences.
#[derive(Default)]
pub struct Sight {
    /// Each one's position, and the number of rows that it has to see.
    needs: Vec<(Position, usize)>,
    /// The positions of those that saw fewer.
    impaired: Vec<Position>,
}

impl Sight {
    pub(super) fn of(batch: &Batch, window: &Window) -> Self {
        let need = |indices: Vec<usize>| {
            let position = batch.entries[*indices.first()?].position;
            let row = usize::try_from(position.0).ok()?;
            Some((position, row + 1 - window.first_seen_by(row)))
        };
        let needs = batch.by_sequence().into_values().filter_map(need).collect();
        Self { needs, impaired: Vec::new() }
    }

    /// Whether a sequence that went on at this position lacked rows.
    pub fn is_impaired_at(&self, position: Position) -> bool {
        self.impaired.contains(&position)
    }

    /// Looks at one of the batch's graphs, in a context whose window is among `unpaged`.
    pub fn check(&mut self, graph: Graph<'_>, unpaged: &[TensorId]) -> Option<()> {
        self.needs.first()?;
        let writes_window = |node: &Tensor<'_>| {
            is_cache_write(*node, "cache_") && unpaged.contains(&node.owner().id())
        };
        let mask = graph.nodes().skip_while(|node| !writes_window(node)).find_map(attention_mask);
        let (mask, lines) = graph.input(mask?)?;
        let rope = graph.nodes().find(|node| node.operation() == "ROPE")?;
        let (_, positions) = graph.input(rope.source(1)?)?;

        let (masked, [_, line_bytes, _, stream_bytes]) = (masked_value(mask)?, mask.strides());
        let (tokens, streams) = (rope.extents()[2], mask.extents()[3]);
        let per_stream = tokens.checked_div(streams).filter(|count| *count > 0)?;
        for (token, position) in positions.as_chunks().0.iter().take(tokens).enumerate() {
            let position = Position(i32::from_ne_bytes(*position));
            if let Some(&(_, need)) = self.needs.iter().find(|(at, _)| *at == position) {
                let start = token / per_stream * stream_bytes + token % per_stream * line_bytes;
                let line = lines.get(start..start + line_bytes)?.chunks_exact(masked.len());
                if line.filter(|value| *value != masked).count() < need {
                    self.impaired.push(position);
                }
            }
        }
        Some(())
    }
}
