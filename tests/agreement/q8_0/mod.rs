//! q8_0 against ggml's own conversions, and where we differ on purpose.

mod groups;

use std::array;
use std::sync::Arc;

use bytemuck::cast_slice;
use half::f16;
use kvkeep_engine::kernels::Element::{Bf16, F16, F32, Q8_0};
use kvkeep_engine::kernels::{Codec, Element, Kernels, Q8_VALUES, Q8Group};

use self::groups::Group;
use crate::ggml;
use crate::host_cache::{Format, HostCache, back_ends};

const FLOATS: [Element; 3] = [F16, Bf16, F32];
const ROW_GROUPS: usize = 8;

/// A cache of one plane, whose payload is thus its groups in order.
fn cache(kernels: &Arc<dyn Kernels>, rows: Vec<u8>, element: Element) -> HostCache {
    let row_bytes = element.bytes(ROW_GROUPS * Q8_VALUES);
    assert!(!rows.is_empty() && rows.len().is_multiple_of(row_bytes));
    let format = Format { cells: rows.len() / row_bytes, element, codec: Codec::Q8_0 };
    HostCache::new(kernels, format, vec![rows], &[None])
}

/// What we store for a cache of `element` that holds these groups.
fn quantize(kernels: &Arc<dyn Kernels>, groups: &[Group], element: Element) -> Vec<Q8Group> {
    let rows = ggml::narrow(groups.as_flattened(), element);
    cast_slice(&cache(kernels, rows, element).gather()).to_vec()
}

/// The values that we restore to a cache of `element`. Widening them loses no bit of a number.
fn dequantize(kernels: &Arc<dyn Kernels>, groups: &[Q8Group], element: Element) -> Vec<f32> {
    let rows = vec![0xA5; element.bytes(groups.len() * Q8_VALUES)];
    ggml::widen(&cache(kernels, rows, element).scatter(cast_slice(groups), 0)[0], element)
}

fn rounded(values: &[f32], element: Element) -> Vec<f32> {
    ggml::widen(&ggml::narrow(values, element), element)
}

fn ggml_quantize(groups: &[Group]) -> Vec<Q8Group> {
    cast_slice(&ggml::narrow(groups.as_flattened(), Q8_0)).to_vec()
}

fn ggml_dequantize(groups: &[Q8Group], element: Element) -> Vec<f32> {
    rounded(&ggml::widen(cast_slice(groups), Q8_0), element)
}

/// A group in a form whose equality is that of its bits.
fn bits(group: &Q8Group) -> (u16, [i8; Q8_VALUES]) {
    (group.scale.to_bits(), group.codes)
}

fn largest(group: &Group) -> f32 {
    group.iter().fold(0.0, |most, value| value.abs().max(most))
}

/// Whether ggml would multiply by infinity, and leave the result to an undefined conversion.
fn is_tiny(group: &Group) -> bool {
    largest(group) != 0.0 && (largest(group) / 127.0).recip().is_infinite()
}

/// Whole rows of the awkward groups, as `element` holds them, that are finite and wanted.
fn finite_groups(element: Element, is_wanted: impl Fn(&Group) -> bool) -> Vec<Group> {
    let mut groups = rounded(groups::awkward().as_flattened(), element).as_chunks().0.to_vec();
    groups.retain(|group| group.iter().all(|value| value.is_finite()) && is_wanted(group));
    groups.extend_from_within(..ROW_GROUPS - groups.len() % ROW_GROUPS);
    groups
}

/// A row for each scale, with all 256 codes.
fn with_every_code(scales: &[f16]) -> Vec<Q8Group> {
    let codes = |group: usize| array::from_fn(|index| (group * Q8_VALUES + index) as i8);
    let row = |&scale| (0..ROW_GROUPS).map(move |group| Q8Group { scale, codes: codes(group) });
    scales.iter().flat_map(row).collect()
}

#[test]
fn quantizing_gives_the_bits_of_the_reference() {
    for element in FLOATS {
        let groups = finite_groups(element, |group| !is_tiny(group));
        let ties = |group: &Group| {
            let inverse = (largest(group) / 127.0).recip();
            group.iter().filter(|&value| (value * inverse).fract().abs() == 0.5).count()
        };
        assert!(groups.iter().map(ties).sum::<usize>() > 200_000);

        let theirs = ggml_quantize(&groups);
        for kernels in back_ends() {
            let ours = quantize(&kernels, &groups, element);
            for ((ours, theirs), group) in ours.iter().zip(&theirs).zip(&groups) {
                assert_eq!(bits(ours), bits(theirs), "{} {element:?} {group:?}", kernels.name());
            }
        }
    }
}

