//! Bad input to a `KvCache` or to `Segments` is an error, and reaches no back end, so nothing is written.

mod calls;
mod planes;
mod segments;
mod shifts;
mod spy;
