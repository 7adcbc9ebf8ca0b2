//! Which planes a store of q8_0 takes, and that rows it has restored lose nothing when they are
//! stored again.

use kvkeep_engine::config::StoreType;
use kvkeep_engine::kernels::{self, Element, Layout, Place, Plane};
use kvkeep_engine::{KvCache, PlaneGroup};

use crate::row::{FLOATS, subjects};

/// A cache whose cells are never touched, with a plane of each type and number of bytes.
fn cache(planes: &[(Element, usize)]) -> KvCache {
    let plane = |offset: &mut usize, &(element, bytes): &(Element, usize)| {
        *offset += bytes;
        Some(Plane { element, ..Plane::opaque(0, 1, bytes, *offset - bytes, Layout::Rows) })
    };
    let planes = planes.iter().scan(0, plane).collect();
    let group = PlaneGroup { kernels: kernels::for_host(), planes, place: Some(Place::Heap) };
    // SAFETY: no call reaches a plane's memory.
    unsafe { KvCache::new(vec![group]) }.unwrap()
}

#[test]
fn only_floats_in_whole_groups_are_quantized() {
    let kept = [(Element::Q8_0, 68), (Element::Opaque, 64), (Element::F16, 80)];
    let floats = [(Element::F16, 128), (Element::Bf16, 128), (Element::F32, 256)];
    assert!(!cache(&kept).stored_as(StoreType::Q8_0).is_lossy());

    let native = cache(&[kept, floats].concat());
    let stored = native.stored_as(StoreType::Q8_0);
    assert_eq!((stored.quantized_planes(), stored.token_bytes()), (3, 212 + 3 * 68));
    let again = stored.stored_as(StoreType::Native);
    assert_eq!((again.is_lossy(), again.token_bytes()), (false, native.token_bytes()));
}

#[test]
fn recovered_rows_come_back_as_they_were_restored_also_where_requantized_ones_do_not() {
    let mut random = fastrand::Rng::with_seed(1);
    // Each group has a magnitude of its own, from those with a denormal scale to the largest f16.
    let group = |_| {
        let most = (random.f32() * 36.0 - 19.0).exp2();
        [(); 32].map(|()| ((random.f32() * 2.0 - 1.0) * most).clamp(-65504.0, 65504.0))
    };
    let values = Vec::from_iter((0..20_000).flat_map(group));
    for subject in subjects(&FLOATS) {
        let element = subject.element;
        let stored = cache(&[(element, element.bytes(values.len()))]).stored_as(StoreType::Q8_0);
        let recover = |values: &[f32]| {
            let mut recovered = vec![0; stored.token_bytes()];
            stored.recover(&subject.row(values), &mut recovered);
            recovered
        };
        let restored = subject.dequantize(&subject.quantize(&values), None);
        assert!(subject.dequantize(&recover(&restored), None) == restored, "{element:?}");
        let requantized = subject.dequantize(&subject.quantize(&restored), None);
        assert_eq!(requantized != restored, element == Element::Bf16, "the control, {element:?}");

        // Rows that were never restored are quantized, or by chance kept exactly.
        let fresh = subject.values(&subject.row(&values));
        let kept = subject.dequantize(&recover(&fresh), None);
        let groups = kept.chunks(32).zip(restored.chunks(32)).zip(fresh.chunks(32));
        assert!(groups.into_iter().all(|((kept, once), fresh)| kept == once || kept == fresh));
    }
}
