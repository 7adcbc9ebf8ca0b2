//! A restore from a remote store, beside that store's raw read speed for the very same values.
//!
//! `cargo bench --bench remote [valkey|mooncake]` starts the stores on loopback. All entrants take
//! turns. On Valkey they use the same number of connections.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use kvkeep_cuda::CudaDriver;
use kvkeep_engine::config::{Config, RemoteConfig, parse_remote};
use kvkeep_engine::kernels::{self, Cell, Layout, Place, Plane};
use kvkeep_engine::tier::{MAX_TRANSFERS, REMOTE_BLOCK_ROWS};
use kvkeep_engine::{Cursor, KeyBuilder, KvCache, PlaneGroup, Prefix, Store};
use kvkeep_tests::{Mooncake, Valkey};

const ROUNDS: usize = 15;
/// The name of each model, its planes, the bytes of a row, and the tokens of the prompt.
type Case = (&'static str, usize, usize, usize);
const CASES: [Case; 3] = [
    ("SmolLM2-135M", 60, 384, 8192),
    ("Qwen2.5-7B", 56, 1024, 8192),
    ("Llama-3.1-8B", 64, 2048, 4096),
];

/// Has each peer read the values once, and returns their seconds.
type Peers<'a> = Box<dyn FnMut() -> Vec<f64> + 'a>;

fn main() {
    let filter = env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    println!("GB/s and the restore's share of each: medians of {ROUNDS} rounds");
    if "valkey".contains(&filter) {
        print_head(&["Raw GET", "Raw GET, discarded", "`redis` crate"]);
        for case in CASES {
            let valkey = Valkey::start("");
            measure(case, &valkey.url(), || valkey_peers(&valkey));
        }
    }
    if "mooncake".contains(&filter) {
        Mooncake::put_on_path();
        print_head(&["`batch_get_into`", "Session, at once", "In turn", "In turn, discarded"]);
        for case in CASES {
            let mooncake = Mooncake::master("").with_holder(1 << 30);
            measure(case, &mooncake.url(), || mooncake_peers(&mooncake));
        }
    }
}

fn print_head(peers: &[&str]) {
    println!("\n| Rows of | Value, MB | Restore | {} |", peers.join(" | "));
    println!("|{}", "---|".repeat(3 + peers.len()));
}

fn measure<'a>(case: Case, url: &str, peers: impl FnOnce() -> Peers<'a>) {
    let (name, planes, row_bytes, tokens) = case;
    let dir = tempfile::tempdir().unwrap();
    let mut memory = vec![0; planes * row_bytes * tokens];
    fastrand::Rng::with_seed(1).fill(&mut memory);
    let original = memory.clone();
    let address = memory.as_mut_ptr() as usize;
    let plane = |index| {
        let offset = index * row_bytes;
        Plane::opaque(address + offset * tokens, tokens, row_bytes, offset, Layout::Rows)
    };
    let kernels = kernels::for_host();
    let planes = (0..planes).map(plane).collect();
    // SAFETY: the memory outlives the cache, and is used otherwise only between its calls.
    let cache =
        unsafe { KvCache::new(vec![PlaneGroup { kernels, planes, place: Some(Place::Heap) }]) };
    let cache = cache.unwrap();
    let cells = Vec::from_iter((0..tokens as u32).map(Cell));

    let remote = Some(RemoteConfig {
        deadline: Duration::from_secs(60),
        // Every value has to come from another process.
        mooncake_memory: 0,
        ..RemoteConfig::new(parse_remote(url).unwrap())
    });
    let store =
        Store::open(&Config { disk: Some(0), remote, ..Config::new(dir.path().into()) }).unwrap();
    let store = store.for_cache(&cache, &CudaDriver);
    let mut prefix = Prefix::new(KeyBuilder::new(name).finish());
    prefix.extend(&Vec::from_iter(0..tokens as i32));
    store.save(&prefix, 0..tokens, &cache, &mut Vec::new(), |rows, payload| {
        cache.gather(&cells[rows], payload).is_ok()
    });
    assert!(store.flush_remote());

    let mut peers = peers();
    let mut round = || {
        memory.fill(0);
        // Each restore is to pay for its lookup, which a store remembers for a second.
        thread::sleep(Duration::from_millis(1100));
        let restore = timed(|| {
            let plan = store.look_up_remote(&prefix, 0, &mut Cursor::default());
            assert_eq!(store.restore(&plan, &prefix, &cache, &cells), tokens);
        });
        assert!(memory == original);
        let times = iter::once(restore).chain(peers());
        Vec::from_iter(times.map(|time| original.len() as f64 / time / 1e9))
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| round()));
    let median = |of: &dyn Fn(&[f64]) -> f64| {
        let mut all = Vec::from_iter(rounds.iter().map(|round| of(round)));
        *all.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
    };
    let value_bytes = cache.shape(REMOTE_BLOCK_ROWS).bytes();
    print!("| {name} | {:.1} | {:.2} |", value_bytes as f64 / 1e6, median(&|round| round[0]));
    for peer in 1..rounds[0].len() {
        let share = median(&|round| 100.0 * round[0] / round[peer]);
        print!(" {:.2} ({share:.0}%) |", median(&|round| round[peer]));
    }
    println!();
}

