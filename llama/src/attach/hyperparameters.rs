//! A key for the settings that only a graph shows, which is the same for every build of llama.cpp.
//!
//! Builds arrange their graphs differently, so this takes the values that users can set, each once,
//! and nothing of the graph's shape.

use std::collections::BTreeSet;

use kvkeep_compat::names;
use kvkeep_engine::{Key, KeyBuilder};

use super::rope::is_hadamard;
use super::signature::{attention_parameters, temperature};
use crate::api::{Graph, Tensor};

pub fn of(graph: Graph<'_>) -> Key {
    let mut key = KeyBuilder::new("hyperparameters");
    // Builds embed tokens in different ways, and later norms may have an epsilon that they work out.
    let mut layers = graph.nodes().skip_while(|it| !matches!(it.operation(), "NORM" | "RMS_NORM"));
    key.number(layers.next().map_or(0, |norm| norm.parameters()[0].into()));
    let values = BTreeSet::from_iter(layers.filter_map(of_node));
    values.iter().fold(&mut key, |key, value| key.bytes(value.0)).finish()
}

fn of_node(node: Tensor<'_>) -> Option<Key> {
    let mut key = KeyBuilder::new(node.operation());
    if let Some(parameters) = attention_parameters(node) {
        return Some(KeyBuilder::new("attention").bytes(bytemuck::cast_slice(parameters)).finish());
    }
    match node.operation() {
        "ROPE" => {
            let factors = node.source(2).map(Tensor::name).filter(|name| names::is_weight(name));
            key.bytes(bytemuck::cast_slice(node.parameters())).bytes(factors.unwrap_or_default())
        }
        // The number of experts that a token uses.
        "MUL_MAT_ID" => key.number(node.source(2)?.extents()[0] as i64),
        "MUL_MAT" => {
            let matrix = node.source(0).filter(|matrix| !names::is_weight(matrix.name()))?;
            let size = matrix.extents()[0];
            is_hadamard(matrix, size).then(|| key.number(size as i64))?
        }
        _ => key.bytes(temperature(node)?),
    };
    Some(key.finish())
}
