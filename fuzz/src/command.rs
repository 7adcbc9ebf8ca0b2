//! What the command reads: settings, programs and other programs' output.

// These parsers are private to their crates, so they are compiled in from their files.
#[allow(dead_code)]
#[path = "../../cli/common/src/program/elf.rs"]
mod elf;
#[path = "../../benches/command/src/server_log.rs"]
mod server_log;
#[allow(dead_code)]
#[path = "../../benches/command/src/serve/stream/mod.rs"]
mod stream;

use std::fs;
use std::time::Duration;

use kvkeep_engine::config;

use crate::{Parser, scratch, texts};

pub const PARSERS: &[Parser] = &[
    Parser {
        name: "settings",
        seeds: || texts(&["512MiB", "1.5 gb", "0.85", "256", "q8_0", "-1", "30d", "[::1]:80"]),
        run: read_setting,
    },
    Parser { name: "elf", seeds: || vec![program()], run: read_program },
    Parser {
        name: "server_log",
        seeds: || {
            texts(&["kvkeep: caching in /a\nsrv kvkeep: restored 15 of 16 tokens from disk \
                     in 9.1 ms (345 bytes, sequence 2)\n"])
        },
        run: read_log,
    },
    Parser { name: "reply", seeds: || texts(&[REPLY]), run: read_reply },
];

const REPLY: &str = ": ping\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n\
                     event: message\ndata: {\"choices\":[{\"finish_reason\":\"stop\"}],\n\
                     data: \"usage\":{\"completion_tokens\":1}}\n\ndata: [DONE]\n\n";

fn read_setting(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let block_size = config::parse_block_size(&text);
    assert!(block_size.iter().all(|size| (1..=config::MAX_BLOCK_SIZE).contains(size)));
    block_size.is_ok()
        | config::parse_size(&text).is_ok()
        | config::parse_gpu_budget(&text).is_ok()
        | config::parse_store_type(&text).is_ok()
        | config::parse_defrag_thold(&text).is_ok()
        | config::parse_expiry(&text).is_ok()
        | config::parse_address(&text).is_ok()
        | config::parse_pin(&text).is_ok()
        | config::parse_duration(&text).is_ok()
}

/// A small program with a loader, a symbol that it defines, one that it imports, and
/// a string.
fn program() -> Vec<u8> {
    let words = |fields: &[(u64, usize)]| {
        Vec::from_iter(
            fields.iter().flat_map(|&(value, size)| value.to_le_bytes().into_iter().take(size)),
        )
    };
    let symbol = |name, section| words(&[(name, 4), (0x12, 2), (section, 2), (0, 8), (8, 8)]);
    let section = |name, kind, start, size, entry| {
        let place = words(&[(name, 4), (kind, 4), (0, 8), (0, 8), (start, 8), (size, 8)]);
        [place, words(&[(1, 4), (1, 4), (8, 8), (entry, 8)])].concat()
    };
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        words(&[(3, 2), (elf::MACHINE.0.into(), 2)]),
        words(&[(1, 4), (0, 8), (64, 8), (224, 8), (0, 4)]),
        words(&[64, 56, 1, 64, 4, 1].map(|field| (field, 2))),
        words(&[(3, 4), (4, 4), (120, 8), (0, 8), (0, 8), (8, 8), (8, 8), (1, 8)]),
        b"/lib/ld\0\0.rodata\0own\0other\0\0\0\0\0\0".to_vec(),
        [vec![0; 24], symbol(9, 3), symbol(13, 0), vec![0; 64]].concat(),
        section(0, 3, 128, 24, 0),
        section(0, 11, 152, 72, 24),
        section(1, 1, 120, 8, 0),
    ]
    .concat()
}

fn read_program(input: &[u8]) -> bool {
    let dir = scratch();
    let path = dir.path().join("program");
    fs::write(&path, input).unwrap();
    let Ok(elf::Kind::Native(program)) = elf::open(&path) else { return false };
    let has_loader = program.interpreter().map(|loader| loader.is_some());
    let answers =
        [has_loader, program.defines("own"), program.imports("other"), program.has_c_string("ld")];
    answers.into_iter().all(|answer| answer.unwrap_or(false))
}

fn read_log(input: &[u8]) -> bool {
    let log = String::from_utf8_lossy(input);
    let is_caching = server_log::ensure_caching(&log).is_ok();
    assert!(!is_caching || server_log::ensure_absent(&log).is_err());
    server_log::restores(&log).is_ok_and(|hits| !hits.is_empty())
}

fn read_reply(input: &[u8]) -> bool {
    let mut reply = stream::Reply::default();
    let is_complete = reply.read(input, Duration::MAX).is_ok();
    assert!(!is_complete || reply.finish.is_some() || !reply.chunks.is_empty());
    is_complete
}
