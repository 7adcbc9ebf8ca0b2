//! Other architectures with the same classes of memory.

use super::{assert_resumes, launch};

#[test]
fn attention_sinks_and_a_window_that_is_larger_than_a_micro_batch() {
    assert_resumes(&launch("shape-sinks").args("-ub 32"), 600);
}

#[test]
fn chunked_attention() {
    assert_resumes(&launch("shape-chunked"), 600);
}

#[test]
fn layers_that_use_the_rows_of_earlier_ones() {
    assert_resumes(&launch("shape-shared"), 100);
}

#[test]
fn mamba_2_beside_attention_without_positions() {
    assert_resumes(&launch("shape-granite"), 600);
}

#[test]
fn rwkv() {
    assert_resumes(&launch("shape-rwkv"), 600);
}
