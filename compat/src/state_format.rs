//! Reads the one thing that we need from a sequence's state: the position of each of its rows.
//!
//! A state is, in 32-bit words: perhaps a magic number and a sequence; the number of streams; a
//! count of cells for each stream, of which one is not zero; behind that count a record for each
//! cell; and then the rows. A record is the position, a 1, some words that depend on the version
//! and the model, and the sequence.

const RECORD_WORDS: std::ops::RangeInclusive<usize> = 3..=8;

/// The most bytes that come before each plane's rows in a state.
pub const PLANE_HEADER_BYTES: usize = 32;

/// The most bytes that come before the first plane in a state of `cells` cells.
pub fn header_bytes(streams: usize, cells: usize) -> usize {
    4 * (3 + streams + cells * RECORD_WORDS.end())
}

/// The positions in a state of `cells` cells, in the order of its rows.
pub fn positions_in_state(state: &[u8], streams: usize, cells: usize) -> Option<Vec<i32>> {
    let header = &state[..state.len().min(header_bytes(streams, cells))];
    let words: Vec<i32> = header.as_chunks().0.iter().copied().map(i32::from_ne_bytes).collect();
    [0, 2].into_iter().find_map(|skipped| {
        let counts = words.get(skipped..)?.strip_prefix(&[streams as i32])?;
        let stream = counts.iter().take(streams).position(|&count| count != 0)?;
        let records = counts[stream..].strip_prefix(&[cells as i32])?;
        RECORD_WORDS.into_iter().find_map(|size| {
            let records = records.get(..cells * size)?;
            let is_record =
                |record: &[i32]| record[1] == 1 && record[size - 1] == records[size - 1];
            records.chunks(size).map(|record| is_record(record).then_some(record[0])).collect()
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAMS: usize = 3;

    fn state(preamble: &[i32], extra_words: usize, positions: &[i32]) -> Vec<u8> {
        let mut words = [preamble, &[3, 0, positions.len() as i32]].concat();
        for &position in positions {
            words.extend([vec![position, 1], vec![position; extra_words], vec![1]].concat());
        }
        words.extend([7; 100]);
        words.into_iter().flat_map(i32::to_ne_bytes).collect()
    }

    #[test]
    fn every_known_layout_gives_its_positions() {
        let positions = [5, 6, 0, 1, 2, 3, 4];
        for preamble in [&[][..], &[-1_357_628_200, 1]] {
            for extra_words in [0, 2, 3] {
                let state = state(preamble, extra_words, &positions);
                assert_eq!(positions_in_state(&state, STREAMS, 7), Some(positions.to_vec()));
            }
        }
    }

    #[test]
    fn a_state_of_another_size_or_cut_short_gives_nothing() {
        let state = state(&[], 0, &[0, 1, 2]);
        assert_eq!(positions_in_state(&state, STREAMS, 4), None);
        assert!((0..48).all(|len| positions_in_state(&state[..len], STREAMS, 3).is_none()));
    }
}
