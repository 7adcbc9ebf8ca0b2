//! The hook on `dlsym`, for programs that open libllama themselves and ask it for its functions.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` find depends on who calls, which glibc tells by the return
//! address. So the hook is written in assembly, and leaves by a jump. `dlopen` has no hook at all.
//!
//! Sanitizers and allocators call `dlsym` before they can serve anyone. Their calls never get as
//! far as compiled code, which might call them back.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem;
use std::sync::atomic::{AtomicPtr, Ordering};

use kvkeep_llama::sys::{DLSYM_VERSION, routing};

use super::table;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The next `dlsym`, which is glibc's unless another preload hooks it too.
static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// The addresses of the C strings by which that is found.
static NAMES: [&u8; 2] = [&c"dlsym".to_bytes()[0], &DLSYM_VERSION.to_bytes()[0]];

register!(dlsym, "dlsym");

/// Sets [`NEXT`] at the first call. Then it goes to [`look_up`] with a handle, or with
/// `RTLD_DEFAULT` and a name that begins with `ll`, and else to `NEXT`. A fully static program
/// has no `dlsym` to be found, and neither has anything that Rust's library would ask it for.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "cmp qword ptr [rip + {next}], 0",
        "jne 3f",
        "push rdi; push rsi; push rbx",
        "xor edi, edi; mov rsi, [rip + {names}]; mov rdx, [rip + {names} + 8]",
        "call {dlvsym}@PLT",
        "mov rbx, rax; test rax, rax; jz 6f",
        "mov rdi, -1; mov rsi, [rip + {names}]",
        "call rbx",
        "test rax, rax; cmovz rax, rbx",
        "mov [rip + {next}], rax",
        "pop rbx; pop rsi; pop rdi",
        "3: cmp rdi, -1; je 5f",
        "test rdi, rdi; jnz 4f",
        "cmp byte ptr [rsi], 0x6c; jne 5f",
        "cmp byte ptr [rsi + 1], 0x6c; jne 5f",
        "4: mov rdx, [rsp]",
        "push rdi; push rsi; push rsi",
        "call {look_up}",
        "pop rsi; pop rsi; pop rdi",
        "cmp rax, -1; je 5f",
        "ret",
        "5: jmp [rip + {next}]",
        "6: pop rbx; pop rsi; pop rdi; ret",
        next = sym NEXT,
        names = sym NAMES,
        dlvsym = sym libc::dlvsym,
        look_up = sym look_up,
    )
}

/// The same for ARM.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "stp x29, x30, [sp, #-48]!; stp x0, x1, [sp, #16]",
        "adrp x16, {next}; ldr x16, [x16, :lo12:{next}]",
        "cbnz x16, 3f",
        "mov x0, #0; adrp x1, {names}; add x1, x1, :lo12:{names}; ldp x1, x2, [x1]",
        "bl {dlvsym}; cbz x0, 6f",
        "str x0, [sp, #32]; mov x16, x0",
        "mov x0, #-1; adrp x1, {names}; ldr x1, [x1, :lo12:{names}]",
        "blr x16",
        "ldr x16, [sp, #32]; cmp x0, #0; csel x0, x16, x0, eq",
        "adrp x16, {next}; str x0, [x16, :lo12:{next}]",
        "ldp x0, x1, [sp, #16]",
        "3: cmn x0, #1; b.eq 5f",
        "cbnz x0, 4f",
        "ldrb w16, [x1]; cmp w16, #0x6c; b.ne 5f",
        "ldrb w16, [x1, #1]; cmp w16, #0x6c; b.ne 5f",
        "4: ldr x2, [sp, #8]",
        "bl {look_up}",
        "cmn x0, #1; b.eq 5f",
        "6: ldp x29, x30, [sp], #48; ret",
        "5: ldp x0, x1, [sp, #16]; ldp x29, x30, [sp], #48",
        "adrp x16, {next}; ldr x16, [x16, :lo12:{next}]; br x16",
        next = sym NEXT,
        names = sym NAMES,
        dlvsym = sym libc::dlvsym,
        look_up = sym look_up,
    )
}

/// What [`look_up`] returns to leave a call to the next `dlsym`.
const NOT_OURS: usize = usize::MAX;

/// A lookup that fails calls these, so none may be tried for a caller that is still looking for them.
const ALLOCATOR: [&CStr; 4] = [c"malloc", c"calloc", c"realloc", c"free"];

/// A program asks for a function of every library that it opens before it runs any of them, so
/// this is also the moment to route that library's calls.
unsafe extern "C" fn look_up(handle: *mut c_void, name: *const c_char, caller: usize) -> usize {
    // SAFETY: the name is a C string, and the hook has set `NEXT` to a `dlsym`.
    let (wanted, next) = unsafe {
        (CStr::from_ptr(name), mem::transmute::<*mut c_void, Dlsym>(NEXT.load(Ordering::Relaxed)))
    };
    let is_wanted = |hook: &&routing::Hook| hook.name == wanted && wanted != c"dlsym";
    let hook = table::all().iter().find(is_wanted);
    // SAFETY: that is the caller's own handle. It must not see our failures.
    let has = |name: &CStr| unsafe {
        let found = next(handle, name.as_ptr());
        libc::dlerror();
        !found.is_null()
    };
    let may_have_ggml = || match handle == libc::RTLD_DEFAULT {
        true => wanted.to_bytes().starts_with(b"llama_"),
        false => !ALLOCATOR.contains(&wanted) && routing::concerns_us(has),
    };
    if hook.is_some() || may_have_ggml() {
        routing::update(table::all());
    }
    // SAFETY: these are the caller's own arguments.
    let find = || unsafe { next(handle, name) }.addr();
    let Some(hook) = hook else { return routing::stub_for(wanted, find).unwrap_or(NOT_OURS) };
    let found = find();
    match routing::answer(hook, found, caller) {
        Some(answer) if answer == found => NOT_OURS,
        Some(answer) => answer,
        // SAFETY: the name is a C string. This fails, and so tells `dlerror` what is missing.
        None => unsafe { next(libc::RTLD_NEXT, name) }.addr(),
    }
}
