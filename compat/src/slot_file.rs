//! The files in which llama-server saves a slot: a header, tokens, and the sequence's state. From
//! 1.0.0 on, the server appends more, which llama.cpp's own calls neither write nor read.

use kvkeep_engine::Token;

/// A magic number, a version and the number of tokens.
pub const HEADER_BYTES: usize = 12;

/// The prompt among a file's tokens. From 1.0.0 on, the server puts -1, a version and the prompt's
/// length before it, and its images behind.
pub fn prompt(tokens: &[Token]) -> &[Token] {
    match tokens {
        [-1, 1, len, rest @ ..] => rest.get(..*len as usize).unwrap_or_default(),
        _ => tokens,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prompt_is_found_with_and_without_a_wrapper() {
        assert_eq!(prompt(&[-1, 1, 2, 7, 8, 0]), [7, 8]);
        assert_eq!(prompt(&[7, 8]), [7, 8]);
        assert_eq!(prompt(&[-1, 1, 9, 7, 8]), []);
        assert_eq!(prompt(&[-1, 1, -1]), []);
    }
}
