//! A snapshot and a miss's record as bytes. `docs/format.md` has the snapshot's table.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, UNIX_EPOCH};

use kvkeep_engine::counters::{Counts, Reason, TIERS};
use kvkeep_engine::folder::Excerpt;
use kvkeep_engine::gauges::Fill;
use kvkeep_engine::{BlockId, BlockKind, Key};

use crate::journal::{Difference, MissRecord};
use crate::snapshot::{FolderBudget, Miss, Request, Snapshot};

/// Names and details are cut to this, and models to that many, so that requests have room.
const MAX_TEXT_BYTES: usize = 96;
const MAX_MODELS: usize = 16;
/// A record has more room for its detail.
const MAX_RECORDED_DETAIL_BYTES: usize = 1024;

#[derive(Default)]
struct Writer(Vec<u8>);

struct Reader<'a>(&'a [u8]);

impl Snapshot {
    /// Its bytes, with as many of its requests as fit `limit`.
    pub fn encode(&self, limit: usize) -> Vec<u8> {
        let mut out = Writer::default();
        out.numbers([self.pid.into(), self.remote_is_up.map_or(0, |is_up| 1 + u64::from(is_up))]);
        out.list(self.models.iter().take(MAX_MODELS), |out, model| out.text(model, MAX_TEXT_BYTES));
        out.list(self.counts.0.iter(), |out, (&number, &value)| {
            out.numbers([number as u64, value])
        });
        out.list(self.fills.iter(), |out, fill| {
            out.numbers([number_of(Some(fill.tier)), fill.used, fill.span, fill.budget]);
        });
        out.list(self.folders.iter(), |out, folder| {
            out.bytes(folder.dir.as_os_str().as_bytes());
            out.numbers([folder.budget]);
        });
        let mut room = limit.saturating_sub(out.0.len() + size_of::<u16>());
        let fits =
            |bytes: &Vec<u8>| room.checked_sub(bytes.len()).map(|left| room = left).is_some();
        let requests = self.requests.iter().map(|it| encode_request(it, MAX_TEXT_BYTES).0);
        let requests = Vec::from_iter(requests.take_while(fits));
        out.list(requests.into_iter(), |out, bytes| out.0.extend(bytes));
        out.0
    }

    /// Reads what [`Self::encode`] wrote. What follows is ignored, and so are the requests whose
    /// reason only a later release knows.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let input = &mut Reader(bytes);
        let [pid, remote] = input.numbers()?;
        let count = |input: &mut Reader| input.numbers().map(|[it, value]| (it as usize, value));
        Some(Self {
            pid: pid.try_into().ok()?,
            remote_is_up: remote.checked_sub(1).map(|state| state == 1),
            models: input.list(Reader::text)?,
            counts: Counts(input.list(count)?.into_iter().collect()),
            fills: input.list(|input| {
                let [tier, used, span, budget] = input.numbers()?;
                Some(Fill { tier: tier_of(tier).unwrap_or_default(), used, span, budget })
            })?,
            folders: input.list(|input| {
                let dir = OsStr::from_bytes(input.bytes()?).into();
                let [budget] = input.numbers()?;
                Some(FolderBudget { dir, budget })
            })?,
            requests: input.list(decode_request)?.into_iter().flatten().collect(),
        })
    }
}

impl MissRecord<Excerpt> {
    /// Its bytes, which begin with their number.
    pub fn encode(&self) -> Vec<u8> {
        let Difference { offset, old, new } = &self.difference;
        let mut fields = encode_request(&self.request, MAX_RECORDED_DETAIL_BYTES);
        fields.numbers([micros(self.compute_time), self.needed_bytes.unwrap_or(0), *offset as u64]);
        for excerpt in [old, new] {
            fields.list(excerpt.iter(), encode_excerpt);
        }
        let mut out = Writer::default();
        out.bytes(&fields.0);
        out.0
    }

    /// Reads records that follow one another. Fields behind those that we know are ignored, and so
    /// are the records that we cannot read.
    pub fn decode_all(bytes: &[u8]) -> Vec<Self> {
        let mut input = Reader(bytes);
        std::iter::from_fn(|| input.bytes()).filter_map(Self::decode).collect()
    }

    fn decode(fields: &[u8]) -> Option<Self> {
        let input = &mut Reader(fields);
        let request = decode_request(input)??;
        let [time, needed_bytes, offset] = input.numbers()?;
        let old = input.list(decode_excerpt)?.pop();
        let new = input.list(decode_excerpt)?.pop();
        Some(Self {
            request,
            compute_time: Duration::from_micros(time),
            needed_bytes: (needed_bytes > 0).then_some(needed_bytes),
            difference: Difference { offset: offset as usize, old, new },
        })
    }
}

fn encode_excerpt(out: &mut Writer, excerpt: &Excerpt) {
    out.list(excerpt.blocks.iter(), |out, id| {
        out.bytes(&id.key.0);
        out.numbers([id.start as u64]);
    });
    out.numbers([excerpt.end as u64]);
    out.bytes(&excerpt.ciphertext);
}