fn valkey_peers(valkey: &Valkey) -> Peers<'_> {
    let keys = valkey.keys("kv");
    let value_bytes = valkey.ask::<usize>(&format!("STRLEN {}", keys[0]));
    let mut values = vec![vec![1; value_bytes]; keys.len()];
    let connect = |_| BufReader::new(TcpStream::connect(valkey.address()).unwrap());
    let mut sockets = Vec::from_iter((0..MAX_TRANSFERS).map(connect));
    let mut clients = Vec::from_iter((0..MAX_TRANSFERS).map(|_| valkey.connect()));
    Box::new(move || {
        let kept = share_out(&mut sockets, keys.iter().zip(&mut values), |socket, (key, value)| {
            get(socket, key, |body| body.read_exact(value));
        });
        let discarded = share_out(&mut sockets, keys.iter(), |socket, key| {
            get(socket, key, |body| {
                io::copy(&mut BufReader::with_capacity(1 << 20, body), &mut io::sink()).map(drop)
            });
        });
        let by_crate = share_out(&mut clients, keys.iter(), |client, key| {
            redis::cmd("GET").arg(key).exec(client).unwrap();
        });
        vec![kept, discarded, by_crate]
    })
}

#[expect(clippy::zombie_processes, reason = "it ends with its input, and the benchmark soon after")]
fn mooncake_peers(mooncake: &Mooncake) -> Peers<'_> {
    let mut python = mooncake.client(include_str!("remote_mooncake.py"));
    // The bridge has this setting too.
    python.env("MC_TCP_SLICE_SIZE", "1048576");
    python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = python.spawn().unwrap();
    let mut input = child.stdin.unwrap();
    let mut lines = BufReader::new(child.stdout.unwrap()).lines();
    writeln!(input, "{}", mooncake.keys("kv").join(" ")).unwrap();
    Box::new(move || {
        writeln!(input).unwrap();
        lines.next().unwrap().unwrap().split(' ').map(|time| time.parse().unwrap()).collect()
    })
}

/// The least that a client can do: it asks for a value, and has its bytes read.
fn get(
    socket: &mut BufReader<TcpStream>,
    key: &str,
    read: impl FnOnce(&mut dyn Read) -> io::Result<()>,
) {
    let mut line = String::new();
    socket.get_mut().write_all(format!("GET {key}\r\n").as_bytes()).unwrap();
    socket.read_line(&mut line).unwrap();
    read(&mut socket.take(line[1..].trim_end().parse().unwrap())).unwrap();
    socket.read_exact(&mut [0; 2]).unwrap();
}

/// The seconds in which a thread for each connection gets through some jobs.
fn share_out<C: Send, J>(
    connections: &mut [C],
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(&mut C, J) + Sync,
) -> f64 {
    let jobs = Mutex::new(jobs);
    let next = || jobs.lock().unwrap().next();
    timed(|| {
        thread::scope(|scope| {
            for connection in connections {
                scope.spawn(|| iter::from_fn(next).for_each(|job| work(connection, job)));
            }
        });
    })
}

fn timed(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}
