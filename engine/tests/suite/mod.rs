//! The tests that every back end passes. The CUDA crate's tests include this module too.
//!
//! A case is drawn from a seed, and each byte of the cache and of the payload is compared with a
//! model afterwards, so a stray write fails like a missing one.

mod case;

use std::thread;

use kvkeep_engine::kernels::Kernels;

use case::Case;

/// Memory that a back end works on.
pub trait Memory: Sync {
    fn holding(bytes: &[u8]) -> Self;
    fn address(&self) -> usize;
    fn read(&self) -> Vec<u8>;
}

/// Runs the whole suite, and panics at the first difference.
pub fn run<M: Memory>(kernels: &dyn Kernels) {
    for seed in 0..300 {
        check::<M>(kernels, &Case::small(seed));
    }
    for seed in 0..8 {
        check::<M>(kernels, &Case::large(seed));
    }
    check::<M>(kernels, &Case::wide(0));
    check_threads::<M>(kernels, &Case::large(8));
}

/// Runs one case that is large enough for any back end to use threads.
pub fn run_huge<M: Memory>(kernels: &dyn Kernels) {
    check::<M>(kernels, &Case::huge(0));
}

fn check<M: Memory>(kernels: &dyn Kernels, case: &Case) {
    let before = case.random_cache();
    let cache = M::holding(&before);
    let (planes, shape) = (case.planes_at(cache.address()), case.shape);

    let mut payload = case.random_payload(1);
    let expected = case.gathered(&before, &payload);
    // SAFETY: a case keeps the trait's rules, and the cache is this function's.
    unsafe { kernels.gather(&planes, &[case.part(payload.as_mut_ptr(), 0..shape.rows)]) }.unwrap();
    assert_same(&payload, &expected, "the payload after gather", case);

    let payload = case.random_payload(2);
    let part = case.part(payload.as_ptr(), case.scattered.clone());
    // SAFETY: as above.
    unsafe { kernels.scatter(&planes, &[part], 0) }.unwrap();
    let expected = case.scattered(before, &payload);
    assert_same(&cache.read(), &expected, "the cache after gather and scatter", case);
}

/// Six threads scatter their shares of one payload into one cache at once.
fn check_threads<M: Memory>(kernels: &dyn Kernels, case: &Case) {
    let (before, payload) = (case.random_cache(), case.random_payload(1));
    let cache = M::holding(&before);
    let planes = &case.planes_at(cache.address());
    let share = case.scattered.len().div_ceil(6);
    thread::scope(|scope| {
        for first in case.scattered.clone().step_by(share) {
            let part = case.part(payload.as_ptr(), first..case.scattered.end.min(first + share));
            // SAFETY: a case keeps the trait's rules, and each thread has its own cells.
            let scatter = move || unsafe { kernels.scatter(planes, &[part], 0) };
            scope.spawn(move || scatter().unwrap());
        }
    });
    assert_same(&cache.read(), &case.scattered(before, &payload), "the cache after threads", case);
}

fn assert_same(actual: &[u8], expected: &[u8], what: &str, case: &Case) {
    if actual != expected {
        let byte = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
        panic!("wrong byte in {what}, at {byte:?}, in {case:?}");
    }
}
