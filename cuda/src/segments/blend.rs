//! The launcher of `kernels/blend.cu`.

use bytemuck::{Pod, Zeroable};
use kvkeep_engine::kernels::{Blend, Factors, Tile};
use rustc_hash::FxHashMap;

use super::{KernelRows, launches};
use crate::catalogue::{BLEND, Launcher, THREADS};
use crate::driver::Result;
use crate::staging::Slot;
use crate::tables::Tables;

/// The blocks that share a target.
const SHARES: u32 = 8;
/// A launch of so many targets fills a large GPU, which then works while the next one is described.
const LAUNCH_BLENDS: usize = 128;

/// The kernel's `Term`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelTerm {
    tile: KernelRows,
    factors: u64,
    is_by_column: u64,
}

/// The kernel's `Blend`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelBlend {
    base: KernelRows,
    target: KernelRows,
    terms: u64,
    rows: u32,
    values: u32,
    term_count: u32,
    alike: u32,
}

/// # Safety
///
/// That of [`kvkeep_engine::kernels::Kernels::blend`], on the launcher's GPU.
pub(crate) unsafe fn run(launcher: &Launcher, blends: &[Blend]) -> Result<()> {
    let Launcher { current, catalogue, staging } = launcher;
    let start = |blends: &&[Blend], Slot { stream, host, device }: &mut Slot| {
        let tables = Tables::new(host, device.address(), 0);
        let mut writer = Writer { tables, factors: FxHashMap::default(), terms: Vec::new() };
        let table = Vec::from_iter(blends.iter().map(|blend| writer.blend(blend)));
        let argument = writer.tables.push(&table);
        let end = writer.tables.end();
        let grid = (blends.len() as u32, SHARES);
        // SAFETY: the tables fit the slot, which the pipeline leaves alone until the stream is
        // idle. The caller answers for the tiles.
        unsafe {
            stream.upload(current, device.address(), &host[..end])?;
            stream.launch(current, catalogue.function(BLEND), grid, THREADS, argument)
        }
    };
    let launches = blends.chunks(LAUNCH_BLENDS).flat_map(|blends| launches(blends, room));
    staging.pipeline(current, &Vec::from_iter(launches), start, |_, _| {})
}

/// The most that a blend's tables take.
fn room(blend: &Blend) -> usize {
    let factors = |(_, factors): &(Tile, Factors)| Tables::room::<f32>(factors.all().len());
    let all = blend.terms.iter().map(factors).sum::<usize>();
    size_of::<KernelBlend>() + Tables::room::<KernelTerm>(blend.terms.len()) + all
}

struct Writer<'a> {
    tables: Tables<'a>,
    /// Where each list of factors went. Many tiles share one.
    factors: FxHashMap<*const [f32], u64>,
    terms: Vec<KernelTerm>,
}

impl Writer<'_> {
    fn blend(&mut self, blend: &Blend) -> KernelBlend {
        let &Blend { rows, values, base, ref terms, target } = blend;
        self.terms.clear();
        for &(tile, factors) in terms {
            let all = factors.all();
            let term = KernelTerm {
                tile: KernelRows::of(tile, values),
                factors: *self.factors.entry(all).or_insert_with(|| self.tables.push(all)),
                is_by_column: matches!(factors, Factors::ByColumn(_)).into(),
            };
            self.terms.push(term);
        }
        let terms = &self.terms;
        let is_alike = |term: &&KernelTerm| {
            term.tile.element == terms[0].tile.element && term.tile.has_octets()
        };
        KernelBlend {
            base: KernelRows::of(base, values),
            target: KernelRows::of(target, values),
            terms: self.tables.push(terms),
            rows: rows as u32,
            values: values as u32,
            term_count: terms.len() as u32,
            alike: terms.iter().take_while(is_alike).count() as u32,
        }
    }
}
