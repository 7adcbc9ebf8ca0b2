//! `kvkeep why`: the recent misses of a folder, by their causes, the costliest first.

mod causes;
mod contrast;
mod groups;
mod view;

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use self::groups::{Cost, Group};
use crate::settings::FolderArgs;

/// The fields' names are a promise to users.
#[derive(Serialize)]
struct Report {
    dir: String,
    /// The costliest first.
    misses: Vec<Group>,
    /// What no cache could have had.
    new_text: Cost,
}

/// Prints the report.
pub fn main(args: FolderArgs) -> Result<ExitCode> {
    let path = args.folder.dir()?;
    let dir = path.display().to_string();
    let records = kvkeep_metrics::recent_misses(&path)
        .with_context(|| format!("cannot read the cache folder {dir}"))?;
    let (misses, new_text) = groups::of(&records);
    args.format.print(&Report { dir, misses, new_text })?;
    Ok(ExitCode::SUCCESS)
}
