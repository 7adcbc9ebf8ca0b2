//! Finds out which of a context's tensors cannot be paged, and checks that a checkpoint of them
//! comes back as it was taken.

use kvkeep_engine::kernels::Layout;

use super::anatomy::CacheTensor;
use super::{Anatomy, Probe, Refusal};
use crate::api::TensorId;
use crate::unpaged::{Unpaged, Window, WindowPlane};
use crate::watch::{Purpose, Watch};

const UNKNOWN_FORMAT: &str = "the self-test failed: llama.cpp's partial state is not understood";

/// The tensors that loading a partial state writes. It empties the probe's sequence.
pub(super) fn tensors(probe: &Probe) -> Result<Vec<TensorId>, Refusal> {
    let &Probe { context, seq } = probe;
    probe.first_ghost(Watch::new(Purpose::Ghost))?;
    let mut state = Vec::new();
    let (loaded, seen) = Watch::of_writes_to(None).during(|| {
        context.partial_state(seq, &mut state).and_then(|()| context.set_partial_state(seq, &state))
    });
    probe.clear();
    Ok(loaded.map(|()| seen.touched).filter(|tensors| !tensors.is_empty()).ok_or(UNKNOWN_FORMAT)?)
}

/// Describes those tensors, given a probe that holds a few tokens.
pub(super) fn examine(
    probe: &Probe,
    anatomy: &Anatomy,
    tensors: Vec<TensorId>,
    token_bytes: usize,
) -> Result<Unpaged, &'static str> {
    let &Probe { context, seq } = probe;
    let mut state = Vec::new();
    context.partial_state(seq, &mut state).ok_or(UNKNOWN_FORMAT)?;
    let (mut window, mut rest) = (None, state.len());
    if !anatomy.window.is_empty() {
        let plane = |tensor: &CacheTensor| WindowPlane {
            row_bytes: tensor.row_bytes,
            transposed: match tensor.layout {
                Layout::Rows => None,
                Layout::Transposed { element_bytes, .. } => Some(element_bytes),
            },
        };
        let tokens = context.window_tokens().ok_or("the model does not tell its window's size")?;
        // No call tells how a window moves, and only this architecture's is chunked.
        let is_chunked = context.architecture() == "llama4";
        let planes = anatomy.window.iter().map(plane).collect();
        let found = Window::of(tokens, is_chunked, planes, anatomy.streams.count, &state);
        (window, rest) = found.map(|(window, rest)| (Some(window), rest)).ok_or(UNKNOWN_FORMAT)?;
    }
    let recurrent_bytes = (tensors.len() > anatomy.window.len()).then_some(rest);
    let cells = anatomy.window.first().map_or(0, |keys| keys.bytes / keys.row_bytes.max(1));
    let unpaged = Unpaged::new(context, tensors, recurrent_bytes, window, cells, token_bytes);

    let (mut taken, mut again) = (Vec::new(), Vec::new());
    let round_trip =
        unpaged.read_as_it_is(seq, &mut taken).and_then(|()| unpaged.write(seq, &taken));
    round_trip.and_then(|()| unpaged.read_as_it_is(seq, &mut again)).ok_or(UNKNOWN_FORMAT)?;
    (taken == again).then_some(unpaged).ok_or(UNKNOWN_FORMAT)
}
