//! A key for what a graph computes.
//!
//! Flags and metadata overrides change rows without changing the model's files: a RoPE base, an
//! epsilon, the number of experts. They all end up in the graph. What only says *how* rows are
//! computed or where they lie is left out, so that `-c`, `-np`, unified KV and flash attention do
//! not matter. Adapters are off meanwhile, since they come and go, and have marks of their own.

use std::collections::HashSet;
use std::iter;

use kvkeep_compat::names;
use kvkeep_engine::{Key, KeyBuilder};

use super::GraphInfo;
use crate::api::{Graph, Tensor, TensorId};

/// Operations that only move or relabel elements.
const MOVES: [&str; 9] =
    ["NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "PAD", "SET_ROWS"];

pub fn of(graph: Graph<'_>, info: &GraphInfo) -> Key {
    let planes = info.all_planes().map(|plane| plane.tensor);
    let memory = HashSet::from_iter(planes.chain(info.recurrent.iter().copied()));
    let keeps_state = |node: &Tensor<'_>| {
        let owner = node.owner().id();
        is_in(&memory, *node) && (info.recurrent.contains(&owner) || node.writes_rows_of(owner))
    };
    let nodes = without_outputs(graph, keeps_state);
    let mut nodes = Vec::from_iter(nodes.into_iter().filter_map(|node| of_node(node, &memory)));
    // Back ends reorder nodes.
    nodes.sort_unstable();
    let mut key = KeyBuilder::new("graph");
    nodes.iter().fold(&mut key, |key, node| key.bytes(node.0)).finish()
}

/// A probe wants no output, so the nodes behind the last attention are empty. Samplers that run in
/// the graph pad that emptiness, and are left out with it.
fn without_outputs(graph: Graph<'_>, keeps_state: impl Fn(&Tensor<'_>) -> bool) -> Vec<Tensor<'_>> {
    let mut nodes = Vec::from_iter(graph.nodes());
    let last_write = nodes.iter().rposition(keeps_state);
    let mut outputs = HashSet::new();
    for node in nodes.split_off(last_write.unwrap_or(nodes.len())) {
        if node.extents().contains(&0) || node.sources().any(|s| outputs.contains(&s.id())) {
            outputs.insert(node.id());
        } else {
            nodes.push(node);
        }
    }
    nodes
}

/// Unfused attention multiplies by rearranged keys and values.
fn is_from(memory: &HashSet<TensorId>, tensor: Tensor<'_>) -> bool {
    let moved_from = |tensor: &Tensor<'_>| MOVES.contains(&tensor.operation());
    let mut chain = iter::successors(Some(tensor), |t| t.source(0).filter(|_| moved_from(t)));
    chain.any(|tensor| is_in(memory, tensor))
}

fn is_in(memory: &HashSet<TensorId>, tensor: Tensor<'_>) -> bool {
    memory.contains(&tensor.owner().id()) && !names::is_renamed(tensor.owner().name())
}

fn of_node(node: Tensor<'_>, memory: &HashSet<TensorId>) -> Option<Key> {
    let operation = node.operation();
    let elements = node.extents().iter().product::<usize>();
    let mut key = KeyBuilder::new("node");
    let parameters = if let Some(parameters) = attention_parameters(node) {
        key.bytes("attention");
        parameters
    } else if MOVES.contains(&operation) || node.sources().any(|source| is_from(memory, source)) {
        return None;
    } else {
        key.bytes(operation).number(elements as i64);
        // A product's parameters only choose its precision.
        if operation.starts_with("MUL_MAT") { &[] } else { node.parameters() }
    };
    for &parameter in parameters {
        key.number(parameter.into());
    }
    if operation == "MUL_MAT" {
        // This is all that shows of the size of a Hadamard rotation.
        key.number(node.source(0)?.extents()[0] as i64);
    }
    if let Some(factors) = temperature(node) {
        key.bytes(factors);
    }
    // Weights tell layers apart, and long RoPE factors from short ones.
    for name in node.sources().map(Tensor::name).filter(|name| names::is_weight(name)) {
        key.bytes(name);
    }
    Some(key.finish())
}

/// An attention's scale, its ALiBi bias and, when fused, its soft cap.
pub fn attention_parameters(node: Tensor<'_>) -> Option<&[i32]> {
    node.attention_mask().map(|_| &node.parameters()[..3])
}

/// An attention temperature is worked out by the host, and is in no parameter.
pub fn temperature(node: Tensor<'_>) -> Option<&[u8]> {
    (node.operation() == "MUL").then_some(())?;
    node.source(1)?.input().map(|(_, factors)| factors)
}
