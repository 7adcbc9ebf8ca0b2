//! A key for what a graph computes.
//!
//! Flags and metadata overrides change rows without changing the model's files: a RoPE base, an
//! epsilon, the number of experts. They all end up in the graph. What only says *how* rows are
//! computed or where they lie is left out, so that `-c`, `-np`, unified KV and flash attention do
//! not matter.

use kvkeep_engine::{Key, KeyBuilder};

use crate::api::{Graph, Tensor};

/// Operations that only move or relabel elements.
const MOVES: [&str; 9] =
    ["NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "PAD", "SET_ROWS"];

pub fn of(graph: Graph<'_>) -> Key {
    // Back ends reorder nodes.
    let mut nodes: Vec<Key> = graph.nodes().filter_map(of_node).collect();
    nodes.sort_unstable();
    let mut key = KeyBuilder::new("graph");
    nodes.iter().fold(&mut key, |key, node| key.bytes(node.0)).finish()
}

/// The mask of a node that is an attention's softmax, fused or not.
pub fn attention_mask(node: Tensor<'_>) -> Option<Tensor<'_>> {
    match node.operation() {
        "FLASH_ATTN_EXT" => node.source(3),
        "SOFT_MAX" => node.source(1),
        _ => None,
    }
}

fn of_node(node: Tensor<'_>) -> Option<Key> {
    let (operation, elements) = (node.operation(), node.extents().iter().product::<usize>());
    let reads_cache = |source: Tensor<'_>| {
        [source, source.owner()].iter().any(|tensor| tensor.name().contains("cache_"))
    };
    let mut key = KeyBuilder::new("node");
    let parameters = if attention_mask(node).is_some() {
        // Its scale, its ALiBi bias and, when fused, its soft cap.
        key.bytes("attention");
        &node.parameters()[..3]
    } else if elements == 0 || MOVES.contains(&operation) || node.sources().any(reads_cache) {
        // Without outputs, all that follows the last attention is empty.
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
    // Weights tell layers apart, and long RoPE factors from short ones.
    for source in node.sources() {
        let name = source.original_name().unwrap_or(source.name());
        if name.ends_with(".weight") || name.ends_with(".bias") {
            key.bytes(name);
        }
    }
    Some(key.finish())
}
