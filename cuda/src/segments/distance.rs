//! The launcher of `kernels/distance.cu`.

use bytemuck::{Pod, Zeroable};
use kvkeep_engine::kernels::{Comparison, TakeSums, Tile};

use super::{KernelRows, launches};
use crate::catalogue::{DISTANCE, Launcher, THREADS};
use crate::driver::Result;
use crate::staging::Slot;
use crate::tables::Tables;

/// The kernel's `Pair`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelPair {
    content: KernelRows,
    anchor: KernelRows,
    sums: u64,
    rows: u32,
    values: u32,
}

/// One block's work.
struct Pair<'a> {
    comparison: &'a Comparison,
    anchor: Tile,
}

impl Pair<'_> {
    fn sum_bytes(&self) -> usize {
        self.comparison.sums() * size_of::<f32>()
    }
}

/// The sums lie at the start of a slot, and the table behind them.
///
/// # Safety
///
/// That of [`kvkeep_engine::kernels::Kernels::distance`], on the launcher's GPU.
pub(crate) unsafe fn run(
    launcher: &Launcher,
    comparisons: &[Comparison],
    take: TakeSums,
) -> Result<()> {
    let Launcher { current, catalogue, staging } = launcher;
    let pairs = Vec::from_iter(comparisons.iter().flat_map(|comparison| {
        comparison.anchors.iter().map(move |&anchor| Pair { comparison, anchor })
    }));
    let start = |pairs: &&[Pair], Slot { stream, host, device }: &mut Slot| {
        let mut sum_bytes = 0;
        let table = Vec::from_iter(pairs.iter().map(|pair| {
            let &Comparison { rows, values, content, .. } = pair.comparison;
            let sums = device.address() + sum_bytes as u64;
            sum_bytes += pair.sum_bytes();
            let [content, anchor] = [content, pair.anchor].map(|tile| KernelRows::of(tile, values));
            KernelPair { content, anchor, sums, rows: rows as u32, values: values as u32 }
        }));
        let mut tables = Tables::new(host, device.address(), sum_bytes);
        let argument = tables.push(&table);
        let end = tables.end();
        let (sums, tables) = host[..end].split_at_mut(sum_bytes);
        let grid = (pairs.len() as u32, 1);
        // SAFETY: the sums and the table fit the slot, which the pipeline leaves alone until the
        // stream is idle. The caller answers for the tiles.
        unsafe {
            stream.upload(current, device.address() + sum_bytes as u64, tables)?;
            stream.launch(current, catalogue.function(DISTANCE), grid, THREADS, argument)?;
            stream.download(current, sums, device.address())
        }
    };
    let finish = |pairs: &&[Pair], slot: &Slot| {
        let mut start = 0;
        for pair in *pairs {
            take(bytemuck::cast_slice(&slot.host[start..][..pair.sum_bytes()]));
            start += pair.sum_bytes();
        }
    };
    let room = |pair: &Pair| pair.sum_bytes() + size_of::<KernelPair>();
    staging.pipeline(current, &launches(&pairs, room), start, finish)
}
