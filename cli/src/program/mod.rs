//! Tells, without starting a program, whether a preload reaches the llama.cpp in it.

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

/// A function that every libllama exports.
const LLAMA_FUNCTION: &str = "llama_decode";
/// A function of ggml that libllama calls, and that libkvkeep must come between.
const GGML_FUNCTION: &str = "ggml_backend_sched_graph_compute_async";
/// A name in libllama's log messages and in no other part of llama.cpp. It survives stripping.
const LLAMA_STRING: &str = "llama_model_loader";

/// What a preload will do for a program.
pub enum Verdict {
    /// The program calls llama.cpp through this shared library.
    Reachable { libllama: PathBuf },
    /// The program runs, but uncached.
    Unreachable(Obstacle),
    /// The program does not run at all, for this reason.
    CannotStart(String),
    /// Only running the program would tell, for this reason.
    Unknown(String),
}

/// What keeps a preload from a program's llama.cpp.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "it is statically linked, so it loads no preload (programs that it starts still can); \
         build llama.cpp with -DBUILD_SHARED_LIBS=ON"
    )]
    FullyStatic,
    #[error("llama.cpp is linked into it statically; rebuild it with -DBUILD_SHARED_LIBS=ON")]
    StaticLlama,
    #[error(
        "ggml is linked statically into {}; rebuild it with -DBUILD_SHARED_LIBS=ON",
        libllama.display()
    )]
    StaticGgml { libllama: PathBuf },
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
        return Ok(Verdict::Unreachable(Obstacle::FullyStatic));
    };
    if !loader::is_glibc(&loader) {
        return Ok(Verdict::Unreachable(Obstacle::OtherLibc { loader }));
    }
    if let Some(privilege) = loader::privilege(path)? {
        return Ok(Verdict::Unreachable(Obstacle::Privileged(privilege)));
    }
    match loader::libraries(&loader, path)? {
        Libraries::Found(libraries) => examine_linkage(&program, libraries),
        Libraries::Missing(complaint) => Ok(Verdict::CannotStart(complaint)),
    }
}

/// Follows the loader, which takes a symbol from the program first, then from each library in turn.
fn examine_linkage(program: &Elf, libraries: Vec<PathBuf>) -> Result<Verdict> {
    if program.defines(LLAMA_FUNCTION)? {
        return Ok(Verdict::Unreachable(Obstacle::StaticLlama));
    }
    for path in libraries {
        let elf::Kind::Native(library) = elf::open(&path)? else { continue };
        let context = || format!("cannot read {}", path.display());
        if library.defines(LLAMA_FUNCTION).with_context(context)? {
            return Ok(if library.imports(GGML_FUNCTION).with_context(context)? {
                Verdict::Reachable { libllama: path }
            } else {
                Verdict::Unreachable(Obstacle::StaticGgml { libllama: path })
            });
        }
    }
    if program.has_c_string(LLAMA_STRING)? {
        return Ok(Verdict::Unreachable(Obstacle::StaticLlama));
    }
    Ok(wrapper("it does not link llama.cpp"))
}

fn wrapper(what: &str) -> Verdict {
    Verdict::Unknown(format!(
        "{what}; programs that it starts inherit the preload, but a libllama that it opens with \
         dlopen is out of reach"
    ))
}
