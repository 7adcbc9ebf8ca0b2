//! Read-only views of ggml's graphs and tensors.
//!
//! Operations and types are told apart by name, since their numbers change between versions.

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::slice;

use super::text;
use crate::sys::bindings::{GGML_TENSOR_FLAG_INPUT, ggml_cgraph, ggml_tensor};
use crate::sys::real;

/// A graph whose inputs are set, just before it is computed.
#[derive(Clone, Copy)]
pub struct Graph<'a>(NonNull<ggml_cgraph>, PhantomData<&'a ggml_cgraph>);

/// A live tensor.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(&'a ggml_tensor);

/// The address of a tensor's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(pub usize);

impl<'a> Graph<'a> {
    /// Wraps a pointer, unless it is null.
    ///
    /// # Safety
    ///
    /// The graph is allocated, and neither it nor its tensors change during `'a`.
    pub unsafe fn from_raw(graph: *mut ggml_cgraph) -> Option<Self> {
        NonNull::new(graph).map(|graph| Self(graph, PhantomData))
    }

    pub(crate) fn nodes(self) -> impl Iterator<Item = Tensor<'a>> {
        // SAFETY: the graph is live.
        let count = unsafe { real::ggml_graph_n_nodes(self.0.as_ptr()) };
        // SAFETY: the index is in range, and a node lives as long as its graph.
        let node =
            move |index| unsafe { Tensor::from_raw(real::ggml_graph_node(self.0.as_ptr(), index)) };
        (0..count).filter_map(node)
    }

    /// The bytes that the host put into an input.
    ///
    /// A node on a GPU refers to a copy of the input, which is only filled during the computation,
    /// and the input may have been cast on the way.
    pub(crate) fn input(self, mut tensor: Tensor<'a>) -> Option<(Tensor<'a>, &'a [u8])> {
        loop {
            tensor = if let Some(name) = tensor.original_name() {
                self.named(name)?
            } else if tensor.operation() == "CPY" {
                tensor.source(0)?
            } else {
                break;
            };
        }
        if tensor.0.flags & GGML_TENSOR_FLAG_INPUT as i32 == 0 || !tensor.in_host_memory() {
            return None;
        }
        // SAFETY: an input in host memory holds that many bytes, and is set before the computation.
        Some((tensor, unsafe { slice::from_raw_parts(tensor.0.data.cast(), tensor.bytes()) }))
    }

    /// The values of a weight of f32, on whichever device it lies.
    pub(crate) fn floats(self, weight: Tensor<'a>) -> Option<Vec<f32>> {
        let weight = weight.original_name().map_or(Some(weight), |name| self.named(name))?;
        // ggml aborts on most reads of a buffer that is split by tensor.
        let is_readable = weight.address() != 0 && !weight.buffer_name().starts_with("Meta");
        (is_readable && weight.operation() == "NONE" && weight.element_type() == "f32").then(|| {
            let mut values = vec![0.0_f32; weight.bytes() / size_of::<f32>()];
            let (data, bytes) = (values.as_mut_ptr().cast(), size_of_val(&values[..]));
            // SAFETY: the tensor is live and allocated, and both sides have that many bytes.
            unsafe { real::ggml_backend_tensor_get(weight.0, data, 0, bytes) };
            values
        })
    }

    fn named(self, name: &str) -> Option<Tensor<'a>> {
        let name = CString::new(name).ok()?;
        // SAFETY: the graph is live, and so is a tensor that it finds.
        unsafe { Tensor::from_raw(real::ggml_graph_get_tensor(self.0.as_ptr(), name.as_ptr())) }
    }
}

impl<'a> Tensor<'a> {
    /// Wraps a pointer, unless it is null.
    ///
    /// # Safety
    ///
    /// Neither the tensor's record nor those that it refers to change during `'a`.
    pub unsafe fn from_raw(tensor: *const ggml_tensor) -> Option<Self> {
        // SAFETY: the caller vouches for the pointer.
        unsafe { tensor.as_ref() }.map(Self)
    }

    pub(crate) fn id(self) -> TensorId {
        TensorId(ptr::from_ref(self.0).expose_provenance())
    }

    pub(crate) fn name(self) -> &'a str {
        // SAFETY: ggml ends every name with a zero byte.
        unsafe { text(self.0.name.as_ptr()) }
    }

    /// If this is the scheduler's copy of a tensor, named `backend#name#number`, that one's name.
    pub(crate) fn original_name(self) -> Option<&'a str> {
        self.name().split('#').nth(1)
    }

    pub(crate) fn operation(self) -> &'static str {
        // SAFETY: the number comes from ggml, which returns a static string.
        unsafe { text(real::ggml_op_name(self.0.op)) }
    }

    pub(crate) fn element_type(self) -> &'static str {
        // SAFETY: the number comes from ggml, which returns a static string.
        unsafe { text(real::ggml_type_name(self.0.type_)) }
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

    pub(crate) fn source(self, index: usize) -> Option<Self> {
        // SAFETY: `from_raw` covers the tensors that this one refers to.
        unsafe { Self::from_raw(self.0.src[index]) }
    }

    pub(crate) fn sources(self) -> impl Iterator<Item = Self> {
        (0..self.0.src.len()).filter_map(move |index| self.source(index))
    }

    /// The tensor that owns this one's memory.
    pub(crate) fn owner(self) -> Self {
        // SAFETY: `from_raw` covers the tensors that this one refers to.
        unsafe { Self::from_raw(self.0.view_src) }.unwrap_or(self)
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
