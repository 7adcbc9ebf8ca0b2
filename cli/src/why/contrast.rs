//! Two prompts' text around their first difference, and how such text is made safe to show.

use kvkeep_metrics::Difference;
use serde::{Serialize, Serializer};

/// What two prompts have in common, and how each goes on, if the folder holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Contrast {
    pub before: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Serialize)]
struct Json {
    old: Option<String>,
    new: Option<String>,
    /// The characters that both begin with.
    offset: usize,
}

impl Contrast {
    /// `None` if the folder holds neither prompt. Tokens may differ before their text does, and may
    /// split a character, so the place is found again in the text.
    pub fn of(Difference { offset, old, new }: &Difference) -> Option<Self> {
        let first = old.as_ref().or(new.as_ref())?;
        let before = match (old, new) {
            (Some(old), Some(new)) => {
                let [old, new] = [old, new].map(|bytes| text_of(bytes));
                old.chars().zip(new.chars()).take_while(|(a, b)| a == b).map(|it| it.0).collect()
            }
            _ => text_of(first.get(..*offset)?),
        };
        let rest = |bytes: &Vec<u8>| text_of(bytes).strip_prefix(&before).map(String::from);
        Some(Self { old: old.as_ref().and_then(rest), new: new.as_ref().and_then(rest), before })
    }

    /// Both continuations.
    pub fn sides(&self) -> Option<[&str; 2]> {
        Some([self.old.as_deref()?, self.new.as_deref()?])
    }
}

impl Serialize for Contrast {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let before = for_json(&self.before);
        let whole = |rest: &Option<String>| Some(before.clone() + &for_json(rest.as_ref()?));
        let json =
            Json { old: whole(&self.old), new: whole(&self.new), offset: before.chars().count() };
        json.serialize(serializer)
    }
}

/// An excerpt may begin and end within a character. SentencePiece has its own sign for a space.
fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_matches(char::REPLACEMENT_CHARACTER).replace('▁', " ")
}

/// On one line, with an escape for each character that is invisible or commands a terminal. Those
/// may be the very difference, so they are not just left out.
pub fn for_terminal(text: &str) -> String {
    escaped(text, &['"', '\''])
}

/// The same, but for the characters that JSON escapes itself and that do no harm once it is read.
pub fn for_json(text: &str) -> String {
    escaped(text, &['"', '\'', '\\', '\n', '\t'])
}

fn escaped(text: &str, spared: &[char]) -> String {
    let piece = |piece: &str| {
        let (start, end) = piece.split_at(piece.rfind(spared).unwrap_or(piece.len()));
        format!("{}{end}", start.escape_debug())
    };
    text.split_inclusive(spared).map(piece).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_character_that_commands_a_terminal_or_turns_text_around_is_left() {
        let all = String::from_iter(('\0'..=char::MAX).flat_map(|it| ['a', it]));
        let is_bidi = |it| matches!(it, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let left = |text: String| {
            String::from_iter(text.matches(|it: char| it.is_control() || is_bidi(it)))
        };
        assert_eq!([left(for_terminal(&all)), left(for_json(&all))], ["", "\t\n"]);
        assert_eq!(for_terminal("\"été\" हिंदी 中\n\x1b[2J"), r#""été" हिंदी 中\n\u{1b}[2J"#);
    }

    #[test]
    fn a_difference_within_a_character_is_shown_at_that_character() {
        let [old, new] = ["é: 月曜", "é: 木曜"].map(|text| Some(text.as_bytes()[1..].to_vec()));
        let both = Contrast::of(&Difference { offset: 5, old, new: new.clone() }).unwrap();
        assert_eq!((&*both.before, both.sides()), (": ", Some(["月曜", "木曜"])));
        let one = Contrast::of(&Difference { offset: 5, old: None, new }).unwrap();
        assert_eq!(one, Contrast { old: None, ..both });
    }
}
