//! The settings, and how they are read from `KVKEEP_*` variables.

mod address;
mod anchors;
mod remote;
mod reuse;
mod setting;
mod source;

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::time::Duration;
use std::{env, fmt};

pub use self::address::parse_address;
pub use self::anchors::AnchorConfig;
use self::remote::parse_deadline;
pub use self::remote::{REMOTE, REMOTE_CA, RemoteConfig, RemoteUrl, StoreKind, parse_remote};
pub use self::reuse::{DEFAULT_REUSE_HEAD, DEFAULT_REUSE_TAIL, Reuse};
use self::reuse::{parse_reuse, parse_tokens};
pub use self::setting::{Setting, Value};
use self::setting::{canonical, parse_text, settings, verbatim};
pub use self::source::ConfigError;
use self::source::Source;
use crate::memory_limit;

/// The folder's budget unless one is given or remembered, or the folder is larger.
pub const DEFAULT_DISK: u64 = 20 << 30;
/// The most tokens in a block unless a size is given.
pub const DEFAULT_BLOCK_SIZE: usize = 256;
/// The largest block size. It bounds a file's header and the buffer that a block is built in.
pub const MAX_BLOCK_SIZE: usize = 4096;
/// A page of a GPU.
const MIN_GPU_BYTES: u64 = 2 << 20;

/// The setting of [`Config::dir`].
pub const DIR: Setting = Setting {
    name: "dir",
    variable: "KVKEEP_DIR",
    value: Value::Path("PATH"),
    help: "The cache folder [default: ~/.cache/kvkeep]",
    default: String::new,
    check: parse_text,
};

settings! {
    /// How a process caches. Budgets are in bytes.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Config {
        /// The cache folder.
        dir: PathBuf,
        /// The store that hosts share, if there is one.
        remote: Option<RemoteConfig>,
    }

    /// The folder's budget, such as 512MiB or 20G, which it remembers; 0 turns it off for this run
    /// [default: the last one given, or else 20GiB or the folder's size]
    disk: Option<u64> = "";
    "disk", "KVKEEP_DISK", Value::Number("SIZE"), canonical(parse_size);

    /// How long the folder may keep a request waiting before its prompt is computed
    disk_deadline: Duration = "500ms";
    "disk-deadline", "KVKEEP_DISK_DEADLINE", Value::Number("TIME"), verbatim(parse_deadline);

    /// The budget of a pool in the process's own memory; 0 turns it off
    /// [default: 0, or with CUDA an eighth of the memory, up to 4GiB]
    ram: Option<u64> = "";
    "ram", "KVKEEP_RAM", Value::Number("SIZE"), canonical(parse_size);

    /// The budget of a pool on each NVIDIA GPU; a fraction such as 0.85 caps the use of the whole card
    gpu: GpuBudget = 0;
    "gpu", "KVKEEP_GPU", Value::Number("SIZE|FRACTION"), canonical(parse_gpu_budget);

    /// Share only with processes that give the same name
    namespace: String = "";
    "namespace", "KVKEEP_NAMESPACE", Value::Text("NAME"), verbatim(parse_text);

    /// The most tokens in a block
    block_size: usize = DEFAULT_BLOCK_SIZE;
    "block-size", "KVKEEP_BLOCK_SIZE", Value::Number("TOKENS"), canonical(parse_block_size);

    /// How rows are kept: native is lossless, and q8_0 takes about half of f16's bytes
    store_type: StoreType = "native";
    "store-type", "KVKEEP_STORE_TYPE", Value::Text("native|q8_0"), canonical(parse_store_type);

    /// shifted also reuses text that has moved or lies behind a change, which is approximate
    reuse: Reuse = "exact";
    "reuse", "KVKEEP_REUSE", Value::Text("exact|shifted"), canonical(parse_reuse);

    /// With --reuse shifted, compute this many first tokens of each moved run again
    reuse_head: usize = DEFAULT_REUSE_HEAD;
    "reuse-head", "KVKEEP_REUSE_HEAD", Value::Number("TOKENS"), canonical(parse_tokens);

    /// With --reuse shifted, never take this many last tokens of a prompt from a moved run
    reuse_tail: usize = DEFAULT_REUSE_TAIL;
    "reuse-tail", "KVKEEP_REUSE_TAIL", Value::Number("TOKENS"), canonical(parse_tokens);

    /// Compact the pools and a unified KV cache once this share of them is holes; negative never
    /// does. Also -dt
    defrag_thold: f64 = 0.1;
    "defrag-thold", "KVKEEP_DEFRAG_THOLD", Value::Number("F"), canonical(parse_defrag_thold);

    /// Never serve, and delete, what has not been used for this long, such as 12h or 7d
    expire: Option<Duration> = "never";
    "expire", "KVKEEP_EXPIRE", Value::Number("AGE"), verbatim(parse_expiry);

    /// Pin what this process sees, or only the first TOKENS of each prompt, until `kvkeep unpin`;
    /// pins get up to half the budget
    pin: usize = "";
    "pin", "KVKEEP_PIN", Value::NumberOrAll("TOKENS"), canonical(parse_pin);

    /// Serve Prometheus metrics at a port on loopback, or at IP:PORT
    metrics: Option<SocketAddr> = "";
    "metrics", "KVKEEP_METRICS", Value::Number("ADDRESS"), canonical(parse_address);
}

