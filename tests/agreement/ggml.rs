//! The real ggml, loaded at run time: its conversions and its tensors.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use kvkeep_engine::kernels::{Element, Q8Group};
use kvkeep_tests::dependency;
use libloading::Library;

/// ggml-cpu, through which the functions of ggml-base are found too.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: loading ggml has no preconditions.
    unsafe { Library::new(dependency("llama/lib/libggml-cpu.so")) }.unwrap()
});

type Handle = *mut c_void;

/// Calls the function of this name, whose signature the caller vouches for.
macro_rules! call {
    ($name:expr, ($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
        LIBRARY.get::<unsafe extern "C" fn($($type),*) $(-> $result)?>($name).unwrap()($($argument),*)
    };
}

/// Runs one of ggml's row conversions, whose units on either side are `From` and `To`.
fn convert<From: Pod, To: Pod>(name: &str, from: &[From], values: usize, units: usize) -> Vec<To> {
    let mut to = vec![To::zeroed(); units];
    // SAFETY: each conversion has this signature, and both sides hold that many values.
    unsafe {
        call!(name, (from.as_ptr() => *const From, to.as_mut_ptr() => *mut To, values as i64 => i64))
    };
    to
}

/// The values of some rows.
pub fn widen(rows: &[u8], element: Element) -> Vec<f32> {
    let values = rows.len() / element.unit().0 * element.unit().1;
    let name = match element {
        Element::F16 => "ggml_fp16_to_fp32_row",
        Element::Bf16 => "ggml_bf16_to_fp32_row",
        Element::Q8_0 => "dequantize_row_q8_0",
        Element::F32 => return rows.chunks(4).map(pod_read_unaligned).collect(),
        Element::Opaque => panic!("opaque rows have no values"),
    };
    convert(name, cast_slice::<u8, u16>(rows), values, values)
}

/// Rows of these values, by ggml's reference code.
pub fn narrow(values: &[f32], element: Element) -> Vec<u8> {
    let name = match element {
        Element::F16 => "ggml_fp32_to_fp16_row",
        Element::Bf16 => "ggml_fp32_to_bf16_row_ref",
        Element::Q8_0 => "quantize_row_q8_0_ref",
        Element::F32 => return cast_slice(values).to_vec(),
        Element::Opaque => panic!("opaque rows have no values"),
    };
    let words: Vec<u16> = convert(name, values, values.len(), element.bytes(values.len()) / 2);
    cast_slice(&words).to_vec()
}

/// What ggml-cpu writes to a q8_0 cache.
pub fn quantize_with_simd(values: &[f32]) -> Vec<Q8Group> {
    let groups = Element::Q8_0.bytes(values.len()) / size_of::<Q8Group>();
    convert("quantize_row_q8_0", values, values.len(), groups)
}

/// A tensor of bytes in a buffer of the CPU back end.
pub struct Tensor {
    context: Handle,
    buffer: Handle,
    record: Handle,
    bytes: usize,
}

#[repr(C)]
struct InitParams {
    mem_size: usize,
    mem_buffer: Handle,
    no_alloc: bool,
}

impl Tensor {
    pub fn new(content: &[u8]) -> Self {
        const GGML_TYPE_I8: c_int = 24;
        let bytes = content.len();
        let params = InitParams { mem_size: 4096, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: the signatures are those of ggml's headers, and the tensor has the content's size.
        unsafe {
            let context = call!("ggml_init", (params => InitParams) -> Handle);
            let record = call!("ggml_new_tensor_1d",
                (context => Handle, GGML_TYPE_I8 => c_int, bytes as i64 => i64) -> Handle);
            let kind = call!("ggml_backend_cpu_buffer_type", () -> Handle);
            let buffer = call!("ggml_backend_alloc_ctx_tensors_from_buft",
                (context => Handle, kind => Handle) -> Handle);
            call!("ggml_backend_tensor_set",
                (record => Handle, content.as_ptr() => *const u8, 0 => usize, bytes => usize));
            Self { context, buffer, record, bytes }
        }
    }

    /// The address of its `ggml_tensor`.
    pub fn record(&self) -> usize {
        self.record.expose_provenance()
    }

    pub fn content(&self) -> Vec<u8> {
        let mut content = vec![0; self.bytes];
        let data = content.as_mut_ptr();
        // SAFETY: the signature is the header's, and the tensor is live and has this size.
        unsafe {
            call!("ggml_backend_tensor_get",
                (self.record => Handle, data => *mut u8, 0 => usize, self.bytes => usize));
        }
        content
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the signatures are the headers', and both objects are this tensor's alone.
        unsafe {
            call!("ggml_backend_buffer_free", (self.buffer => Handle));
            call!("ggml_free", (self.context => Handle));
        }
    }
}
