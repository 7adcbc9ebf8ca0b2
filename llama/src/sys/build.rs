//! What tells one build of llama.cpp from another, where it does not know its commit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs, slice};

/// The SHA-256 of a static libllama, which `install/embed.sh` puts into it in hexadecimal.
/// All programs that link it then share their rows.
pub fn checksum() -> Option<String> {
    let digits = crate::linked!("kvkeep_llama_checksum")() as *const u8;
    // SAFETY: if the symbol is defined, it has that many bytes.
    let digits = (!digits.is_null()).then(|| unsafe { slice::from_raw_parts(digits, 64) })?;
    Some(String::from_utf8_lossy(digits).into())
}

/// The file that holds llama.cpp's code. The loader's name for it may be relative to an earlier
/// working folder, and the program has none. A file that was replaced has a name that is not found.
pub fn file() -> Option<PathBuf> {
    let address = crate::symbol!("llama_print_system_info").address()?.addr().get();
    let maps = fs::read("/proc/self/maps").ok()?;
    let path = maps.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let path = OsStr::from_bytes(fields.nth(4)?.trim_ascii_start());
        (start?..end?).contains(&address).then(|| PathBuf::from(path))
    })?;
    // This link still leads to a program that was replaced.
    Some(if env::current_exe().is_ok_and(|exe| exe == path) {
        "/proc/self/exe".into()
    } else {
        path
    })
}
