//! A test for each kind of RoPE: its model's parameters, and the mistakes that must not pass.

use kvkeep_engine::kernels::Pairing::{Adjacent, NeoX};
use kvkeep_engine::kernels::{Pairing, Rope, Sections, Spectrum, Yarn};

use super::Model;

fn spectrum(pairs: usize, base: f32) -> Spectrum<'static> {
    Spectrum { pairs, base, scale: 1.0, factors: &[], yarn: None }
}

/// A layer as a q8_0 cache has it.
fn layer(head: usize, hadamard: Option<usize>, pairing: Pairing, spectrum: Spectrum) -> Rope {
    Rope { head, offset: 0, pairing, frequencies: spectrum.frequencies(), hadamard }
}

/// A model whose layers are all alike.
fn uniform(name: &'static str, layers: usize, rope: Rope, mistakes: &[Rope]) -> Model {
    let all = |rope: &Rope| vec![Some(rope.clone()); layers];
    Model { name, layers: all(&rope), mistakes: mistakes.iter().map(all).collect() }
}

#[test]
fn adjacent_pairs_follow_a_shift() {
    let with = |pairing| layer(64, Some(64), pairing, spectrum(32, 1e5));
    uniform("plain", 3, with(Adjacent), &[with(NeoX)]).check();
}

#[test]
fn frequency_factors_follow_a_shift() {
    let factors = Vec::from_iter((0..64).map(|pair| (pair as f32 - 27.0).clamp(1.0, 8.0)));
    let with = |factors| layer(128, Some(128), Adjacent, Spectrum { factors, ..spectrum(64, 1e5) });
    uniform("rope-factors", 2, with(&factors), &[with(&[])]).check();
}

#[test]
fn linear_scaling_follows_a_shift_in_heads_longer_than_their_hadamard_transform() {
    let with = |scale| layer(192, Some(64), Adjacent, Spectrum { scale, ..spectrum(96, 1e5) });
    uniform("rope-linear", 2, with(1.0 / 3.0), &[with(1.0)]).check();
}

#[test]
fn yarn_on_neox_pairs_follows_a_shift() {
    let yarn =
        Yarn { extrapolation: 1.0, trained_context: 16384, fast_circles: 32.0, slow_circles: 1.0 };
    let with = |pairing, scale, yarn| {
        layer(64, Some(64), pairing, Spectrum { scale, yarn, ..spectrum(32, 1e6) })
    };
    let mistakes =
        [with(Adjacent, 0.25, Some(yarn)), with(NeoX, 0.25, None), with(NeoX, 1.0, None)];
    uniform("yarn", 2, with(NeoX, 0.25, Some(yarn)), &mistakes).check();
}

#[test]
fn half_a_head_follows_a_shift_in_heads_that_have_no_hadamard_transform() {
    let with = |pairs| layer(96, None, Adjacent, spectrum(pairs, 1e4));
    uniform("rope-partial", 2, with(24), &[with(48)]).check();
}

#[test]
fn the_tail_of_a_latent_row_follows_a_shift_and_has_no_hadamard_transform_at_any_size() {
    let with = |offset| Rope { offset, ..layer(128, None, Adjacent, spectrum(16, 1e4)) };
    uniform("mla", 2, with(96), &[with(0)]).check();
}

#[test]
fn layers_with_different_bases_follow_a_shift() {
    let with =
        |base, scale| Some(layer(64, Some(64), NeoX, Spectrum { scale, ..spectrum(32, base) }));
    let ending_in = |last| [vec![with(1e4, 1.0); 5], vec![last]].concat();
    let mistakes = vec![ending_in(with(1e4, 0.125)), vec![with(1e6, 0.125); 6]];
    Model { name: "swa", layers: ending_in(with(1e6, 0.125)), mistakes }.check();
}

#[test]
fn a_layer_without_rope_stays_as_it_is() {
    let rope = Some(layer(64, Some(64), Adjacent, spectrum(32, 1e5)));
    let layers = vec![rope.clone(), rope.clone(), rope.clone(), None];
    Model { name: "rope-sparse", layers, mistakes: vec![vec![rope; 4]] }.check();
}

#[test]
fn text_under_m_rope_follows_a_shift_except_in_the_fourth_section() {
    let spectrum = spectrum(32, 1e5);
    let all_turning = layer(64, Some(64), NeoX, spectrum);
    let sections = Sections { sizes: [6, 5, 5, 16], interleaved: false };
    let rope = Rope { frequencies: spectrum.text_frequencies(sections), ..all_turning.clone() };
    uniform("rope-sections", 2, rope, &[all_turning]).check();
}

#[test]
fn text_under_interleaved_m_rope_follows_a_shift_except_in_the_pairs_that_are_left_over() {
    let spectrum = spectrum(64, 5e3);
    let all_turning = layer(128, Some(128), NeoX, spectrum);
    let sections = Sections { sizes: [24, 20, 20, 0], interleaved: true };
    let rope = Rope { frequencies: spectrum.text_frequencies(sections), ..all_turning.clone() };
    uniform("rope-interleaved", 2, rope, &[all_turning]).check();
}

#[test]
fn half_a_head_of_neox_pairs_follows_a_shift_in_a_hybrid_model() {
    let with = |pairs| layer(64, Some(64), NeoX, spectrum(pairs, 1e7));
    let sections = Sections { sizes: [6, 5, 5, 0], interleaved: true };
    let rope = Rope { frequencies: spectrum(16, 1e7).text_frequencies(sections), ..with(16) };
    uniform("hybrid", 2, rope, &[with(32)]).check();
}
