//! Tells, without starting a program, whether kvkeep reaches the llama.cpp in it.

mod elf;
mod loader;

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

use self::elf::Elf;
use self::loader::Libraries;

/// Every libllama exports one of these, as does libkvkeep.
const LLAMA_FUNCTIONS: [&str; 2] = ["llama_process", "llama_decode"];
/// A function of every libllama that libkvkeep lacks.
const UNHOOKED_FUNCTION: &str = "llama_print_system_info";
/// A function of ggml that libllama calls, and that libkvkeep must come between.
const GGML_FUNCTION: &str = "ggml_backend_sched_graph_compute_async";
/// The function of ggml by which llama.cpp writes its KV cache, since about b6070.
const ROWS_FUNCTION: &str = "ggml_set_rows";
/// A name in libllama's log messages and in no other part of llama.cpp. It survives stripping.
const LLAMA_STRING: &str = "llama_model_loader";

/// The builds that a preload reaches, or that need none.
const WORKING_BUILDS: &str = "use conda-forge's package (`conda install -c conda-forge llama.cpp`), \
    or build llama.cpp with `cmake -B build -DBUILD_SHARED_LIBS=ON && cmake --build build`, or \
    statically with -DCMAKE_PROJECT_llama.cpp_INCLUDE=PREFIX/share/kvkeep/llama.cmake";

/// What a preload will do for a program.
#[expect(missing_docs, reason = "each variant describes its field")]
pub enum Verdict {
    /// The program calls llama.cpp through this shared library.
    Reachable { libllama: PathBuf },
    /// The program caches with or without a preload.
    BuiltIn,
    /// The program runs, but uncached.
    Unreachable(Obstacle),
    /// The program does not run at all, for this reason.
    CannotStart(String),
    /// Only running the program would tell, for this reason.
    Unknown(String),
}

/// What keeps a preload from a program's llama.cpp.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant has its message")]
pub enum Obstacle {
    #[error(
        "it is statically linked, so it loads no preload (programs that it starts still can); \
         {WORKING_BUILDS}"
    )]
    FullyStatic,
    #[error("llama.cpp is linked into it statically; {WORKING_BUILDS}")]
    StaticLlama,
    #[error(
        "ggml is linked statically into {}; {WORKING_BUILDS}",
        libllama.display()
    )]
    StaticGgml { libllama: PathBuf },
    #[error("{} is too old: kvkeep needs b6191 or later", libllama.display())]
    TooOld { libllama: PathBuf },
    #[error("it {0}, so the loader ignores LD_PRELOAD; run a plain copy of it")]
    Privileged(&'static str),
    #[error("it is built for another architecture than {}", env::consts::ARCH)]
    OtherArchitecture,
    #[error("it is loaded by {}, and libkvkeep needs glibc; use a glibc build", loader.display())]
    OtherLibc { loader: PathBuf },
}

/// Finds the file that `execvp` would try for `name`. It may turn out not to be executable.
pub fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| path.exists());
    }
    let search = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let files = env::split_paths(&search).map(|dir| dir.join(name)).filter(|path| path.is_file());
    files.min_by_key(|path| !is_executable(path))
}

/// Examines the program that a command names.
pub fn examine(name: &OsStr) -> Verdict {
    match find(name) {
        None => Verdict::CannotStart("command not found".into()),
        Some(path) if !is_executable(&path) => Verdict::CannotStart("it is not executable".into()),
        Some(path) => {
            examine_file(&path).unwrap_or_else(|why| Verdict::Unknown(format!("{why:#}")))
        }
    }
}

/// Whether the program that a command names was built with AddressSanitizer, or has it preloaded.
pub fn has_address_sanitizer(name: &OsStr) -> bool {
    let program = find(name).filter(|path| is_executable(path)).map(|path| elf::open(&path));
    let is_built_with_it = |program: &Elf| program.imports("__asan_init").unwrap_or(false);
    matches!(program, Some(Ok(elf::Kind::Native(program))) if is_built_with_it(&program))
        || env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("asan"))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

fn examine_file(path: &Path) -> Result<Verdict> {
    let program = match elf::open(path)? {
        elf::Kind::Native(program) => program,
        elf::Kind::Foreign => return Ok(Verdict::Unreachable(Obstacle::OtherArchitecture)),
        elf::Kind::NotElf => return Ok(wrapper("it is a script")),
    };
    let Some(loader) = program.interpreter()? else {
        return static_verdict(&program, Obstacle::FullyStatic);
    };
    if !loader::is_glibc(&loader) {
        return Ok(Verdict::Unreachable(Obstacle::OtherLibc { loader }));
    }
    let verdict = match loader::libraries(&loader, path)? {
        Libraries::Found(libraries) => examine_linkage(&program, libraries)?,
        Libraries::Missing(complaint) => return Ok(Verdict::CannotStart(complaint)),
    };
    Ok(match (loader::privilege(path)?, verdict) {
        (None, verdict) | (_, verdict @ Verdict::BuiltIn) => verdict,
        (Some(privilege), _) => Verdict::Unreachable(Obstacle::Privileged(privilege)),
    })
}

/// For a file that has llama.cpp inside it, where only the linker can have placed the hooks.
fn static_verdict(file: &Elf, obstacle: Obstacle) -> Result<Verdict> {
    Ok(match file.has_kvkeep()? {
        true => Verdict::BuiltIn,
        false => Verdict::Unreachable(obstacle),
    })
}

fn defines_any(file: &Elf, functions: &[&str]) -> Result<bool> {
    functions.iter().try_fold(false, |found, function| Ok(found || file.defines(function)?))
}

/// Follows the loader, which takes a symbol from the program first, then from each library in turn.
fn examine_linkage(program: &Elf, libraries: Vec<PathBuf>) -> Result<Verdict> {
    if defines_any(program, &LLAMA_FUNCTIONS)? {
        return static_verdict(program, Obstacle::StaticLlama);
    }
    let mut has_kvkeep = program.has_kvkeep()?;
    let mut llama = None;
    for path in libraries {
        let elf::Kind::Native(library) = elf::open(&path)? else { continue };
        let context = || format!("cannot read {}", path.display());
        let has_hooks = library.has_kvkeep().with_context(context)?;
        has_kvkeep |= has_hooks;
        let signs = if has_hooks { &[UNHOOKED_FUNCTION][..] } else { &LLAMA_FUNCTIONS };
        if llama.is_none() && defines_any(&library, signs).with_context(context)? {
            llama = Some((library, path));
        }
    }
    let Some((library, libllama)) = llama else {
        return match program.has_c_string(LLAMA_STRING)? {
            true => static_verdict(program, Obstacle::StaticLlama),
            false => Ok(wrapper("it does not link llama.cpp")),
        };
    };
    Ok(if !library.imports(GGML_FUNCTION)? {
        static_verdict(&library, Obstacle::StaticGgml { libllama })?
    } else if library.defines(UNHOOKED_FUNCTION)? && !library.imports(ROWS_FUNCTION)? {
        Verdict::Unreachable(Obstacle::TooOld { libllama })
    } else if has_kvkeep {
        Verdict::BuiltIn
    } else {
        Verdict::Reachable { libllama }
    })
}

fn wrapper(what: &str) -> Verdict {
    Verdict::Unknown(format!(
        "{what}; a libllama that it opens itself is cached, and programs that it starts inherit \
         the preload"
    ))
}
