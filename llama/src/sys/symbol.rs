//! Finds the real function behind a name that we may define ourselves.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvkeep_compat::private_symbol;

use super::loader::{self, Global, Loaded};

/// No function lies at either of these addresses.
const MISSING: usize = 0;
const UNKNOWN: usize = 1;

/// A function of llama.cpp or ggml, looked up when it is first needed. See [`symbol!`].
pub struct Symbol {
    name: &'static CStr,
    linked: fn() -> usize,
    address: AtomicUsize,
}

impl Symbol {
    /// The function whose name is `name`, which ends in a zero byte. In a static link, `linked`
    /// returns its address.
    pub const fn new(name: &'static str, linked: fn() -> usize) -> Self {
        Self { name: c_name(name), linked, address: AtomicUsize::new(UNKNOWN) }
    }

    /// Its address, if this llama.cpp has it.
    pub fn address(&self) -> Option<NonNull<c_void>> {
        let known = self.address.load(Ordering::Relaxed);
        NonNull::new(if known == UNKNOWN { self.find() } else { known } as *mut c_void)
    }

    fn find(&self) -> usize {
        let name = self.name.to_bytes();
        let is_delete = name == private_symbol!(operator_delete).as_bytes();
        let address = if is_linked_statically() {
            // Where llama.cpp lacks a function, the loader may bind it to the hook of a preloaded kvkeep.
            let is_llamas = name.starts_with(b"llama_") || name.starts_with(b"_Z") && !is_delete;
            let address = (self.linked)();
            if is_llamas && !loader::is_beside_us(address) { MISSING } else { address }
        } else {
            let global = Global::of(self.name);
            if !Loaded::pin_llama() {
                // One that is loaded later may bring a ggml of its own.
                return Loaded::with(|all| all.any(self.name, global)).flatten().unwrap_or(MISSING);
            }
            // A program may replace `delete`, together with the `new` that llama.cpp calls.
            let replaced = Some(global.first).filter(|first| is_delete && *first != MISSING);
            let real = || Loaded::with(|all| all.real(self.name, global)).flatten();
            replaced.or_else(real).unwrap_or(MISSING)
        };
        self.address.store(address, Ordering::Relaxed);
        address
    }
}

/// A name that ends in a zero byte, as a C string.
pub const fn c_name(name: &str) -> &CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a symbol's name ends in its only zero byte"),
    }
}

/// Whether llama.cpp is in the same file as we are. The linker has then placed the hooks.
pub(crate) fn is_linked_statically() -> bool {
    let address = crate::linked!("llama_print_system_info")();
    address != MISSING && loader::is_beside_us(address)
}

/// A function that returns the address of the weak symbol `__real_NAME`, or 0.
///
/// In `libkvkeep.so` it is always 0. In `libkvkeep.a` it is what `ld --wrap` makes of that name,
/// and where we have no hook, `install/archive.sh` has taken the prefix off. Other architectures than
/// x86-64 and ARM64 have no `libkvkeep.a`.
#[macro_export]
macro_rules! linked {
    ($name:expr) => {
        || {
            let address: usize;
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            {
                address = 0;
            }
            // SAFETY: this reads an entry of the global offset table.
            #[allow(unused_unsafe)]
            unsafe {
                #[cfg(target_arch = "x86_64")]
                ::std::arch::asm!(
                    concat!(".weak __real_", $name),
                    concat!("mov {0}, [rip + __real_", $name, "@GOTPCREL]"),
                    out(reg) address,
                );
                #[cfg(target_arch = "aarch64")]
                ::std::arch::asm!(
                    concat!(".weak __real_", $name),
                    concat!("adrp {0}, :got:__real_", $name),
                    concat!("ldr {0}, [{0}, :got_lo12:__real_", $name, "]"),
                    out(reg) address,
                );
            }
            address
        }
    };
}

/// The `&'static` [`Symbol`] of this name.
#[macro_export]
macro_rules! symbol {
    ($name:expr) => {{
        static SYMBOL: $crate::sys::Symbol =
            $crate::sys::Symbol::new(concat!($name, "\0"), $crate::linked!($name));
        &SYMBOL
    }};
}

/// Calls the real function of this name and signature. If there is none, the result is zero: only
/// a program that was linked to our hook, without such a llama.cpp, can get that far.
#[macro_export]
macro_rules! call_real {
    ($name:expr, ($($argument:ident: $type:ty),*) $(-> $result:ty)?) => {{
        type Function = unsafe extern "C-unwind" fn($($type),*) $(-> $result)?;
        match $crate::symbol!($name).address() {
            Some(address) => {
                ::std::mem::transmute::<*mut ::std::ffi::c_void, Function>(address.as_ptr())(
                    $($argument),*
                )
            }
            None => ::std::mem::zeroed(),
        }
    }};
}
