//! Saving and loading states: the server's RAM cache, its slot files, and session files.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;

use kvkeep_llama::events::{self, State};
use kvkeep_llama::sys::bindings::{LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, llama_context};
use kvkeep_llama::{Context, SeqId};

/// The result of a call that wrote or read `size` bytes, with the state.
///
/// # Safety
///
/// `bytes` has that size for `'a`.
unsafe fn in_memory<'a>(size: usize, bytes: *const u8, flags: u32) -> (usize, Option<State<'a>>) {
    // All of a plain KV cache counts as "partial". With other flags, the rows may be elsewhere.
    let is_whole = size > 0 && flags & !LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY == 0;
    // SAFETY: the caller vouches for the size.
    (size, is_whole.then(|| State::Bytes(unsafe { slice::from_raw_parts(bytes, size) })))
}

/// The result of a call that wrote or read `size` bytes of a file, with the state.
///
/// # Safety
///
/// Unless `size` is 0, `path` is a C string, and `tokens` is null or has `*count` elements.
unsafe fn in_file<'a>(
    size: usize,
    path: *const c_char,
    tokens: *const i32,
    count: *const usize,
) -> (usize, Option<State<'a>>) {
    // SAFETY: the caller vouches for all three.
    let state = || unsafe {
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()));
        State::File(path, slice::from_raw_parts(tokens, *count))
    };
    (size, (size > 0 && !tokens.is_null()).then(state))
}

hooks!(declared {
    fn llama_state_seq_get_data(ctx: *mut llama_context, bytes: *mut u8, size: usize, seq: i32) -> usize
        = |real| events::save(Context::from_raw(ctx), SeqId(seq), || in_memory(real(), bytes, 0));
    fn llama_state_seq_get_data_ext(
        ctx: *mut llama_context, bytes: *mut u8, size: usize, seq: i32, flags: u32,
    ) -> usize = |real| events::save(Context::from_raw(ctx), SeqId(seq), || in_memory(real(), bytes, flags));
    fn llama_state_seq_set_data(ctx: *mut llama_context, bytes: *const u8, size: usize, seq: i32) -> usize
        = |real| events::load(Context::from_raw(ctx), SeqId(seq), || in_memory(real(), bytes, 0));
    fn llama_state_seq_set_data_ext(
        ctx: *mut llama_context, bytes: *const u8, size: usize, seq: i32, flags: u32,
    ) -> usize = |real| events::load(Context::from_raw(ctx), SeqId(seq), || in_memory(real(), bytes, flags));

    fn llama_state_seq_save_file(
        ctx: *mut llama_context, path: *const c_char, seq: i32, tokens: *const i32, count: usize,
    ) -> usize
        = |real| events::save(Context::from_raw(ctx), SeqId(seq), || in_file(real(), path, tokens, &count));
    fn llama_state_seq_load_file(
        ctx: *mut llama_context, path: *const c_char, seq: i32,
        tokens: *mut i32, capacity: usize, count: *mut usize,
    ) -> usize = |real| match tokens.is_null() {
        // This only asks how many tokens the file has.
        true => events::wait(real),
        false => events::load(Context::from_raw(ctx), SeqId(seq), || in_file(real(), path, tokens, count)),
    };

    fn llama_state_get_data(ctx: *mut llama_context, bytes: *mut u8, size: usize) -> usize
        = |real| events::wait(real);
    fn llama_state_save_file(
        ctx: *mut llama_context, path: *const c_char, tokens: *const i32, count: usize,
    ) -> bool = |real| events::wait(real);
    fn llama_state_set_data(ctx: *mut llama_context, bytes: *const u8, size: usize) -> usize
        = |real| events::load_all(Context::from_raw(ctx), real);
    fn llama_set_state_data(ctx: *mut llama_context, bytes: *const u8) -> usize
        = |real| events::load_all(Context::from_raw(ctx), real);
    fn llama_state_load_file(
        ctx: *mut llama_context, path: *const c_char, tokens: *mut i32, capacity: usize, count: *mut usize,
    ) -> bool = |real| events::load_all(Context::from_raw(ctx), real);
    fn llama_load_session_file(
        ctx: *mut llama_context, path: *const c_char, tokens: *mut i32, capacity: usize, count: *mut usize,
    ) -> bool = |real| events::load_all(Context::from_raw(ctx), real);
});
