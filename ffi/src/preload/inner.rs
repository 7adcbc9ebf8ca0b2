//! What llama.cpp calls while it serves the host.

#![allow(non_snake_case)]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use kvkeep_llama::events::inner;
use kvkeep_llama::sys::bindings::{
    GGML_STATUS_SUCCESS, ggml_backend_sched_eval_callback, ggml_backend_sched_t, ggml_backend_t,
    ggml_cgraph, ggml_status, ggml_tensor,
};
use kvkeep_llama::{Graph, Tensor};

hooks!(declared {
    fn ggml_backend_sched_graph_compute_async(
        sched: ggml_backend_sched_t, graph: *mut ggml_cgraph,
    ) -> ggml_status
        = |real| if inner::should_compute(Graph::from_raw(graph)) { real() } else { GGML_STATUS_SUCCESS };
    fn ggml_backend_sched_set_eval_callback(
        sched: ggml_backend_sched_t, callback: ggml_backend_sched_eval_callback, data: *mut c_void,
    ) = |real| {
        inner::sets_eval_callback(callback.is_some());
        real()
    };
    fn ggml_backend_tensor_get_async(
        backend: ggml_backend_t, tensor: *const ggml_tensor, data: *mut c_void, offset: usize, size: usize,
    ) = |real| {
        inner::fetches_result(size);
        real()
    };
    fn ggml_backend_tensor_set(
        tensor: *mut ggml_tensor, data: *const c_void, offset: usize, size: usize,
    ) = |real| {
        inner::sets_tensor(Tensor::from_raw(tensor), offset, size);
        real()
    };
    fn ggml_fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE = |real| {
        let stream: *mut libc::FILE = real();
        if !stream.is_null() {
            let descriptor = BorrowedFd::borrow_raw(libc::fileno(stream));
            let path = OsStr::from_bytes(CStr::from_ptr(path).to_bytes());
            inner::opened(path.as_ref(), || descriptor.try_clone_to_owned().map(File::from));
        }
        stream
    };
});

hooks!(undeclared {
    // `llama_kv_cache::set_input_kq_mask`, which is quadratic in the length of a prompt. It is
    // private: where it has another name, a long restore is slower, and just as right.
    fn _ZNK14llama_kv_cache17set_input_kq_maskEP11ggml_tensorPK12llama_ubatchb(
        cache: *const c_void, mask: *mut ggml_tensor, batch: *const c_void, causal: bool,
    ) = |real| if inner::should_fill_mask() { real() };
    // Its caller, for builds in which that call is inlined, or hidden from `ld --wrap`.
    fn _ZNK22llama_kv_cache_context17set_input_kq_maskEP11ggml_tensorPK12llama_ubatchb(
        placement: *const c_void, mask: *mut ggml_tensor, batch: *const c_void, causal: bool,
    ) = |real| if inner::should_fill_mask() { real() };
});
