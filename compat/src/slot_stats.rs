//! llama-server's `server_slot_stats`, from which every reply takes its counts of prompt tokens.
//!
//! It lies in the slot, somewhere behind the slot's list of tokens. It begins with the tokens that
//! were cached and those that were processed. Counts of generation follow, and then two times: when
//! the prompt began, and when its latest batch ended.

use std::ops::Range;

/// How many words behind a slot's list of tokens are searched. 1.0.0 has it within 64.
pub const SEARCHED_WORDS: usize = 256;

/// Its first two words.
pub type Counts = [u64; 2];

/// What the words of a [`Candidate::sample`] have to come out as.
const SAMPLE_COUNTS: Counts = [0x1_0000_0001, 0x2_0000_0002];
const SAMPLE_MICROS: [u64; 2] = [1000, 8000];
const SAMPLE_JSON: [&str; 3] =
    [r#""cache_n":4294967297,"#, r#""prompt_n":8589934594,"#, r#""prompt_ms":7.0,"#];

/// Words that have all that the statistics of a prompt must have.
#[derive(Debug, PartialEq)]
pub struct Candidate {
    /// The index of the first.
    pub start: usize,
    /// That of the time at which the prompt began.
    time: usize,
}

impl Candidate {
    /// The first run of these counts, zeros, and a time within `began`.
    pub fn find(words: &[u64], counts: Counts, began: &Range<u64>) -> Option<Self> {
        let times = (0..words.len().saturating_sub(1)).filter(|at| began.contains(&words[*at]));
        times.into_iter().find_map(|time| {
            let start = words[..time].iter().rposition(|word| *word != 0)?.checked_sub(1)?;
            words[start..].starts_with(&counts).then_some(Self { start, time })
        })
    }

    /// A copy of it with values that nothing else has, for the server to turn into JSON.
    pub fn sample(&self, words: &[u64]) -> Vec<u64> {
        let mut sample = words[self.start..].to_vec();
        sample.resize(SEARCHED_WORDS, 0);
        sample[..2].copy_from_slice(&SAMPLE_COUNTS);
        sample[self.time - self.start..][..2].copy_from_slice(&SAMPLE_MICROS);
        sample
    }
}

/// Whether the server has read a sample as we meant it.
pub fn shows_sample(json: &str) -> bool {
    let json = json.replace('}', ",");
    SAMPLE_JSON.iter().all(|field| json.contains(field))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_counts_before_the_prompts_own_start_are_a_candidate() {
        let find = |words: &[u64]| Candidate::find(words, [0, 9], &(100..200)).map(|it| it.start);
        assert_eq!(find(&[0, 9, 0, 5, 0, 9, 0, 0, 150, 0]), Some(4));
        assert_eq!(find(&[0, 9, 0, 99, 0, 9, 150, 0]), Some(4));
        for other in [&[9, 0, 0, 150, 0][..], &[1, 9, 0, 150, 0], &[0, 9, 1, 150, 0], &[0, 9, 150]]
        {
            assert_eq!(find(other), None, "{other:?}");
        }
    }

    #[test]
    fn a_sample_is_shown_only_by_a_server_that_has_our_order_of_fields() {
        let words = [7, 0, 9, 0, 0, 150, 0];
        let sample = Candidate::find(&words, [0, 9], &(100..200)).unwrap().sample(&words);
        let json = |[cached, processed, time]: [usize; 3]| {
            let ms = (sample[time + 1] as f64 - sample[time] as f64) / 1e3;
            let [cached, processed] = [sample[cached], sample[processed]];
            format!(r#"{{"cache_n":{cached},"prompt_n":{processed},"prompt_ms":{ms:?}}}"#)
        };
        let orders = [[0, 1, 4], [1, 0, 4], [2, 1, 4], [0, 1, 5]];
        assert_eq!(orders.map(|order| shows_sample(&json(order))), [true, false, false, false]);
    }
}
