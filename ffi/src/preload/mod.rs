//! The hooks: functions of llama.cpp and ggml, defined again.
//!
//! `libkvkeep.so` exports them under the real names. `libkvkeep.a` has them for `ld --wrap`.
//!
//! # Safety
//!
//! A hook is called in the place of the real function, so its arguments meet that one's contract.
//! That is the reason behind every unsafe operation in a hook's body.

/// Defines hooks. In each body, the first name is a closure that calls the real function with the
/// hook's own arguments, or with others after `with`.
///
/// `declared` has the compiler check the signatures against llama.cpp's header. `undeclared` is for
/// functions that the header has dropped, and for those that take a struct whose size changes
/// between versions. `private` is for C++ functions, which go by their names in `private_symbol!`.
macro_rules! hooks {
    (declared { $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?
        = |$real:ident $(with $again:ident)?| $body:expr;)* }) => {
        $(const _: unsafe extern "C-unwind" fn($($type),*) $(-> $result)? =
            kvkeep_llama::sys::bindings::$name;)*
        hooks!(undeclared { $(fn $name($($argument: $type),*) $(-> $result)?
            = |$real $(with $again)?| $body;)* });
    };
    (undeclared $hooks:tt) => { hooks!(named by stringify $hooks); };
    (private $hooks:tt) => { hooks!(named by private_symbol $hooks); };
    (named by $symbol:ident { $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?
        = |$real:ident $(with $again:ident)?| $body:expr;)* }) => {$(
        register!($name, $symbol!($name));

        #[unsafe(export_name = $symbol!($name))]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            let $real = |$($again)?| {
                kvkeep_llama::call_real!($symbol!($name), ($($argument: $type),*) $(-> $result)?)
            };
            if kvkeep_llama::sys::routing::is_active(super::table::all()) { $body } else { $real($($again)?) }
        }
    )*};
}

/// Enters a hook into the [`table`].
macro_rules! register {
    ($function:ident, $symbol:expr) => {
        const _: () = {
            use kvkeep_llama::sys::{c_name, routing::Hook};
            #[used]
            // SAFETY: the section holds nothing but such entries.
            #[unsafe(link_section = "kvkeep_hooks")]
            static HOOK: Hook =
                Hook { name: c_name(concat!($symbol, "\0")), function: $function as _ };
        };
    };
}

mod adapters;
mod batches;
mod cells;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dlsym;
mod inner;
mod lifetime;
mod memory;
mod modes;
mod older;
mod outputs;
mod server;
mod states;
mod table;

/// Stands for a struct of parameters that is passed by value. Its fields change between versions,
/// so none is read; forwarding more bytes of the caller's stack than it has does no harm.
#[derive(Clone, Copy)]
#[repr(C)]
struct OpaqueParams([std::mem::MaybeUninit<u64>; 64]);