fn decode_excerpt(input: &mut Reader) -> Option<Excerpt> {
    let blocks = input.list(|input| {
        let key = Key(input.bytes()?.try_into().ok()?);
        let [start] = input.numbers()?;
        Some(BlockId { key, start: start as usize, kind: BlockKind::Rows })
    })?;
    let [end] = input.numbers()?;
    Some(Excerpt { blocks, end: end as usize, ciphertext: input.bytes()?.into() })
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

fn encode_request(request: &Request, detail_bytes: usize) -> Writer {
    let &Request { ended, tokens, restored, shifted, computed, tier, restore_time, .. } = request;
    let mut out = Writer::default();
    let miss = request.miss.as_ref();
    out.numbers([micros(ended.duration_since(UNIX_EPOCH).unwrap_or_default()), tokens, restored]);
    out.numbers([shifted, computed, number_of(tier), micros(restore_time)]);
    out.numbers(miss.map_or([0, 0], |miss| [1 + miss.reason as u64, miss.token]));
    out.text(miss.map_or("", |miss| &miss.detail), detail_bytes);
    out.text(&request.model, MAX_TEXT_BYTES);
    out
}

fn decode_request(input: &mut Reader) -> Option<Option<Request>> {
    let [ended, tokens, restored, shifted, computed, tier, time, reason, token] =
        input.numbers()?;
    let detail = input.text()?;
    let model = input.text()?;
    let miss = match reason.checked_sub(1).map(|reason| Reason::ALL.get(reason as usize)) {
        Some(Some(&reason)) => Some(Miss { reason, token, detail }),
        Some(None) => return Some(None),
        None => None,
    };
    let ended = UNIX_EPOCH.checked_add(Duration::from_micros(ended))?;
    let tier = tier_of(tier);
    let restore_time = Duration::from_micros(time);
    Some(Some(Request {
        ended,
        model,
        tokens,
        restored,
        shifted,
        computed,
        tier,
        restore_time,
        miss,
    }))
}

/// 0 stands for none.
fn number_of(tier: Option<&str>) -> u64 {
    TIERS.iter().position(|name| Some(*name) == tier).map_or(0, |index| 1 + index as u64)
}

fn tier_of(number: u64) -> Option<&'static str> {
    TIERS.get(number.checked_sub(1)? as usize).copied()
}

impl Writer {
    fn numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        for number in numbers {
            // Writing to a vector cannot fail.
            _ = leb128::write::unsigned(&mut self.0, number);
        }
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.numbers([bytes.len() as u64]);
        self.0.extend(bytes);
    }

    fn text(&mut self, text: &str, limit: usize) {
        let end = (0..=limit.min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
        self.bytes(&text.as_bytes()[..end]);
    }

    fn list<T>(&mut self, items: impl ExactSizeIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        self.numbers([items.len() as u64]);
        for item in items {
            write(self, item);
        }
    }
}

impl<'a> Reader<'a> {
    fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = leb128::read::unsigned(&mut self.0).ok()?;
        }
        Some(numbers)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let [len] = self.numbers()?;
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    fn text(&mut self) -> Option<String> {
        str::from_utf8(self.bytes()?).ok().map(String::from)
    }

    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let [len] = self.numbers()?;
        (0..len).map(|_| read(self)).collect()
    }
}

#[cfg(test)]
mod tests {
    use kvkeep_engine::counters::Counter;

    use super::*;

    fn snapshot() -> Snapshot {
        let request = |(index, reason): (usize, Option<Reason>)| Request {
            ended: UNIX_EPOCH + Duration::from_secs(1 << 31),
            model: "modèle".into(),
            tokens: 1 << index,
            restored: 2,
            shifted: 3,
            computed: 4,
            tier: TIERS.get(index).copied(),
            restore_time: Duration::from_micros(1234),
            miss: reason.map(|reason| Miss::at(127 + index, reason).with("why")),
        };
        let reasons = Reason::ALL.into_iter().map(Some).chain([None]);
        Snapshot {
            pid: u32::MAX,
            models: vec!["a".into(), String::new()],
            counts: [(Counter::Hits("ram"), 128), (Counter::MovedCells, u64::MAX)]
                .into_iter()
                .collect(),
            fills: vec![Fill { tier: "gpu", used: 1, span: 2, budget: 3 }],
            folders: vec![FolderBudget { dir: OsStr::from_bytes(b"/\xff").into(), budget: 0 }],
            remote_is_up: Some(false),
            requests: reasons.enumerate().map(request).collect(),
        }
    }

    #[test]
    fn a_snapshot_reads_back_whole_or_not_at_all() {
        let bytes = snapshot().encode(usize::MAX);
        assert_eq!(Snapshot::decode(&[&bytes[..], b"more"].concat()), Some(snapshot()));
        assert!((0..bytes.len()).all(|len| Snapshot::decode(&bytes[..len]).is_none()));
    }

    #[test]
    fn numbers_are_written_in_unsigned_leb128() {
        let mut out = Writer::default();
        out.numbers([0, 127, 300, u64::MAX]);
        assert_eq!(out.0, [&[0, 127, 0xac, 2][..], &[0xff; 9], &[1]].concat());
    }

    #[test]
    fn what_does_not_fit_is_the_oldest_requests_and_the_ends_of_names() {
        let long = Snapshot { models: vec!["€".repeat(1000); 1000], ..snapshot() };
        let bytes = long.encode(1750);
        let Snapshot { models, requests, .. } = Snapshot::decode(&bytes).unwrap();
        assert!(bytes.len() <= 1750 && (1..9).contains(&requests.len()), "{}", requests.len());
        assert!(long.requests.starts_with(&requests));
        assert_eq!(models, vec!["€".repeat(32); 16]);
    }
}
