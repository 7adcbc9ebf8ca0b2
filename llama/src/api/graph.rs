//! Read-only views of ggml's graphs and tensors.
//!
//! Operations and types are told apart by name, since their numbers change between versions.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::slice;

use kvkeep_compat::names;
use once_cell::sync::OnceCell;

use super::{ElementType, text};
use crate::sys::bindings::{
    GGML_TENSOR_FLAG_INPUT, GGML_TENSOR_FLAG_OUTPUT, ggml_cgraph, ggml_tensor,
};
use crate::sys::real;

/// The sources that the scheduler has replaced by copies on other devices, by node and index.
pub(super) type Originals = BTreeMap<(TensorId, usize), TensorId>;

/// A graph as llama.cpp has built it, whatever devices it runs on.
#[derive(Clone, Copy)]
pub struct Graph<'a>(NonNull<ggml_cgraph>, &'a Originals);

/// A live tensor.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(&'a ggml_tensor, &'a Originals);

/// The address of a tensor's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorId(pub usize);

impl<'a> Graph<'a> {
    /// # Safety
    ///
    /// Neither the graph nor its tensors' records change during `'a`, and `originals` are its own.
    pub(super) unsafe fn new(graph: NonNull<ggml_cgraph>, originals: &'a Originals) -> Self {
        Self(graph, originals)
    }

    pub(crate) fn nodes(self) -> impl Iterator<Item = Tensor<'a>> {
        let Self(graph, originals) = self;
        // SAFETY: the graph is live.
        let count = unsafe { real::ggml_graph_n_nodes(graph.as_ptr()) };
        // SAFETY: the index is in range, and a node lives as long as its graph.
        let node = move |index| unsafe { real::ggml_graph_node(graph.as_ptr(), index).as_ref() };
        (0..count).filter_map(node).map(move |node| Tensor(node, originals))
    }
}

impl TensorId {
    /// The values of a tensor of f32, on whichever device it lies.
    ///
    /// # Safety
    ///
    /// The tensor is live and allocated.
    pub(crate) unsafe fn floats(self) -> Vec<f32> {
        let tensor = ptr::with_exposed_provenance(self.0);
        // SAFETY: the caller vouches for the tensor, and both sides have that many bytes.
        unsafe {
            let mut values = vec![0.0_f32; real::ggml_nbytes(tensor) / size_of::<f32>()];
            let bytes = size_of_val(&values[..]);
            real::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, bytes);
            values
        }
    }
}

impl<'a> Tensor<'a> {
    /// Wraps a pointer to a tensor outside any graph, unless it is null.
    ///
    /// # Safety
    ///
    /// Neither the tensor's record nor those that it refers to change during `'a`.
    pub unsafe fn from_raw(tensor: *const ggml_tensor) -> Option<Self> {
        static NONE: Originals = Originals::new();
        // SAFETY: the caller vouches for the pointer.
        unsafe { tensor.as_ref() }.map(|tensor| Self(tensor, &NONE))
    }

    /// The input that this is or was cast from, and the bytes that the host has put into it.
    pub(crate) fn input(self) -> Option<(Self, &'a [u8])> {
        if self.operation() == "CPY" {
            return self.source(0)?.input();
        }
        // SAFETY: an input in host memory holds that many bytes, and is set before the computation.
        let bytes = || unsafe { slice::from_raw_parts(self.0.data.cast(), self.bytes()) };
        self.is_input().then(|| (self, bytes()))
    }

    /// Fills an input with zeros, and leaves any other tensor alone.
    pub(crate) fn zero_input(self) {
        if self.is_input() {
            // SAFETY: it holds that many bytes, which the host may set until the graph runs.
            unsafe { self.0.data.cast::<u8>().write_bytes(0, self.bytes()) };
        }
    }

    fn is_input(self) -> bool {
        self.0.flags & GGML_TENSOR_FLAG_INPUT as i32 != 0 && self.in_host_memory()
    }

    /// Whether its values are kept when its graph has run.
    pub(crate) fn is_output(self) -> bool {
        self.0.flags & GGML_TENSOR_FLAG_OUTPUT as i32 != 0
    }

    /// The values of a weight or an input of f32, on whichever device it lies.
    pub(crate) fn floats(self) -> Option<Vec<f32>> {
        let is_readable = self.address() != 0 && !names::is_split_buffer(self.buffer_name());
        let is_constant = self.operation() == "NONE" && self.element_type().name() == "f32";
        // SAFETY: the tensor is live and allocated.
        (is_readable && is_constant).then(|| unsafe { self.id().floats() })
    }

    pub(crate) fn id(self) -> TensorId {
        TensorId(ptr::from_ref(self.0).expose_provenance())
    }

