//! Reads a context's planes, and what it computes, from one of its graphs.

use kvkeep_engine::Key;
use kvkeep_engine::kernels::{Element, Layout, Plane};

use super::rope::{self, Ropes};
use super::{Streams, signature};
use crate::api::{Graph, Tensor, TensorId};
use crate::watch::{is_cache_write, placements};

/// What a graph shows of its context.
pub struct Anatomy {
    /// All layers' keys, then all layers' values: the order of a page, and of llama.cpp's states.
    pub planes: Vec<CacheTensor>,
    /// The planes of a sliding window, in the same order. They are not paged.
    pub window: Vec<CacheTensor>,
    pub streams: Streams,
    pub signature: Key,
    /// Whether RoPE scales keys as it turns them, as YaRN does. A context shift turns every key of
    /// every sequence, if only by nothing, and so scales them all once more.
    pub shift_scales_keys: bool,
    /// How keys depend on their position, or why that is more than a turn.
    pub ropes: Result<Ropes, String>,
}

/// One layer's keys or values.
pub struct CacheTensor {
    pub tensor: TensorId,
    pub name: String,
    pub element_type: &'static str,
    pub row_bytes: usize,
    pub layout: Layout,
    pub address: usize,
    pub bytes: usize,
    pub buffer: String,
    pub in_host_memory: bool,
}

const UNKNOWN_LAYOUT: &str = "the KV cache has an unknown layout";

impl Anatomy {
    pub fn of(graph: Graph<'_>, unpaged: &[TensorId]) -> Result<Self, &'static str> {
        let mut writes: Vec<_> = graph.nodes().filter(|n| is_cache_write(*n, "cache_")).collect();
        writes.sort_by_key(|write| kind_and_layer(write.owner().name()));
        writes.dedup_by_key(|write| write.owner().id());
        match writes.first().map(|&first| is_causal(graph, first, streams_of(first))) {
            Some(Some(false)) => return Err("attention is not causal"),
            Some(None) => return Err("the graph's inputs cannot be read"),
            None if unpaged.is_empty() => return Err(UNKNOWN_LAYOUT),
            _ => {}
        }
        let (window, paged): (Vec<_>, Vec<_>) =
            writes.iter().partition(|write| unpaged.contains(&write.owner().id()));
        let planes_of = |writes: &[Tensor<'_>]| {
            let planes = writes.iter().map(|write| CacheTensor::of(*write, streams_of(writes[0])));
            planes.collect::<Option<_>>().ok_or(UNKNOWN_LAYOUT)
        };
        let first = paged.first().or(window.first());
        Ok(Self {
            planes: planes_of(&paged)?,
            window: planes_of(&window)?,
            streams: first.map_or(Streams { count: 1, cells: 0 }, |first| streams_of(*first)),
            signature: signature::of(graph),
            shift_scales_keys: graph.nodes().any(is_scaling_rope),
            ropes: rope::of(graph),
        })
    }

    /// One of its tensors for a back end that knows it by `address`, at an offset in a payload.
    pub fn plane(&self, tensor: &CacheTensor, address: usize, offset: usize) -> Plane {
        let cells = self.streams.count * self.streams.cells;
        Plane {
            element: Element::named(tensor.element_type),
            rope: self.ropes.as_ref().ok().and_then(|ropes| ropes.get(&tensor.tensor).cloned()),
            ..Plane::opaque(address, cells, tensor.row_bytes, offset, tensor.layout)
        }
    }
}

impl CacheTensor {
    fn of(write: Tensor<'_>, streams: Streams) -> Option<Self> {
        let tensor = write.owner();
        kind_and_layer(tensor.name())?;
        let [width, cells, count, 1] = tensor.extents() else { return None };
        let [element_bytes, row_stride, stream_bytes, _] = tensor.strides();
        if (cells, count) != (streams.cells, streams.count) || stream_bytes != cells * row_stride {
            return None;
        }
        // Transposed values are written one element at a time, and padded to the widest layer.
        let (row_bytes, layout) = if write.extents()[0] == width {
            (row_stride, Layout::Rows)
        } else if matches!(element_bytes, 2 | 4) {
            let values = write.source(0)?.owner();
            let width =
                if values.operation() == "PAD" { values.source(0)?.extents()[0] } else { width };
            let layout = Layout::Transposed { element_bytes, stream_cells: cells, stream_bytes };
            (width * element_bytes, layout)
        } else {
            return None;
        };
        Some(Self {
            tensor: tensor.id(),
            name: tensor.name().into(),
            element_type: tensor.element_type(),
            row_bytes,
            layout,
            address: tensor.address(),
            bytes: tensor.bytes(),
            buffer: tensor.buffer_name().into(),
            in_host_memory: tensor.in_host_memory(),
        })
    }
}

fn streams_of(write: Tensor<'_>) -> Streams {
    let [_, cells, count, _] = write.owner().extents();
    Streams { count, cells }
}

fn is_scaling_rope(node: Tensor<'_>) -> bool {
    let float = |index: usize| f32::from_bits(node.parameters()[index].cast_unsigned());
    let (extrapolation, magnitude) = (float(7), float(8));
    node.operation() == "ROPE" && (extrapolation != 0.0 || magnitude != 1.0)
}

/// `cache_v_l12` is `("v", 12)`.
pub(super) fn kind_and_layer(name: &str) -> Option<(&str, u32)> {
    let (kind, layer) = name.strip_prefix("cache_")?.split_once("_l")?;
    Some((kind, layer.parse().ok()?)).filter(|_| matches!(kind, "k" | "v"))
}

/// Whether the mask hides the graph's second token from its first.
fn is_causal(graph: Graph<'_>, write: Tensor<'_>, streams: Streams) -> Option<bool> {
    // With one token at a time, none can see a later one.
    let Some((_, second)) = placements(graph, write)?.nth(1) else { return Some(true) };
    let (mask, bytes) = graph.input(graph.nodes().find_map(signature::attention_mask)?)?;
    let masked = masked_value(mask)?;
    Some(bytes.chunks_exact(masked.len()).nth(second.index() % streams.cells)? == masked)
}

/// What a mask has for a cell that a token does not see: minus infinity.
pub fn masked_value(mask: Tensor<'_>) -> Option<&'static [u8]> {
    match mask.element_type() {
        "f32" => Some(&const { f32::NEG_INFINITY.to_ne_bytes() }),
        "f16" => Some(&const { 0xfc00_u16.to_ne_bytes() }),
        _ => None,
    }
}