/// How rows are encoded in the tiers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoreType {
    /// As llama.cpp keeps them, which is lossless.
    #[default]
    Native,
    /// Rows of f16, bf16 and f32 are quantized.
    Q8_0,
}

/// As [`parse_store_type`] reads it.
impl fmt::Display for StoreType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Q8_0 => "q8_0",
        })
    }
}

/// How much of a GPU's memory its pool may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuBudget {
    /// This many bytes.
    Bytes(u64),
    /// Whatever keeps all programs together within this part of the card.
    Fraction(f64),
}

impl GpuBudget {
    /// No pool.
    pub const OFF: Self = Self::Bytes(0);
}

impl Default for GpuBudget {
    fn default() -> Self {
        Self::OFF
    }
}

/// As [`parse_gpu_budget`] reads it.
impl fmt::Display for GpuBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => bytes.fmt(f),
            Self::Fraction(fraction) => fraction.fmt(f),
        }
    }
}

impl Config {
    /// The default settings, for a cache in `dir`.
    pub fn new(dir: PathBuf) -> Self {
        Self::with_defaults(dir, None)
    }

    /// Reads the `KVKEEP_*` variables. An empty one counts as unset.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_settings(&[])
    }

    /// The same, where these settings come first. Each has its option's name, such as `block-size`.
    pub fn from_settings(settings: &[(&str, &OsStr)]) -> Result<Self, ConfigError> {
        let mut source = Source(settings.into());
        let no_dir = |problem: String| ConfigError { name: DIR.variable.into(), problem };
        let dir = source
            .take(DIR.variable)
            .map(|(_, dir)| PathBuf::from(dir))
            .or_else(default_dir)
            .ok_or_else(|| no_dir("not set, and there is no home folder to default to".into()))?;
        // The host may change its working directory later.
        let dir = path::absolute(dir).map_err(|e| no_dir(e.to_string()))?;
        let mut config = Self::new(dir).read_settings(&mut source)?;
        config.remote = RemoteConfig::read(&mut source)?;
        source.finish().map(|()| config)
    }

    /// Reads only [`Self::SETTINGS`], for a caller that needs no folder and no remote store.
    pub fn with_settings(self, settings: &[(&str, &OsStr)]) -> Result<Self, ConfigError> {
        self.read_settings(&mut Source(settings.into()))
    }
}

/// The user's cache folder: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn user_cache_dir() -> Option<PathBuf> {
    let xdg = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    xdg.or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// The cache folder unless one is given.
pub fn default_dir() -> Option<PathBuf> {
    Some(user_cache_dir()?.join("kvkeep"))
}

/// The RAM pool's budget with a GPU, unless one is given. Pinned memory cannot be swapped out, so
/// it is a small part of what the process may use.
pub fn default_pinned_ram() -> u64 {
    (memory_limit::of_process() / 8).min(4 << 30)
}

/// Reads a size in bytes. `G` and `GB` are powers of 1000, and `GiB` is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim())
        .map_err(|_| "expected a size such as 512MiB, 20G, 1.5 gb or a number of bytes".into())
}

/// Reads a size, or a fraction above 0 and up to 1.
pub fn parse_gpu_budget(text: &str) -> Result<GpuBudget, String> {
    match (text.trim().parse::<f64>(), parse_size(text)) {
        (Ok(fraction), _) if fraction > 0.0 && fraction <= 1.0 => Ok(GpuBudget::Fraction(fraction)),
        // 85 is more likely a percentage, and 8 a missing unit, than a pool without a single page.
        (_, Ok(bytes @ (0 | MIN_GPU_BYTES..))) => Ok(GpuBudget::Bytes(bytes)),
        _ => Err("expected 0, a size from 2MiB on such as 8GiB, or a fraction such as 0.85".into()),
    }
}

