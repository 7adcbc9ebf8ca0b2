//! All hooks, as the linker has gathered them, and their routing when the library is loaded.

use std::slice;

use kvkeep_llama::events;
use kvkeep_llama::sys::routing::{self, Hook};

// The linker would export these, and another copy of kvkeep could get them for its own.
std::arch::global_asm!(".hidden __start_kvkeep_hooks", ".hidden __stop_kvkeep_hooks");

/// Every hook that `register!` has entered.
pub fn all() -> &'static [Hook] {
    unsafe extern "C" {
        static __start_kvkeep_hooks: [usize; 0];
        static __stop_kvkeep_hooks: [usize; 0];
    }
    let start = (&raw const __start_kvkeep_hooks).addr();
    let count = ((&raw const __stop_kvkeep_hooks).addr() - start) / size_of::<Hook>();
    // SAFETY: the linker puts those two symbols around the section, which is an array of hooks.
    unsafe { slice::from_raw_parts(start as *const Hook, count) }
}

/// Where kvkeep is linked behind llama.cpp, no hook would ever be called without this. The priority
/// puts it before the program's own constructors, which may load a model.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing of the runtime.
#[unsafe(link_section = ".init_array.00101")]
static ROUTE_AT_START: extern "C" fn() = route;

extern "C" fn route() {
    if routing::is_active(all()) {
        events::start();
    }
}
