//! Segments and weights that do not fit each other.

use kvkeep_engine::config::StoreType;
use kvkeep_engine::kernels::{Element, KernelError, Place, Plane, max_terms};
use kvkeep_engine::segments::{Role, Segment, SegmentMut, Segments, Side, Weights};
use kvkeep_engine::{KvCache, Payload};

use crate::spy::{ROW_BYTES, Watched, keys};

const ROLES: [Role; 2] = [Role { side: Side::Keys, takes_offsets: true }; 2];
const TOKEN_BYTES: usize = 2 * ROW_BYTES;
const WEIGHTS: Weights = Weights::ByToken([&[0.5; 4]; 2]);

type Outcome = Result<(), KernelError>;

/// The back end reads nothing, so any address will do.
fn at(address: usize, bytes: usize, place: Place) -> Segment<'static> {
    // SAFETY: only a spy gets it.
    let payload = unsafe { Payload::at(address, bytes, place) };
    Segment { payload, store_type: StoreType::Native }
}

fn rows(rows: usize) -> Segment<'static> {
    at(1 << 20, rows * TOKEN_BYTES, Place::Heap)
}

/// Makes a call with a target of four rows.
#[track_caller]
fn refuses(reason: &str, call: impl FnOnce(&Segments, SegmentMut) -> Outcome) {
    let mut bytes = vec![0; 4 * TOKEN_BYTES];
    let target = SegmentMut { payload: (&mut bytes[..]).into(), store_type: StoreType::Native };
    Watched::new(keys()).refuses(reason, |cache| call(&Segments::new(cache, &ROLES)?, target));
}

#[test]
fn planes_without_arithmetic_or_roles_are_refused() {
    let new = |roles| move |cache: &KvCache| Segments::new(cache, roles).map(drop);
    Watched::new(keys()).refuses("2 planes cannot have 1 roles", new(&ROLES[..1]));
    Watched::new(Plane { element: Element::Opaque, ..keys() }).refuses("only rows of", new(&ROLES));
    Watched::new(Plane { row_bytes: 1 << 18, ..keys() }).refuses("131072 values", new(&ROLES));
    assert!(new(&[])(&KvCache::without_planes()).unwrap_err().0.contains("no planes"));
}

#[test]
fn a_bad_segment_is_refused_by_every_call() {
    let bad = [
        ("are not rows of", at(1 << 20, 4 * TOKEN_BYTES + 2, Place::Heap)),
        ("odd address", at(1 << 20 | 1, 4 * TOKEN_BYTES, Place::Heap)),
        ("3 rows, and 4 are needed", rows(3)),
        ("different devices", at(1 << 20, 4 * TOKEN_BYTES, Place::Gpu(0))),
    ];
    for (reason, bad) in bad {
        refuses(reason, |segments, _| segments.distances(rows(4), &[rows(4), bad]).map(drop));
        refuses(reason, |segments, target| segments.subtract(bad, rows(4), target));
        refuses(reason, |segments, target| segments.subtract(rows(4), bad, target));
        refuses(reason, |segments, target| segments.add_offsets(bad, &[], target));
        refuses(reason, |segments, target| {
            segments.add_offsets(rows(4), &[(bad, WEIGHTS)], target)
        });
    }
    let elsewhere = at(1 << 20, TOKEN_BYTES, Place::Gpu(1));
    refuses("has no planes", |segments, _| segments.distances(elsewhere, &[]).map(drop));
}

#[test]
fn bad_weights_are_refused() {
    let bad = [
        ("4 tokens cannot have 3", vec![Weights::ByToken([&[0.5; 4], &[0.5; 3]])]),
        ("256 elements cannot have 4", vec![Weights::ByElement(&[0.5; 4])]),
        ("not finite", vec![WEIGHTS, Weights::ByElement(&[f32::NAN; 256])]),
        ("too many", vec![WEIGHTS; max_terms(ROW_BYTES / 2) + 1]),
    ];
    for (reason, weights) in bad {
        let terms = Vec::from_iter(weights.into_iter().map(|weights| (rows(4), weights)));
        refuses(reason, |segments, target| segments.add_offsets(rows(4), &terms, target));
    }
}
