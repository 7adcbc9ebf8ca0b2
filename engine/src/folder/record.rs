//! A root's record: the part of its label by which another build of llama.cpp may find its rows.

use std::fmt;

use crate::Key;

/// What the process that last claimed a root computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// The model and all settings that change rows, in a form that is the same for every build.
    pub settings: Key,
    /// The build of llama.cpp.
    pub build: Key,
    /// The signature of its graph.
    pub graph: Key,
    /// A context of more cells than this could hit rows of another build that nobody has checked.
    pub checked_cells: u64,
    /// Why it has not taken another build's root in the place of this one, if it has tried.
    pub doubt: Option<Doubt>,
}

/// Why another build's rows were not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// It has no plain text of some length, or no rows behind a checkpoint.
    NoSample = 1,
    /// Its rows or its checkpoint could not be restored.
    Unreadable,
    /// They differ from recomputed ones by more than noise.
    Differs,
    /// Rows that are computed behind a wrong context agree nearly as well.
    Inconclusive,
    /// Its root has no record of its settings.
    NoRecord,
    /// This build has rows of its own, or a remote tier, whose hosts could not agree on a root.
    NotChecked,
}

impl Record {
    /// That of a process which has checked nothing.
    pub fn new(settings: Key, build: Key, graph: Key) -> Self {
        Self { settings, build, graph, checked_cells: u64::MAX, doubt: None }
    }

    /// Within one build, another graph means that a setting differs which is not recorded.
    pub(crate) fn has_settings_of(&self, other: &Self) -> bool {
        self.settings == other.settings && (self.build != other.build || self.graph == other.graph)
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let keys = [self.settings.0, self.build.0, self.graph.0];
        let doubt = self.doubt.map_or(0, |doubt| doubt as u8);
        [keys.as_flattened(), &self.checked_cells.to_le_bytes(), &[doubt]].concat()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (settings, rest) = bytes.split_first_chunk()?;
        let (build, rest) = rest.split_first_chunk()?;
        let (graph, rest) = rest.split_first_chunk()?;
        let (cells, rest) = rest.split_first_chunk()?;
        let code = *rest.first()?;
        Some(Self {
            checked_cells: u64::from_le_bytes(*cells),
            doubt: Doubt::OF_CHECKS.into_iter().find(|doubt| *doubt as u8 == code),
            ..Self::new(Key(*settings), Key(*build), Key(*graph))
        })
    }
}

impl Doubt {
    /// How each [`Self::detail`] begins.
    pub const SUBJECT: &str = "llama.cpp's build";
    /// Those that a record can have.
    const OF_CHECKS: [Self; 4] =
        [Self::NoSample, Self::Unreadable, Self::Differs, Self::Inconclusive];

    /// The setting that differs, as the detail of a miss.
    pub fn detail(self) -> &'static str {
        match self {
            Self::NoSample => "llama.cpp's build, which has left no rows that can be checked",
            Self::Unreadable => "llama.cpp's build, whose rows could not be restored for a check",
            Self::Differs => "llama.cpp's build, whose rows differ from this one's",
            Self::Inconclusive => {
                "llama.cpp's build, whose rows a check cannot tell from wrong ones"
            }
            Self::NoRecord => "llama.cpp's build, whose settings are not recorded",
            Self::NotChecked => "llama.cpp's build, since this one has its own rows or --remote",
        }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail())
    }
}