/// Reads a block size in tokens.
pub fn parse_block_size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=MAX_BLOCK_SIZE).contains(size));
    size.ok_or_else(|| format!("expected a number of tokens from 1 to {MAX_BLOCK_SIZE}"))
}

/// Reads `native` or `q8_0`, in any letter case.
pub fn parse_store_type(text: &str) -> Result<StoreType, String> {
    let is_named = |kind: &StoreType| text.trim().eq_ignore_ascii_case(&kind.to_string());
    let found = [StoreType::Native, StoreType::Q8_0].into_iter().find(is_named);
    found.ok_or_else(|| "expected native or q8_0".into())
}

/// Reads a share up to 1, or any negative number.
pub fn parse_defrag_thold(text: &str) -> Result<f64, String> {
    let share = text.trim().parse().ok().filter(|share: &f64| share.is_finite() && *share <= 1.0);
    share.ok_or_else(|| "expected a share from 0 to 1 such as 0.1, or a negative number".into())
}

/// Reads a length of time, which has to have a unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "expected a time with its unit, such as 90s, 30m, 12h, 7d or 2w".into())
}

/// Reads an age of at least a second, or `never`, which 0 stands for too.
pub fn parse_expiry(text: &str) -> Result<Option<Duration>, String> {
    if text.trim() == "0" || text.trim().eq_ignore_ascii_case("never") {
        return Ok(None);
    }
    let age = parse_duration(text).ok().filter(|age| age.as_secs() > 0);
    age.map(Some)
        .ok_or_else(|| "expected an age from 1s on such as 30m, 12h or 7d, or never".into())
}

/// Reads a number of tokens, or `all`.
pub fn parse_pin(text: &str) -> Result<usize, String> {
    let all = text.trim().eq_ignore_ascii_case("all").then_some(usize::MAX);
    all.or_else(|| text.trim().parse().ok())
        .ok_or_else(|| "expected a number of tokens, or all".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_has_a_valid_default_and_a_variable_that_follows_from_its_name() {
        let special = [&DIR, &REMOTE, &REMOTE_CA];
        for setting in Config::SETTINGS.iter().chain(RemoteConfig::SETTINGS).chain(special) {
            let name = setting.name;
            assert_eq!(
                setting.variable,
                format!("KVKEEP_{}", name.to_uppercase().replace('-', "_"))
            );
            let default = (setting.default)();
            assert!(default.is_empty() || (setting.check)(&default).is_ok(), "{name}");
        }
        let Config { disk, block_size, defrag_thold, pin, .. } = Config::new(PathBuf::new());
        assert_eq!((disk, block_size, defrag_thold, pin), (None, 256, 0.1, 0));
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            ("20G", 20_000_000_000),
            ("1.5 gb", 1_500_000_000),
            (" 2 gib ", 2 << 30),
            ("4096", 4096),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "lots", "-1", "1,5G", "5 parsecs", "G", "NaN", "99999999999 TB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_gpus_budget_is_a_size_or_a_fraction_and_reads_back_as_it_is_printed() {
        use GpuBudget::{Bytes, Fraction};
        for (text, budget) in [
            ("0", GpuBudget::OFF),
            ("0.0", GpuBudget::OFF),
            (" 0.85 ", Fraction(0.85)),
            ("1", Fraction(1.0)),
            ("0.5GiB", Bytes(1 << 29)),
            ("2097152", Bytes(2 << 20)),
        ] {
            assert_eq!(parse_gpu_budget(text), Ok(budget), "{text}");
            assert_eq!(parse_gpu_budget(&budget.to_string()), Ok(budget), "{text}");
        }
        for text in ["", "85", "85%", "1.5", "-0.5", "1MiB", "NaN", "inf"] {
            assert!(parse_gpu_budget(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_expiry_is_a_time_with_its_unit_or_never() {
        for (text, seconds) in [("7d", 604_800), (" 1h 30m ", 5400), ("1.5 hours", 5400), ("1s", 1)]
        {
            assert_eq!(parse_expiry(text), Ok(Some(Duration::from_secs(seconds))), "{text}");
        }
        assert_eq!(["0", "Never"].map(parse_expiry), [Ok(None), Ok(None)]);
        for text in ["", "7", "-1d", "5ms", "soon", "99999999999999999999d"] {
            assert!(parse_expiry(text).is_err(), "{text}");
        }
    }

    #[test]
    fn block_sizes_have_limits() {
        assert_eq!(parse_block_size("100"), Ok(100));
        for text in ["0", "4097", "-1", "1.5"] {
            assert!(parse_block_size(text).is_err(), "{text}");
        }
    }
}
