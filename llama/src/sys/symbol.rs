//! Finds the real function behind a name that we may define ourselves.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

/// A function of llama.cpp or ggml, looked up when it is first needed.
pub struct Symbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    /// The function whose name is `name`, which ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a symbol's name ends in its only zero byte")
        };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Its address, if a loaded library other than ours has it.
    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Ordering::Relaxed)).or_else(|| {
            // SAFETY: the name is a C string.
            let next = NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) });
            let address = next.or_else(|| self.in_private_libraries())?;
            self.address.store(address.as_ptr(), Ordering::Relaxed);
            Some(address)
        })
    }

    /// A library that was opened with `RTLD_LOCAL` calls our hooks, but `RTLD_NEXT` cannot see it.
    fn in_private_libraries(&self) -> Option<NonNull<c_void>> {
        let ours = library_of(ptr::from_ref(self).cast());
        loaded_libraries().iter().find_map(|library| {
            // SAFETY: both names are C strings, and `RTLD_NOLOAD` runs no code. The handle of the
            // library that has the function stays open, so that its address stays valid.
            unsafe {
                let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                let handle = NonNull::new(handle)?.as_ptr();
                let found = NonNull::new(libc::dlsym(handle, self.name.as_ptr()))
                    .filter(|address| library_of(address.as_ptr()) != ours);
                if found.is_none() {
                    libc::dlclose(handle);
                }
                found
            }
        })
    }
}

/// Calls the real function of this name and signature. If there is none, the result is zero: only
/// a program that looked our hook up by name, without llama.cpp, can get that far.
#[macro_export]
macro_rules! call_real {
    ($name:expr, ($($argument:ident: $type:ty),*) $(-> $result:ty)?) => {{
        static SYMBOL: $crate::sys::Symbol = $crate::sys::Symbol::new(concat!($name, "\0"));
        type Function = unsafe extern "C-unwind" fn($($type),*) $(-> $result)?;
        match SYMBOL.address() {
            Some(address) => {
                ::std::mem::transmute::<*mut ::std::ffi::c_void, Function>(address.as_ptr())(
                    $($argument),*
                )
            }
            None => ::std::mem::zeroed(),
        }
    }};
}

/// The file that an address was loaded from.
pub(crate) fn library_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and on success fills in a name that is a C string.
    let name = unsafe {
        let found = libc::dladdr(address, info.as_mut_ptr()) != 0;
        found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

fn loaded_libraries() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader passes a record with a C string, and our own pointer back.
        let (name, list) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *list.cast::<Vec<CString>>()) };
        if !name.is_empty() {
            list.push(name.into());
        }
        0
    }
    let mut list = Vec::<CString>::new();
    // SAFETY: `add` expects this very list, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut list).cast()) };
    list
}
