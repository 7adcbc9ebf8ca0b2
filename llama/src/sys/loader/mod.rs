//! What the dynamic loader has loaded: which llama.cpp is ours, and which kvkeep leads.
//!
//! A process may hold several copies of llama.cpp, of ggml, and of kvkeep. The first libllama is
//! the one that is cached, and one kvkeep does that while the others only forward.

mod object;
pub mod routing;
mod slot;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod stubs;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod stubs {
    pub static OBSERVER: once_cell::sync::OnceCell<fn(&'static str, [usize; 2])> =
        once_cell::sync::OnceCell::new();

    pub fn stub_for(_name: &str, _function: usize) -> Option<usize> {
        None
    }
}

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::ControlFlow;
use std::{mem, ptr};

use kvkeep_compat::programs::{COUNT_SYMBOLS, REQUEST_SYMBOLS};
use libc::dl_phdr_info;

use self::object::Object;
pub use self::stubs::OBSERVER as UNKNOWN_CALL_OBSERVER;

/// Functions that every version of each library exports, and that we do not hook.
const IN_LLAMA: &CStr = c"llama_print_system_info";
const IN_GGML: &CStr = c"ggml_init";

/// The version of `dlsym` that every glibc for this architecture has, if it is one with that hook.
pub const DLSYM_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
const HOOKS_DLSYM: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// An ELF note that marks every file with kvkeep in it, for other copies and for `kvkeep doctor`.
/// Its words are the sizes of its name and content, its type, and its name.
#[used]
// SAFETY: these are the bytes of a valid note.
#[unsafe(link_section = ".note.kvkeep")]
static NOTE: [u32; 5] = [7, 0, 1, u32::from_ne_bytes(*b"kvke"), u32::from_ne_bytes(*b"ep\0\0")];

/// Shows each loaded file to `see`. Meanwhile no file is loaded or unloaded, so `see` must not call
/// `dlopen` or `dlsym`, which would take the loader's locks in the wrong order.
fn visit<T, F: FnMut(&dl_phdr_info) -> ControlFlow<T>>(see: F) -> Option<T> {
    unsafe extern "C" fn step<T, F: FnMut(&dl_phdr_info) -> ControlFlow<T>>(
        info: *mut dl_phdr_info,
        _: usize,
        state: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a record, and our own pointer back.
        let (info, (see, result)) = unsafe { (&*info, &mut *state.cast::<(F, Option<T>)>()) };
        *result = see(info).break_value();
        result.is_some().into()
    }
    let mut state = (see, None);
    // SAFETY: `step` expects this very state, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step::<T, F>), (&raw mut state).cast()) };
    state.1
}

/// How many files have ever been loaded, and how many unloaded.
fn history() -> (u64, u64) {
    visit(|info| ControlFlow::Break((info.dlpi_adds, info.dlpi_subs))).unwrap_or_default()
}

/// Whether any loaded file passes a test. This does not allocate.
fn any_object(test: impl Fn(Object<'_>) -> bool) -> bool {
    // SAFETY: the object is used during the visit.
    let passes = |info: &dl_phdr_info| test(unsafe { Object::new(info) });
    visit(|info| if passes(info) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .is_some()
}

/// The notes of all loaded files, which hold their build IDs, in an order of their own.
pub fn build_ids() -> Vec<Vec<u8>> {
    let notes = |loaded: &Loaded<'_>| {
        Vec::from_iter(loaded.0.iter().flat_map(|object| object.notes()).map(<[u8]>::to_vec))
    };
    let mut notes = Loaded::with(notes).unwrap_or_default();
    notes.sort_unstable();
    notes
}

/// Whether an address lies in the same file as this code.
pub(super) fn is_beside_us(address: usize) -> bool {
    any_object(|object| object.holds(address) && is_ours(object))
}

fn is_ours(object: Object<'_>) -> bool {
    object.holds(ptr::from_ref(&NOTE).addr())
}

fn has_kvkeep(object: Object<'_>) -> bool {
    object.has_note(bytemuck::bytes_of(&NOTE))
}

/// Whether it is a `libkvkeep.so`, which exports hooks under the real functions' names.
fn is_libkvkeep(object: Object<'_>) -> bool {
    has_kvkeep(object)
        && object.exports(c"ggml_fopen").is_some()
        && object.exports(IN_GGML).is_none()
}

/// What the loader's global scope has under one name.
#[derive(Clone, Copy)]
pub(super) struct Global {
    pub first: usize,
    /// The first behind our own file.
    next: usize,
}

impl Global {
    /// Asks glibc's own `dlsym`, since the name may stand for our hook.
    pub(super) fn of(name: &CStr) -> Self {
        type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
        // SAFETY: all names are C strings, and that is the signature of `dlsym`.
        unsafe {
            let dlsym = match HOOKS_DLSYM {
                true => libc::dlvsym(libc::RTLD_DEFAULT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr()),
                false => libc::dlsym as *mut c_void,
            };
            let dlsym = mem::transmute::<*mut c_void, Option<Dlsym>>(dlsym);
            let find = |scope| dlsym.map_or(0, |dlsym| dlsym(scope, name.as_ptr()).addr());
            let found = Self { first: find(libc::RTLD_DEFAULT), next: find(libc::RTLD_NEXT) };
            // The host must not see our failures.
            libc::dlerror();
            found
        }
    }
}

/// The loaded files, in the order in which they were loaded. The first is the program.
pub(super) struct Loaded<'a>(Vec<Object<'a>>);

impl<'a> Loaded<'a> {
    /// Runs `work` under the rules of [`visit`], and in no two threads at once.
    pub(super) fn with<T>(work: impl FnOnce(&Loaded<'_>) -> T) -> Option<T> {
        let mut work = Some(work);
        visit(|_| {
            let mut objects = Vec::new();
            visit(|info| {
                // SAFETY: the objects are used during the outer visit.
                objects.push(unsafe { Object::new(info) });
                ControlFlow::<()>::Continue(())
            });
            ControlFlow::Break(work.take().map(|work| work(&Loaded(objects))))
        })?
    }

    /// Keeps our libllama loaded from now on, so that its addresses can be remembered. False if
    /// there is none yet.
    pub(super) fn pin_llama() -> bool {
        let path = Self::with(|loaded| Some(loaded.0[loaded.llama()?].path.to_owned())).flatten();
        // SAFETY: the name is a C string, and nothing new is loaded.
        path.is_some_and(|path| unsafe {
            !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null()
        })
    }

    /// The function that a call of `name` from our llama.cpp would reach if there were no kvkeep.
    pub(super) fn real(&self, name: &CStr, global: Global) -> Option<usize> {
        let llama = self.llama()?;
        // What stands before us forwards to us by itself, unless llama.cpp stands between.
        let before = if self.is_in_front() { global.next } else { global.first };
        let wraps = |object: &Object<'_>| object.holds(before) && !is_libkvkeep(*object);
        if self.0[1..llama].iter().any(wraps) { Some(before) } else { self.provided(name) }
    }

    /// The function of this name in our libllama and its dependencies, or in the server's library.
    fn provided(&self, name: &CStr) -> Option<usize> {
        let mut of_server = REQUEST_SYMBOLS.iter().chain(&COUNT_SYMBOLS);
        if of_server.any(|symbol| symbol.as_bytes() == name.to_bytes()) {
            let links_llama = |index: &usize| self.own(*index, IN_LLAMA).is_some();
            return (1..self.0.len()).filter(links_llama).find_map(|index| self.own(index, name));
        }
        self.own(self.llama()?, name)
    }

    /// Some function of this name, for a process that has ggml and no llama.cpp.
    pub(super) fn any(&self, name: &CStr, global: Global) -> Option<usize> {
        self.next(global).or_else(|| (1..self.0.len()).find_map(|index| self.own(index, name)))
    }

    fn next(&self, global: Global) -> Option<usize> {
        Some(global.next).filter(|&next| next != 0 && !self.is_hook(next))
    }

    /// The index of our libllama.
    fn llama(&self) -> Option<usize> {
        (1..self.0.len()).find(|&index| self.0[index].exports(IN_LLAMA).is_some())
    }

    /// Whether the loader finds our exported hooks before any llama.cpp.
    fn is_in_front(&self) -> bool {
        let first = self.0.iter().find(|&&it| is_ours(it) || it.exports(IN_LLAMA).is_some());
        first.is_some_and(|&first| is_ours(first) && is_libkvkeep(first))
    }

    /// Whether we are the copy that caches. One that is linked in goes before a `libkvkeep.so`,
    /// since the program's calls reach it first.
    fn leads(&self) -> bool {
        let copies = self.0.iter().copied().filter(|&object| has_kvkeep(object));
        copies.min_by_key(|&copy| is_libkvkeep(copy)).is_none_or(is_ours)
    }

    /// Whether an address lies in any `libkvkeep.so`.
    fn is_hook(&self, address: usize) -> bool {
        self.holder(address).is_some_and(is_libkvkeep)
    }

    fn holder(&self, address: usize) -> Option<Object<'a>> {
        self.0.iter().copied().find(|object| object.holds(address))
    }

    /// The first function of this name in a file and its dependencies that is not a hook.
    fn own(&self, index: usize, name: &CStr) -> Option<usize> {
        let mut scope = vec![index];
        let mut searched = 0;
        while let Some(&index) = scope.get(searched) {
            let object = self.0[index];
            if let Some(found) = object.exports(name).filter(|_| !is_libkvkeep(object)) {
                return Some(found);
            }
            for needed in object.needs() {
                let index = self.0.iter().position(|object| object.answers_to(needed));
                scope.extend(index.filter(|index| !scope.contains(index)));
            }
            searched += 1;
        }
        None
    }
}
