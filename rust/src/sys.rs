//! The declarations of `kvkeep.h`.

use std::ffi::{c_char, c_void};

pub const HOST: i32 = -1;
pub const PLANE_QUANTIZE: u32 = 1;
pub const PLANE_NEOX: u32 = 2;
pub const PROMPT_ROTATE_ONLY: u64 = 1;
pub const PATH_DENSE: u64 = 1;

/// What any of the library's handles points to.
pub type Handle = *mut c_void;

#[repr(C)]
pub struct Options {
    pub size: usize,
    pub dir: *const c_char,
    pub settings: *const *const c_char,
    pub setting_count: usize,
}

#[repr(C)]
pub struct Request {
    pub size: usize,
    pub salt: *const u8,
    pub salt_size: usize,
}

#[repr(C)]
pub struct Stats {
    pub size: usize,
    pub fields: crate::Stats,
}

#[repr(C)]
pub struct Segment {
    pub size: usize,
    pub start: usize,
    pub end: usize,
    pub placeholder: *const c_char,
}

#[repr(C)]
pub struct Prompt {
    pub size: usize,
    pub tokens: *const i32,
    pub token_count: usize,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub flags: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct Outcome {
    pub size: usize,
    pub path: u64,
    pub tokens_restored: u64,
    pub tokens_reused: u64,
    pub tokens_computed: u64,
    pub compare_nanoseconds: u64,
    pub kept_bytes: u64,
}

#[derive(Debug)]
#[repr(C)]
pub struct Plane {
    pub size: usize,
    pub data: *mut c_void,
    pub cell_count: usize,
    pub row_size: usize,
    pub element_type: u32,
    pub flags: u32,
    pub transposed_cells: usize,
    pub rope_frequencies: *const f64,
    pub rope_pairs: usize,
    pub head_size: usize,
    pub rope_offset: usize,
    pub hadamard_size: usize,
}

unsafe extern "C" {
    pub safe fn kvkeep_version() -> *const c_char;
    pub safe fn kvkeep_last_error() -> *const c_char;

    pub fn kvkeep_cache_new(options: &Options, cache: &mut Handle) -> i32;
    pub fn kvkeep_cache_free(cache: Handle);
    pub fn kvkeep_cache_stats(cache: Handle, stats: &mut Stats) -> i32;

    pub fn kvkeep_attach(cache: Handle, context: *mut c_void, attachment: &mut Handle) -> i32;
    pub fn kvkeep_attachment_free(attachment: Handle);
    pub fn kvkeep_restore(
        attachment: Handle,
        request: &Request,
        sequence: i32,
        tokens: *const i32,
        count: usize,
        restored: &mut usize,
    ) -> i32;
    pub fn kvkeep_store(
        attachment: Handle,
        request: &Request,
        sequence: i32,
        stored: &mut usize,
    ) -> i32;
    pub fn kvkeep_lookup(
        attachment: Handle,
        request: &Request,
        tokens: *const i32,
        count: usize,
        found: &mut usize,
    ) -> i32;
    pub fn kvkeep_prefetch(
        attachment: Handle,
        request: &Request,
        tokens: *const i32,
        count: usize,
    ) -> i32;
    pub fn kvkeep_pin(
        attachment: Handle,
        request: &Request,
        tokens: *const i32,
        count: usize,
    ) -> i32;
    pub fn kvkeep_unpin(
        attachment: Handle,
        request: &Request,
        tokens: *const i32,
        count: usize,
    ) -> i32;
    pub fn kvkeep_defragment(attachment: Handle, moved: &mut usize) -> i32;
    pub fn kvkeep_flush(attachment: Handle) -> i32;
    #[cfg(feature = "llama-cpp-2")]
    pub safe fn kvkeep_synchronized_context() -> *mut c_void;

    pub fn kvkeep_anchors_new(
        settings: *const *const c_char,
        count: usize,
        anchors: &mut Handle,
    ) -> i32;
    pub fn kvkeep_anchors_free(anchors: Handle);
    pub fn kvkeep_anchors_flush(anchors: Handle) -> i32;
    pub fn kvkeep_prefill(
        attachment: Handle,
        anchors: Handle,
        request: &Request,
        sequence: i32,
        prompt: &Prompt,
        outcome: &mut Outcome,
    ) -> i32;
    pub fn kvkeep_share(
        attachment: Handle,
        anchors: Handle,
        request: &Request,
        sequence: i32,
        start: usize,
        end: usize,
    ) -> i32;

    pub fn kvkeep_planes_new(
        list: *const Plane,
        count: usize,
        device: i32,
        planes: &mut Handle,
    ) -> i32;
    pub fn kvkeep_planes_free(planes: Handle);
    pub fn kvkeep_planes_token_size(planes: Handle, token_size: &mut usize) -> i32;
    pub fn kvkeep_planes_gather(
        planes: Handle,
        cells: *const u32,
        count: usize,
        payload: *mut c_void,
        size: usize,
    ) -> i32;
    pub fn kvkeep_planes_scatter(
        planes: Handle,
        cells: *const u32,
        count: usize,
        payload: *const c_void,
        size: usize,
        first_row: usize,
        shift: i32,
    ) -> i32;
    pub fn kvkeep_planes_rope(planes: Handle, cells: *const u32, count: usize, shift: i32) -> i32;
    pub fn kvkeep_planes_move(
        planes: Handle,
        from: *const u32,
        to: *const u32,
        count: usize,
    ) -> i32;
}
