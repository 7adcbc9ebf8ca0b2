//! What comes from a remote store, and the URL that names it.

use kvkeep_engine::config::parse_remote;
use kvkeep_engine::remote_tier::value::{HEADER_BYTES, Header, MAX_BYTES};
use kvkeep_engine::tier::Block;
use kvkeep_engine::{BlockId, Key, Mark, Prefix, decode_text, encode_text};

use crate::{Parser, resealed, texts};

pub const PARSERS: &[Parser] = &[
    Parser { name: "remote_value", seeds: values, run: read_value },
    Parser { name: "remote_text", seeds: || vec![encode_text(&text())], run: read_text },
    Parser {
        name: "remote_url",
        seeds: || {
            texts(&["redis://store", "valkeys://me:p%40w@[::1]:7000/3", "mooncake://master:1"])
        },
        run: read_url,
    },
];

fn text() -> Prefix {
    let mut text = Prefix::new(Key([1; 32]));
    text.extend_marked(&Vec::from_iter(0..70), &[3, 40].map(Mark::approximate));
    text
}

fn ids() -> [BlockId; 2] {
    [text().block_at(0), text().checkpoint_at(1)]
}

fn values() -> Vec<Vec<u8>> {
    let text = text();
    let payload = &[7; 140];
    let value = |(id, rows): (BlockId, usize)| {
        let root = text.root();
        let tokens = &text.tokens()[..rows];
        let block = Block { root, id, parent_link: Default::default(), tokens, payload };
        [Header::of(&block).unwrap().bytes(), payload].concat()
    };
    ids().into_iter().zip([70, 1]).map(value).collect()
}

fn read_value(input: &[u8]) -> bool {
    let (start, payload) = input.split_at(input.len().min(HEADER_BYTES));
    let read = |bytes: &[u8], id| {
        let Ok(header) = Header::parse(bytes, id) else { return false };
        let shape = header.shape();
        let parts = header.other_parts(id);
        assert!(header.tokens().len() == shape.rows && shape.bytes() as u64 <= MAX_BYTES);
        let elsewhere: usize = parts.iter().map(|(_, bytes)| bytes.len()).sum();
        assert_eq!(header.first_part() + elsewhere, shape.bytes());
        (0..shape.pages()).all(|page| {
            payload
                .get(shape.page_bytes(page..page + 1))
                .is_some_and(|it| header.checksum_of(page) == Some(kvkeep_engine::checksum(it)))
        })
    };
    ids().into_iter().any(|id| read(start, id) | read(&resealed(start), id))
}

fn read_text(input: &[u8]) -> bool {
    let Some(read) = decode_text(input, &text()) else { return false };
    assert_eq!(encode_text(&read), input);
    read.key(read.len());
    true
}

/// What is shown of a URL names the same store, and no user or password.
fn read_url(input: &[u8]) -> bool {
    let Ok(url) = parse_remote(&String::from_utf8_lossy(input)) else { return false };
    let shown = url.to_string();
    assert!(!shown.contains('@') && parse_remote(&shown).unwrap().to_string() == shown);
    true
}
