//! Chooses the root that a context's rows hang from.
//!
//! Processes with the same key stay apart if they compute other rows. Builds of llama.cpp have
//! different keys, and share a root once a sample has shown that they compute the same rows. A root's
//! record names the build that has last claimed it, and any other has to show that again.

use once_cell::unsync::Lazy;

use super::Store;
use crate::folder::{Doubt, Record};
use crate::{Fingerprint, Key, KeyBuilder, Prefix};

/// More kinds of rows under one key mean that the process does not compute the same rows twice.
const MAX_VARIANTS: i64 = 8;
/// The longest text may lack a checkpoint near its end, so a sample is chosen among this many.
const SAMPLED_TEXTS: usize = 8;

const NO_ANSWER: &str = "the cache folder does not answer";

/// A context that needs a root.
#[derive(Clone)]
pub struct Claimant {
    /// The key of its model, settings and build.
    pub key: Key,
    /// The same, as a label has it.
    pub record: Record,
    /// What it computes for a fixed prompt.
    pub fingerprint: Fingerprint,
    /// The most tokens that one of its sequences holds.
    pub cells: usize,
    /// How many of those are free for a sample.
    pub free_cells: usize,
}

/// A root, and the record that its label is to get.
#[derive(Clone, Copy)]
pub struct Claim {
    /// The root.
    pub root: Key,
    /// The record.
    pub record: Record,
}

/// What the folder has for a claimant.
struct Offer {
    /// What it gets without a check.
    own: Claim,
    /// Another build's root, and the longest texts that this has.
    other: Option<(Key, Vec<Prefix>)>,
}

impl Store {
    /// Finds a context's root. `check` gets the longest texts of another build's root, and says
    /// whether their stored rows are those that the context computes. An error says why there is none.
    pub fn claim_root(
        &self,
        claimant: Claimant,
        check: impl FnOnce(&[Prefix]) -> Result<(), Doubt>,
    ) -> Result<Claim, &'static str> {
        let store = self.without_gpu();
        let theirs = claimant.clone();
        let offer = self.folder().io.call_at_start(move || store.offer(&theirs));
        let Offer { own: mut claim, other } = offer.ok_or(NO_ANSWER)??;
        if let Some((root, texts)) = other {
            let is_cut = texts.iter().any(|text| text.len() >= claimant.free_cells);
            let checked_cells = if is_cut { claimant.free_cells as u64 } else { u64::MAX };
            match check(&texts) {
                Ok(()) => {
                    claim = Claim { root, record: Record { checked_cells, ..claimant.record } }
                }
                Err(doubt) => {
                    log::info!("what is stored for this model misses because of {doubt}");
                    claim.record.doubt = Some(doubt);
                }
            }
        }
        self.folder().keep_fingerprint(claim.root, &claimant.fingerprint);
        if let Some(remote) = self.remote() {
            remote.fingerprints.add(claim.root, claimant.fingerprint);
        }
        Ok(claim)
    }

    fn offer(&self, claimant: &Claimant) -> Result<Offer, &'static str> {
        let Claimant { key, record: ours, fingerprint, .. } = claimant;
        let folder = self.folder();
        let records = folder.records();
        let filled = Lazy::new(|| folder.filled_roots());
        let record_of = |root| records.iter().find(|(it, _)| *it == root).map(|(_, record)| record);
        let needs_check = |root| record_of(root).is_some_and(|it| !claimant.may_trust(it));
        let claim = |root| {
            let earlier = record_of(root).filter(|_| !needs_check(root)).unwrap_or(ours);
            let Record { checked_cells, doubt, .. } = *earlier;
            Claim { root, record: Record { checked_cells, doubt, ..*ours } }
        };

        let variant = |number| KeyBuilder::new("variant").bytes(key.0).number(number).finish();
        let variants = Vec::from_iter([*key].into_iter().chain((1..MAX_VARIANTS).map(variant)));
        let agrees = |root: &Key| folder.has_fingerprint(*root, fingerprint);
        let is_taken = |root: &Key| needs_check(*root) && filled.contains(root);
        let mut free =
            variants.iter().filter(|root| agrees(root) != Some(false) && !is_taken(root));
        let own = *free
            .next()
            .ok_or("it computes other rows than every earlier start with these settings")?;
        if agrees(key) == Some(false) {
            log::info!("an earlier start with these settings computed other rows; they stay apart");
        }

        let others = records.iter().filter(|(root, it)| *root != own && it.has_settings_of(ours));
        // Hosts find each other's rows in a remote tier only under the roots that their keys give.
        let is_allowed = |root: &Key| self.remote().is_none() || variants.contains(root);
        let mut others = Vec::from_iter(others.map(|(root, _)| *root).filter(is_allowed));
        others.retain(|root| !filled.contains(&own) && filled.contains(root));
        let differs = |root: &Key| needs_check(*root) && agrees(root) == Some(false);
        let doubt = others.iter().any(differs).then_some(Doubt::Differs);
        others.retain(|root| agrees(root) == Some(true));
        Ok(match others.into_iter().min_by_key(|root| needs_check(*root)) {
            None => {
                let mut own = claim(own);
                own.record.doubt = doubt.or(own.record.doubt);
                Offer { own, other: None }
            }
            Some(root) if !needs_check(root) => Offer { own: claim(root), other: None },
            Some(root) => {
                let texts = folder.longest_texts(root, claimant.free_cells).take(SAMPLED_TEXTS);
                Offer { own: claim(own), other: Some((root, texts.collect())) }
            }
        })
    }
}

impl Claimant {
    /// Whether all that it could hit under a root with this record is its build's, or was checked by that.
    fn may_trust(&self, record: &Record) -> bool {
        record.build == self.record.build && self.cells as u64 <= record.checked_cells
    }
}