#[test]
fn quantizing_is_within_one_step_of_the_cpu_back_end() {
    for element in FLOATS {
        // That back end's inverse overflows a little earlier.
        let groups = finite_groups(element, |group| !is_tiny(&group.map(|value| value * 0.999)));
        let theirs = ggml::quantize_with_simd(groups.as_flattened());
        for kernels in back_ends() {
            for (ours, theirs) in quantize(&kernels, &groups, element).iter().zip(&theirs) {
                let is_near = ours.codes.iter().zip(theirs.codes).all(|(a, b)| a.abs_diff(b) <= 1);
                assert!(
                    is_near && ours.scale.to_bits() == theirs.scale.to_bits(),
                    "{} {element:?}: {ours:?} {theirs:?}",
                    kernels.name()
                );
            }
        }
    }
}

#[test]
fn a_group_whose_scale_has_no_finite_inverse_is_all_zero() {
    for element in [Bf16, F32] {
        let groups = finite_groups(element, is_tiny);
        // Whatever codes ggml makes up, they stand for the same values.
        assert!(ggml_quantize(&groups).iter().all(|group| group.scale.to_bits() == 0));
        for kernels in back_ends() {
            for ours in quantize(&kernels, &groups, element) {
                assert_eq!(bits(&ours), (0, [0; Q8_VALUES]), "{} {element:?}", kernels.name());
            }
        }
    }
}

#[test]
fn a_nan_or_an_infinity_makes_its_whole_group_nan_and_no_other() {
    let good: Group = array::from_fn(|index| index as f32 - 20.0);
    let with_a_bad_one = |bad: f32| {
        (0..Q8_VALUES)
            .flat_map(move |at| [array::from_fn(|i| [good[i], bad][usize::from(i == at)]), good])
    };
    let bad = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let groups: Vec<Group> = bad.into_iter().flat_map(with_a_bad_one).collect();
    let theirs = ggml_quantize(&groups);
    assert!(theirs[0].scale.is_finite(), "ggml no longer lets a NaN pass for a number");

    for element in FLOATS {
        for kernels in back_ends() {
            let case = format!("{} {element:?}", kernels.name());
            let ours = quantize(&kernels, &groups, element);
            for [spoilt, spared] in ours.as_chunks().0 {
                assert_eq!(bits(spoilt), (f16::NAN.to_bits(), [0; Q8_VALUES]), "{case}");
                assert_eq!(bits(spared), bits(&theirs[1]), "{case}");
            }
            for (index, value) in dequantize(&kernels, &ours, element).iter().enumerate() {
                assert_eq!(value.is_nan(), (index / Q8_VALUES).is_multiple_of(2), "{case}");
            }
        }
    }
}

#[test]
fn dequantizing_any_code_at_any_scale_gives_the_bits_of_ggml_except_that_f16_saturates() {
    let scales = Vec::from_iter((0..=u16::MAX).map(f16::from_bits));
    for groups in scales.chunks(1024).map(with_every_code) {
        let scale_at = |index: usize| groups[index / Q8_VALUES].scale;
        for element in FLOATS {
            let mut expected = ggml_dequantize(&groups, element);
            for (index, value) in expected.iter_mut().enumerate() {
                if element == F16 && value.is_infinite() && scale_at(index).is_finite() {
                    *value = f16::MAX.to_f32().copysign(*value);
                }
            }
            for kernels in back_ends() {
                let ours = dequantize(&kernels, &groups, element);
                for (index, (ours, expected)) in ours.iter().zip(&expected).enumerate() {
                    assert!(
                        ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan(),
                        "{} {element:?}: {ours}, not {expected}, at a scale of {}",
                        kernels.name(),
                        scale_at(index)
                    );
                }
            }
        }
    }
}

#[test]
fn the_largest_f16_comes_back_as_itself_where_ggml_makes_it_infinite() {
    let group: Group = array::from_fn(|index| [f16::MAX, f16::MIN][index % 2].to_f32());
    let row = [group; ROW_GROUPS];
    assert!(ggml_dequantize(&ggml_quantize(&row), F16).iter().all(|value| value.is_infinite()));
    for kernels in back_ends() {
        let restored = dequantize(&kernels, &quantize(&kernels, &row, F16), F16);
        assert_eq!(restored, row.as_flattened(), "{}", kernels.name());
    }
}
