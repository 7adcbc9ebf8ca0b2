//! libkvkeep.
