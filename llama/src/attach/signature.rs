//! A key for what a graph computes.
//!
//! Flags and metadata overrides change rows without changing the model's files: a RoPE base, an
//! epsilon, the number of experts. They all end up in the graph. What only says *how* rows are
//! computed or where they lie is left out, so that `-c`, `-np`, unified KV and flash attention do
//! not matter. So is what adapters add, since they come and go, and have marks of their own.

use std::collections::HashSet;
use std::iter;

use kvkeep_engine::{Key, KeyBuilder};

use crate::api::{Graph, Tensor};
use crate::watch::is_cache_write;

/// Operations that only move or relabel elements.
const MOVES: [&str; 9] =
    ["NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "PAD", "SET_ROWS"];

pub fn of(graph: Graph<'_>) -> Key {
    let mut nodes: Vec<Key> =
        without_outputs(graph).into_iter().filter_map(|node| of_node(graph, node)).collect();
    // Back ends reorder nodes.
    nodes.sort_unstable();
    let mut key = KeyBuilder::new("graph");
    nodes.iter().fold(&mut key, |key, node| key.bytes(node.0)).finish()
}

/// A probe wants no output, so the nodes behind the last attention are empty. Samplers that run in
/// the graph pad that emptiness, and are left out with it.
fn without_outputs(graph: Graph<'_>) -> Vec<Tensor<'_>> {
    let mut nodes = Vec::from_iter(graph.nodes());
    let last_write = nodes.iter().rposition(|node| is_cache_write(*node, "cache_"));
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

/// The mask of a node that is an attention's softmax, fused or not.
pub fn attention_mask(node: Tensor<'_>) -> Option<Tensor<'_>> {
    match node.operation() {
        "FLASH_ATTN_EXT" => node.source(3),
        "SOFT_MAX" => node.source(1),
        _ => None,
    }
}

/// Unfused attention multiplies by rearranged keys and values.
fn is_from_cache(tensor: Tensor<'_>) -> bool {
    let moved_from = |tensor: &Tensor<'_>| MOVES.contains(&tensor.operation());
    let mut chain = iter::successors(Some(tensor), |t| t.source(0).filter(|_| moved_from(t)));
    chain.any(|tensor| tensor.name().contains("cache_"))
}

/// Whether a node is only there for a LoRA adapter or a control vector.
fn is_adapters<'a>(graph: Graph<'a>, node: Tensor<'a>) -> bool {
    let name = |tensor: Tensor<'a>| tensor.original_name().unwrap_or(tensor.name());
    let uses_lora = |node: Tensor<'a>| {
        node.sources().map(name).any(|name| name.ends_with(".lora_a") || name.ends_with(".lora_b"))
    };
    let scales_lora =
        |node: Tensor<'a>| node.operation() == "SCALE" && node.sources().any(uses_lora);
    // A control vector's directions are the only constants that have no name of their own.
    let is_direction = |tensor: Tensor<'a>| {
        tensor.operation() == "NONE"
            && (name(tensor).is_empty() || name(tensor).starts_with("leaf_"))
            && graph.input(tensor).is_none()
    };
    match node.operation() {
        "ADD" => node.source(1).is_some_and(|added| scales_lora(added) || is_direction(added)),
        _ => uses_lora(node) || scales_lora(node),
    }
}

fn of_node<'a>(graph: Graph<'a>, node: Tensor<'a>) -> Option<Key> {
    let (operation, elements) = (node.operation(), node.extents().iter().product::<usize>());
    let mut key = KeyBuilder::new("node");
    let parameters = if attention_mask(node).is_some() {
        // Its scale, its ALiBi bias and, when fused, its soft cap.
        key.bytes("attention");
        &node.parameters()[..3]
    } else if MOVES.contains(&operation)
        || node.sources().any(is_from_cache)
        || is_adapters(graph, node)
    {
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
    if operation == "MUL"
        && let Some((_, factors)) = graph.input(node.source(1)?)
    {
        // An attention temperature is worked out by the host, and is in no parameter.
        key.bytes(factors);
    }
    // Weights tell layers apart, and long RoPE factors from short ones.
    for source in node.sources() {
        let name = source.original_name().unwrap_or(source.name());
        if name.ends_with(".weight") || name.ends_with(".bias") {
            key.bytes(name);
        }
    }
    Some(key.finish())
}
