//! Whether a context's rows can be moved to another position.

use std::env;

use kvkeep_engine::kernels::{Cell, Element, KernelError, Scalar};
use kvkeep_engine::{KvCache, Rows, Token};

use super::anatomy::CacheTensor;
use super::rope::Ropes;
use super::{Anatomy, Probe};
use crate::api::{Entry, Position};
use crate::watch::{Purpose, Watch};

/// Any token will do. The first ones of a vocabulary are often special, and may never have been
/// trained.
const TOKEN: Token = 100;
/// Far enough to turn most pairs, and near enough for llama.cpp's f32 angles to be exact.
const SHIFT: i32 = 4099;
/// The largest relative error of a row. Rounding to q8_0 gives 0.01, and unturned keys about 1.
const TOLERANCE: f64 = 0.05;

/// Takes the RoPE from all planes if this is the control of a test or a benchmark, which shows what
/// turning keys is worth. It is no setting.
pub(super) fn leave_unturned(anatomy: &mut Anatomy) -> bool {
    let is_control = env::var_os("KVKEEP_TEST_UNTURNED").is_some_and(|value| value == "1");
    if is_control {
        log::warn!(
            "KVKEEP_TEST_UNTURNED is set, so moved keys are not turned and answers are wrong"
        );
        anatomy.ropes.iter_mut().for_each(Ropes::clear);
    }
    is_control
}

/// What the graph and the planes' types say. An error says why rows cannot move.
pub(super) fn by_graph(anatomy: &Anatomy, has_unpaged: bool) -> Result<(), String> {
    if has_unpaged {
        return Err("a part of its memory is a checkpoint, which belongs to one prefix".into());
    }
    anatomy.ropes.as_ref().map_err(String::clone)?;
    anatomy.planes.iter().try_for_each(|tensor| {
        let checked = anatomy.plane(tensor, 0, 0).check_shift(SHIFT);
        checked.map_err(|error| format!("its keys are {}: {error}", tensor.element_type))
    })
}

/// Has llama.cpp compute one token at two positions, and demands that the first one's rows, moved
/// by our kernels, are those of the second. The cache's payloads are native.
pub(super) fn by_trial(probe: &Probe, anatomy: &Anatomy, cache: &KvCache) -> Result<(), String> {
    let errors = errors(probe, anatomy, cache).map_err(|e| format!("its self-test failed: {e}"))?;
    let mut planes = anatomy.planes.iter().zip(errors);
    match planes.find(|(_, error)| error.is_nan() || *error > TOLERANCE) {
        Some((plane, error)) => {
            Err(format!("its self-test is off by {error:.2} in {}", plane.name))
        }
        None => Ok(()),
    }
}

fn errors(probe: &Probe, anatomy: &Anatomy, cache: &KvCache) -> Result<Vec<f64>, KernelError> {
    let rows_of = |cell| {
        let mut rows = vec![0; cache.token_bytes()];
        cache.gather(&[cell], &mut rows).map(|()| rows)
    };
    let original = rows_of(compute(probe, Position::FIRST)?)?;
    let cell = compute(probe, Position(SHIFT))?;
    let expected = rows_of(cell)?;
    cache.scatter_all(
        &[Rows { payload: original[..].into(), first_row: 0, cells: &[cell] }],
        SHIFT,
    )?;
    let moved = rows_of(cell);
    // Attention reads free cells too, so leave nothing strange in them.
    cache.scatter(&[cell], &expected, 0)?;
    let (moved, mut offset) = (moved?, 0);
    let error = |plane: &CacheTensor| {
        let row = offset..offset + plane.row_bytes;
        offset = row.end;
        match Element::named(plane.element_type) {
            // Such rows are values, which are only copied.
            Element::Opaque => 0.0,
            element => relative_error(&moved[row.clone()], &expected[row], element),
        }
    };
    Ok(anatomy.planes.iter().map(error).collect())
}

/// Computes the token on its own, and returns its cell.
fn compute(probe: &Probe, position: Position) -> Result<Cell, KernelError> {
    probe.clear();
    let entries = Entry::silent(probe.seq, position, &[TOKEN]);
    let (status, seen) = Watch::new(Purpose::Observe).during(|| probe.context.decode(&entries));
    probe.context.synchronize();
    match seen.placed[..] {
        [(_, cell)] if status == 0 => Ok(cell),
        _ => Err(KernelError(format!("a trial decode ended with code {status}"))),
    }
}

/// The length of the difference, as a share of the length of `theirs`.
fn relative_error(ours: &[u8], theirs: &[u8], element: Element) -> f64 {
    let [ours, theirs] = [ours, theirs].map(|row| Scalar::values(row, element));
    let square = |value: f32| f64::from(value).powi(2);
    let difference: f64 = ours.iter().zip(&theirs).map(|(a, b)| square(a - b)).sum();
    (difference / theirs.into_iter().map(square).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt()
}
