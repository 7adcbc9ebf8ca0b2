//! The methods of llama-server's `server_tokens` that show a request's prompt, and whether it may be
//! cached; and the clock, which the server reads when it has counted a batch's tokens.

use std::ffi::c_void;

use kvkeep_llama::{counts, server};

hooks!(private {
    fn validate(tokens: *const c_void, ctx: *const c_void) -> bool = |real| {
        server::launches_task();
        real()
    };
    fn get_common_prefix(tokens: *const c_void, other: *const c_void) -> usize = |real with tokens| {
        // SAFETY: it is a live `server_tokens`, and has all its tokens in common with itself.
        server::compares(tokens.addr(), other.addr(), || unsafe { server::text_of(other, real(other)) });
        real(tokens)
    };
    fn keep_first(tokens: *mut c_void, count: usize) = |real| {
        server::keeps_first(tokens.addr(), count);
        real()
    };
});

hooks!(declared {
    fn ggml_time_us() -> i64 = |real| {
        let micros = real();
        counts::reads_clock(micros);
        micros
    };
});
