//! Why a call of the API failed.

/// A failure, with what caused it in this case.
#[derive(Clone, Debug)]
pub struct Error {
    /// What a program may act on.
    pub kind: ErrorKind,
    /// For a person to read.
    pub detail: String,
}

/// The kinds of failure. `kvkeep.h` explains each under its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ErrorKind {
    NullArgument,
    StructSize,
    InvalidArgument,
    Storage,
    NotHooked,
    Unsupported,
    AlreadyAttached,
    ContextFreed,
    Busy,
    UnknownSequence,
    UnknownToken,
    Mismatch,
    ContextFull,
    Device,
    Internal,
    OverBudget,
    Decode,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, detail: impl Into<String>) -> Error {
        Error { kind: self, detail: detail.into() }
    }
}

impl Error {
    /// For a panic, which has been logged.
    pub fn internal() -> Self {
        ErrorKind::Internal.because("the log has the details")
    }
}
