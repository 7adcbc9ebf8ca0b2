//! Bad input to a `KvCache` is an error, and reaches no back end, so nothing is written.

mod calls;
mod planes;
mod shifts;
mod spy;
