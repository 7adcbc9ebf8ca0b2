//! The eviction policy beside LRU, on generated traffic.

use fastrand::Rng;
use kvkeep_engine::eviction::Simulation;

pub type Trace = Vec<Vec<u64>>;

pub fn blocks(random: &mut Rng, count: std::ops::Range<usize>) -> Vec<u64> {
    (0..random.usize(count)).map(|_| random.u64(..)).collect()
}

/// A number from 1 on, with a long tail.
fn pareto(random: &mut Rng) -> f64 {
    1.0 / (1.0 - random.f64())
}

/// One begins in each unit of time, behind one of the system prompts.
fn conversations(
    random: &mut Rng,
    systems: &Trace,
    turns: fn(&mut Rng) -> usize,
    pause: f64,
) -> Trace {
    let mut requests = Vec::new();
    for start in 0..800 {
        let system = &systems[pareto(random) as usize % systems.len()];
        let mut time = f64::from(start);
        let mut prompt = [&system[..], &blocks(random, 1..7)].concat();
        for _ in 0..turns(random) {
            requests.push((time, prompt.clone()));
            prompt.extend(blocks(random, 1..4));
            time += pause * pareto(random).ln();
        }
    }
    requests.sort_by(|a, b| a.0.total_cmp(&b.0));
    requests.into_iter().map(|(_, prompt)| prompt).collect()
}

/// New questions about documents whose popularity follows Zipf's law.
fn documents(random: &mut Rng, requests: usize) -> Trace {
    let all = Vec::from_iter((0..300).map(|_| blocks(random, 4..17)));
    let ask = |_| [&all[300_f64.powf(random.f64()) as usize - 1][..], &[random.u64(..)]].concat();
    (0..requests).map(ask).collect()
}

/// Coding agents: few and long conversations, each at its own pace, with breaks between bursts of
/// turns. Most turns replace the last block and add a few, and some drop all but the start.
pub fn agents(random: &mut Rng, count: usize, system: &[u64]) -> Trace {
    let mut requests = Vec::new();
    for start in 0..count {
        let mut time = start as f64 + random.f64();
        let pace = 0.02 * 30_f64.powf(random.f64());
        let mut prompt = [system, &blocks(random, 20..50)].concat();
        for _ in 0..random.usize(10..60) {
            requests.push((time, prompt.clone()));
            let is_compacted = random.u8(..40) == 0;
            prompt.truncate(if is_compacted { system.len() + 10 } else { prompt.len() - 1 });
            prompt.extend(blocks(random, if is_compacted { 10..30 } else { 1..4 }));
            time += pace * pareto(random).powf(0.7);
        }
    }
    requests.sort_by(|a, b| a.0.total_cmp(&b.0));
    requests.into_iter().map(|(_, prompt)| prompt).collect()
}

pub fn lru_hits(trace: &Trace, capacity: usize) -> usize {
    let mut newest_first = Vec::new();
    let serve = |request: &Vec<u64>| {
        let hits = request.iter().take_while(|block| newest_first.contains(*block)).count();
        newest_first.retain(|block| !request[..hits].contains(block));
        newest_first.splice(..0, request.iter().copied());
        newest_first.truncate(capacity);
        hits
    };
    trace.iter().map(serve).sum()
}

pub fn hits(trace: &Trace, capacity: usize) -> usize {
    let mut tier = Simulation::new(capacity);
    trace.iter().map(|request| tier.request(request)).sum()
}

/// The hits over three seeds must be above these multiples of LRU's, in 250 and in 1,000 blocks.
#[track_caller]
fn assert_gains(least: [f64; 2], traffic: impl Fn(&mut Rng) -> Trace) {
    let traces = [1, 2, 3].map(|seed| traffic(&mut Rng::with_seed(seed)));
    let gains = [250, 1000].map(|capacity| {
        let sum = |hits: fn(&Trace, usize) -> usize| {
            traces.iter().map(|it| hits(it, capacity)).sum::<usize>()
        };
        sum(hits) as f64 / sum(lru_hits) as f64
    });
    println!("{gains:.3?}");
    assert!(gains[0] > least[0] && gains[1] > least[1], "{gains:?}");
}

#[test]
fn chats_of_which_a_few_go_on_for_long_hit_more_than_under_lru() {
    assert_gains([1.0, 1.0], |random| {
        conversations(random, &vec![vec![0]], |random| pareto(random).min(30.0) as usize, 60.0)
    });
}

/// Here the past says nothing of the future, so there is nothing to gain.
#[test]
fn chats_that_end_by_chance_hit_about_as_under_lru() {
    assert_gains([0.99, 0.99], |random| {
        let turns = |random: &mut Rng| 1 + (3.0 * pareto(random).ln()) as usize;
        conversations(random, &vec![vec![0]], turns, 20.0)
    });
}

#[test]
fn agents_with_shared_system_prompts_hit_more_than_under_lru_where_room_is_short() {
    assert_gains([1.0, 0.99], |random| {
        let systems = Vec::from_iter((0..12).map(|_| blocks(random, 20..21)));
        conversations(random, &systems, |random| random.usize(3..13), 8.0)
    });
}

#[test]
fn coding_agents_hit_more_than_under_lru_where_room_is_short() {
    assert_gains([1.05, 0.99], |random| agents(random, 30, &[]));
}

#[test]
fn coding_agents_gain_behind_a_shared_system_prompt_too() {
    assert_gains([1.03, 0.99], |random| agents(random, 30, &Vec::from_iter(0..15)));
}

#[test]
fn popular_documents_hit_more_than_under_lru() {
    assert_gains([1.1, 1.03], |random| documents(random, 3000));
}

#[test]
fn a_scan_does_not_flush_what_is_popular() {
    assert_gains([1.1, 1.1], |random| {
        let part = |_| Vec::from_iter((0..30).map(|_| blocks(random, 20..21)));
        let scans = Vec::from_iter((0..20).map(part));
        let asked = documents(random, 2000);
        asked.chunks(100).zip(scans).flat_map(|(asked, scan)| [asked, &scan].concat()).collect()
    });
}

#[test]
fn a_new_working_set_takes_the_place_of_the_old() {
    assert_gains([1.05, 0.99], |random| (0..4).flat_map(|_| documents(random, 800)).collect());
}

#[test]
fn a_cycle_slightly_larger_than_the_cache_still_hits() {
    for length in [1, 5, 50] {
        let random = &mut Rng::with_seed(1);
        let cycle = Vec::from_iter((0..550 / length).map(|_| blocks(random, length..length + 1)));
        let trace = vec![cycle; 20].concat();
        let share = hits(&trace, 500) as f64 / (20.0 * 550.0);
        println!("{share:.3}");
        assert!(lru_hits(&trace, 500) == 0 && share > 0.3, "{share} in requests of {length}");
    }
}