    pub(crate) fn name(self) -> &'a str {
        // SAFETY: ggml ends every name with a zero byte.
        unsafe { text(self.0.name.as_ptr()) }
    }

    pub(crate) fn operation(self) -> &'static str {
        // This is asked of each node, for each token that is generated.
        static NAMES: [OnceCell<&str>; 256] = [const { OnceCell::new() }; 256];
        // SAFETY: the number comes from ggml, which returns a static string.
        let name = || unsafe { text(real::ggml_op_name(self.0.op)) };
        NAMES.get(self.0.op as usize).map_or_else(name, |known| known.get_or_init(name))
    }

    pub(crate) fn element_type(self) -> ElementType {
        ElementType(self.0.type_)
    }

    pub(crate) fn parameters(self) -> &'a [i32] {
        &self.0.op_params
    }

    /// The number of elements along each dimension.
    pub(crate) fn extents(self) -> [usize; 4] {
        self.0.ne.map(|extent| extent as usize)
    }

    /// The distance in bytes between elements along each dimension.
    pub(crate) fn strides(self) -> [usize; 4] {
        self.0.nb
    }

    pub(crate) fn bytes(self) -> usize {
        // SAFETY: the tensor is live.
        unsafe { real::ggml_nbytes(self.0) }
    }

    /// One of a node's sources, never the scheduler's copy of it.
    pub(crate) fn source(self, index: usize) -> Option<Self> {
        let original = self.1.get(&(self.id(), index));
        let source =
            original.map_or(self.0.src[index], |id| ptr::with_exposed_provenance_mut(id.0));
        // SAFETY: a tensor's sources live as long as it does.
        unsafe { source.as_ref() }.map(|source| Self(source, self.1))
    }

    pub(crate) fn sources(self) -> impl Iterator<Item = Self> {
        self.indexed_sources().map(|(_, source)| source)
    }

    pub(crate) fn indexed_sources(self) -> impl Iterator<Item = (usize, Self)> {
        let indices = (0..self.0.src.len()).filter(move |&index| !self.0.src[index].is_null());
        indices.filter_map(move |index| Some((index, self.source(index)?)))
    }

    /// The tensor that owns this one's memory.
    pub(crate) fn owner(self) -> Self {
        // SAFETY: a tensor's owner lives as long as it does.
        unsafe { self.0.view_src.as_ref() }.map_or(self, |owner| Self(owner, self.1))
    }

    /// Whether this node writes new rows into a tensor.
    pub(crate) fn writes_rows_of(self, tensor: TensorId) -> bool {
        self.owner().id() == tensor && self.operation() == "SET_ROWS"
    }

    /// The mask of a node that is an attention's softmax, fused or not.
    pub(crate) fn attention_mask(self) -> Option<Self> {
        match self.operation() {
            "FLASH_ATTN_EXT" => self.source(3),
            "SOFT_MAX" => self.source(1),
            _ => None,
        }
    }

    /// How many cells one of a graph's tokens sees, if this is a mask that the host has filled.
    /// If the graph adds a bias or a selection to one, this is the most that it can see.
    pub(crate) fn cells_seen_by(self, token: usize, tokens: usize) -> Option<usize> {
        if matches!(self.operation(), "ADD" | "CPY") {
            return self
                .sources()
                .filter(|it| it.id() != self.id())
                .filter_map(|term| term.cells_seen_by(token, tokens))
                .min();
        }
        let (mask, bytes) = self.input()?;
        let hidden: &[u8] = match mask.element_type().name() {
            "f32" => &const { f32::NEG_INFINITY.to_ne_bytes() },
            "f16" => &const { 0xfc00_u16.to_ne_bytes() },
            _ => return None,
        };
        let [_, line_bytes, _, stream_bytes] = mask.strides();
        let per_stream = tokens.checked_div(mask.extents()[3]).filter(|count| *count > 0)?;
        let start = token / per_stream * stream_bytes + token % per_stream * line_bytes;
        let line = bytes.get(start..start + line_bytes)?;
        Some(line.chunks_exact(hidden.len()).filter(|value| *value != hidden).count())
    }

    /// How far into its owner it starts.
    pub(crate) fn offset_in_owner(self) -> usize {
        self.0.view_offs
    }

    /// The address of its elements, which only its buffer can make sense of.
    pub(crate) fn address(self) -> usize {
        self.0.data.expose_provenance()
    }

    pub(crate) fn in_host_memory(self) -> bool {
        let allocated = !self.0.buffer.is_null() && !self.0.data.is_null();
        // SAFETY: a live tensor's buffer is live.
        allocated && unsafe { real::ggml_backend_buffer_is_host(self.0.buffer) }
    }

    pub(crate) fn buffer_name(self) -> &'a str {
        if self.0.buffer.is_null() {
            return "";
        }
        // SAFETY: a live tensor's buffer is live, and so is its name.
        unsafe { text(real::ggml_backend_buffer_name(self.0.buffer)) }
    }
}
