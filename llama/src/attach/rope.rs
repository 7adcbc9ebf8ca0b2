//! Reads from a graph how each layer's keys depend on their position.
//!
//! A model's metadata ignores flags and overrides, and says nothing of what happens to keys between
//! RoPE and the cache. So this follows each result of RoPE through the graph. Attention ends that
//! path, since it sees only distances.

use std::collections::HashMap;
use std::sync::Arc;

use kvkeep_engine::kernels::{Pairing, Rope, Sections, Spectrum, Yarn};
use kvkeep_engine::segments::Side;

use super::GraphInfo;
use super::probe::PROBE_START;
use crate::api::{Graph, Tensor, TensorId};

/// The RoPE of each cache tensor that has one.
pub type Ropes = HashMap<TensorId, Arc<Rope>>;

/// ggml's modes.
const ADJACENT: i32 = 0;
const NEOX: i32 = 2;
const SECTIONS: i32 = 8;
const INTERLEAVED_SECTIONS: i32 = 40;

/// A tensor whose elements, in their order, are heads with a part that RoPE has rotated.
#[derive(Clone, Copy)]
struct Rotated<'a> {
    rope: Tensor<'a>,
    head: usize,
    offset: usize,
    hadamard: Option<usize>,
}

/// What has become of a result of RoPE. An error names the first operation that a turn does not
/// commute with.
type KeyPath<'a> = Result<Rotated<'a>, &'static str>;

/// The paths of the nodes so far.
type KeyPaths<'a> = HashMap<TensorId, KeyPath<'a>>;

/// Reads a probe's graph. An error says why its rows cannot be moved to another position.
pub fn of(graph: Graph<'_>, info: &GraphInfo) -> Result<Ropes, String> {
    let sides = HashMap::<_, _>::from_iter(info.all_planes().map(|it| (it.tensor, it.side)));
    let mut paths = KeyPaths::new();
    let mut ropes = Ropes::new();
    for node in graph.nodes() {
        check_use_of_positions(node)?;
        let owner = node.owner().id();
        let Some(&side) = sides.get(&owner).filter(|_| node.writes_rows_of(owner)) else {
            paths.extend(follow(node, &paths).map(|path| (node.id(), path)));
            continue;
        };
        if let Some(path) = node.source(0).and_then(|rows| paths.get(&rows.id())) {
            if side == Side::Values {
                return Err("its values depend on their position".into());
            }
            let rotated = path.map_err(|step| format!("its keys go through {step} after RoPE"))?;
            ropes.insert(owner, Arc::new(rotated.describe()?));
        }
    }
    Ok(ropes)
}

fn check_use_of_positions<'a>(node: Tensor<'a>) -> Result<(), &'static str> {
    let input = |source: Tensor<'a>, element_type| {
        (source.element_type().name() == element_type).then(|| source.input()).flatten()
    };
    let is_positions = |source| {
        input(source, "i32")
            .is_some_and(|(_, bytes)| bytes.starts_with(&PROBE_START.0.to_ne_bytes()))
    };
    match node.operation() {
        "ROPE" => Ok(()),
        "MUL" if node.source(1).and_then(|factors| input(factors, "f32")).is_some() => {
            Err("its attention has a temperature that depends on the position")
        }
        _ if node.sources().any(is_positions) => Err("it has absolute positions"),
        _ => Ok(()),
    }
}

/// `None` for a node that does not depend on where its tokens are.
fn follow<'a>(node: Tensor<'a>, paths: &KeyPaths<'a>) -> Option<KeyPath<'a>> {
    if node.attention_mask().is_some() {
        return None;
    }
    let on_trail =
        |(index, source): (usize, Tensor<'a>)| Some((index, source, *paths.get(&source.id())?));
    match Vec::from_iter(node.sources().enumerate().filter_map(on_trail))[..] {
        [] if node.operation() == "ROPE" => {
            let offset = node.parameters()[15] as usize;
            Some(Ok(Rotated { rope: node, head: node.extents()[0], offset, hadamard: None }))
        }
        [] => None,
        [(index, source, path)] => Some(
            path.and_then(|rotated| rotated.after(node, index, source).ok_or(node.operation())),
        ),
        _ => Some(Err(node.operation())),
    }
}

impl<'a> Rotated<'a> {
    /// What a node makes of these heads, which are its source of that index, if a turn is still
    /// all that another position would change.
    fn after(self, node: Tensor<'a>, index: usize, source: Tensor<'a>) -> Option<Self> {
        let elements = |tensor: Tensor<'_>| tensor.extents().iter().product::<usize>();
        let width = node.extents()[0];
        let is_plain = self.hadamard.is_none();
        let has_head_rows = source.extents()[0] == self.head;
        match (node.operation(), index) {
            ("RESHAPE" | "CONT" | "CPY" | "VIEW", 0) if elements(node) == elements(source) => {
                Some(self)
            }
            // Its second parameter is a bias.
            ("SCALE", 0) if node.parameters()[1] == 0 => Some(self),
            // A turn keeps a head's length. A learned weight would follow as a product.
            ("RMS_NORM", 0) if has_head_rows => Some(self),
            ("REPEAT", 0) if has_head_rows && width == self.head => Some(self),
            ("CONCAT", _) if has_head_rows && is_plain && node.parameters()[0] == 0 => {
                let before = if index == 0 { 0 } else { width - self.head };
                Some(Self { head: width, offset: before + self.offset, ..self })
            }
            ("MUL_MAT", 1) if is_plain && is_hadamard(node.source(0)?, width) => {
                Some(Self { hadamard: Some(width), ..self })
            }
            _ => None,
        }
    }

    fn describe(self) -> Result<Rope, String> {
        let Self { rope, head, offset, hadamard } = self;
        let parameters = rope.parameters();
        let float = |index: usize| f32::from_bits(parameters[index].cast_unsigned());
        let factors = match rope.source(2) {
            Some(factors) => factors.floats().ok_or("its RoPE factors cannot be read")?,
            None => Vec::new(),
        };
        let yarn = (float(7) != 0.0).then(|| Yarn {
            extrapolation: float(7),
            trained_context: parameters[4].cast_unsigned(),
            fast_circles: float(9),
            slow_circles: float(10),
        });
        let pairs = parameters[1] as usize / 2;
        let spectrum = Spectrum { pairs, base: float(5), scale: float(6), factors: &factors, yarn };
        let (pairing, frequencies) = match parameters[2] {
            ADJACENT => (Pairing::Adjacent, spectrum.frequencies()),
            NEOX => (Pairing::NeoX, spectrum.frequencies()),
            mode @ (SECTIONS | INTERLEAVED_SECTIONS) => {
                let sizes = [11, 12, 13, 14].map(|index| parameters[index] as usize);
                let sections = Sections { sizes, interleaved: mode == INTERLEAVED_SECTIONS };
                (Pairing::NeoX, spectrum.text_frequencies(sections))
            }
            mode => return Err(format!("its RoPE has the unknown mode {mode}")),
        };
        Ok(Rope { head, offset, pairing, frequencies, hadamard })
    }
}

/// Whether a tensor is the orthonormal Walsh-Hadamard matrix of a size.
pub fn is_hadamard(matrix: Tensor<'_>, size: usize) -> bool {
    let is_right = |(index, value): (usize, f32)| {
        let is_negative = ((index / size) & (index % size)).count_ones() % 2 == 1;
        (value * (size as f32).sqrt() - if is_negative { -1.0 } else { 1.0 }).abs() < 1e-5
    };
    matrix.extents() == [size, size, 1, 1]
        && matrix.floats().is_some_and(|values| values.into_iter().enumerate().all(is_right))
}
