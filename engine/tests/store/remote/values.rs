//! What a store keeps, and what becomes of values that are not as they were put.

use kvkeep_engine::checksum;
use kvkeep_engine::remote_tier::value::HEADER_BYTES;
use kvkeep_tests::Valkey;
use redis::Commands;

use super::{Host, checkpoint};
use crate::support::{TOKEN_BYTES, prefix};

/// If this fails, hosts of different releases no longer share: change the version in the keys.
#[test]
fn the_format_is_the_documented_one() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..326);
    let host = Host::on(&valkey.url());
    host.save_checkpoint(&checkpoint(&prompt, 300, 8));
    host.share(&prompt);
    let name = prompt.key(257);
    assert_eq!(valkey.keys("kv")[1], format!("kvkeep:1:{name}-256.kv"));
    assert_eq!(valkey.keys("state"), [format!("kvkeep:1:{}-300.state", prompt.key(300))]);

    let value: Vec<u8> = valkey.ask(&format!("GET {}", valkey.keys("kv")[1]));
    let (header, payload) = value.split_at(1168);
    let pages = payload.split_at(64 * TOKEN_BYTES);
    let tokens = (256..326).chain([0; 186]);
    let expected = [
        &b"kvkeepv1"[..],
        &0_u32.to_le_bytes(),
        &70_u32.to_le_bytes(),
        &256_u64.to_le_bytes(),
        &64_u64.to_le_bytes(),
        &name.0,
        &Vec::from_iter(tokens.flat_map(i32::to_le_bytes)),
        &[checksum(pages.0), checksum(pages.1), [0; 16], [0; 16]].concat(),
    ]
    .concat();
    assert_eq!(header, [&expected[..], &checksum(&expected)].concat());
    assert_eq!((payload.len(), &payload[..32]), (70 * TOKEN_BYTES, &name.0[..]));
}

#[test]
fn a_damaged_swapped_or_evicted_value_is_a_miss_from_there_on_and_heals() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..1000);
    let writer = Host::on(&valkey.url());
    writer.share(&prompt);
    let keys = valkey.keys("kv");
    let key = &keys[1];
    let good = valkey.ask::<Vec<u8>>(&format!("GET {}", keys[1]));
    let third_page = HEADER_BYTES + 128 * TOKEN_BYTES;
    let damages = [
        (format!("SETRANGE {key} 9 x"), 256),
        (format!("SETRANGE {key} 500 x"), 256),
        (format!("SETRANGE {key} {third_page} xxxx"), 384),
        (format!("APPEND {key} x"), 256),
        (format!("SETRANGE {key} 60000000 x"), 256),
        (format!("COPY {} {key} REPLACE", keys[2]), 256),
        (format!("SET {key} x"), 256),
        (format!("EVAL redis.call('SET',KEYS[1],'') 1 {key}"), 256),
        (format!("EVAL redis.call('DEL',KEYS[1]);redis.call('LPUSH',KEYS[1],1) 1 {key}"), 256),
        (format!("DEL {key}"), 256),
    ];
    for (damage, end) in damages {
        valkey.ask::<()>(&damage);
        let host = Host::on(&valkey.url());
        assert_eq!(host.fetch(&prompt), end, "{damage}");
        // What is gone, also a host brings back that believes it to be there.
        (if damage.starts_with("DEL") { &writer } else { &host }).share(&prompt);
        assert!(valkey.ask::<Vec<u8>>(&format!("GET {key}")) == good, "{damage}");
    }
    for cut in [HEADER_BYTES - 1, HEADER_BYTES, third_page] {
        valkey.connect().set::<_, _, ()>(key, &good[..cut]).unwrap();
        assert_eq!(Host::on(&valkey.url()).fetch(&prefix(0..400)), 256);
    }
}

#[test]
fn a_large_checkpoint_travels_in_parts_and_heals_when_one_is_evicted() {
    let valkey = Valkey::start("");
    let prompt = prefix(0..100);
    let writer = Host::on(&valkey.url());
    let large = checkpoint(&prompt, 90, 33 << 20);
    let reader = |bytes| {
        let Host { store, dir } = Host::on(&valkey.url());
        Host { store: store.with_checkpoints_of(bytes), dir }.latest(&prompt)
    };
    for _ in 0..2 {
        writer.save_checkpoint(&large);
        assert!(writer.flush_remote());
        assert_eq!(valkey.ask::<usize>("DBSIZE"), 3);
        assert_eq!(reader(1000), None, "no memory is taken for more than the model's size");
        assert_eq!(reader(33 << 20), Some((90, "remote")));
        valkey.ask::<()>(&format!("DEL {}", valkey.keys("2")[0]));
    }
    assert_eq!((reader(33 << 20), valkey.ask::<usize>("DBSIZE")), (None, 0));
}
