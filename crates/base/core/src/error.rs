//! One error type. Its kind tells the caller what to do, and its message names the place and the
//! cause for a person.

use std::{fmt, io};

use arrow::error::ArrowError;
use tonic::{Code, Status, metadata::MetadataValue};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms of what the caller should do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The command, playbook or query is wrong. Fix it.
    Invalid,
    /// The work failed on its data or its target. Trying again will not help.
    Failed,
    NotFound,
    /// A concurrent change won a race, or a lease was lost.
    Conflict,
    /// A temporary failure. Retry.
    Unavailable,
    Denied,
    /// A documented limit was passed.
    Exhausted,
    /// Stored bytes are damaged, or of an unknown version.
    Corrupt,
    Cancelled,
    /// A bug in NoETL.
    Internal,
}

const CODES: [(ErrorKind, Code); 10] = [
    (ErrorKind::Invalid, Code::InvalidArgument),
    (ErrorKind::Failed, Code::FailedPrecondition),
    (ErrorKind::NotFound, Code::NotFound),
    (ErrorKind::Conflict, Code::Aborted),
    (ErrorKind::Unavailable, Code::Unavailable),
    (ErrorKind::Denied, Code::PermissionDenied),
    (ErrorKind::Exhausted, Code::ResourceExhausted),
    (ErrorKind::Corrupt, Code::DataLoss),
    (ErrorKind::Cancelled, Code::Cancelled),
    (ErrorKind::Internal, Code::Internal),
];

const SQLSTATE_METADATA: &str = "noetl-sqlstate";
const STEP_METADATA: &str = "noetl-step-bin";

#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<ErrorDetails>);

#[derive(Clone, PartialEq, Eq)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    sqlstate: Option<String>,
    step: Option<String>,
}

macro_rules! constructors {
    ($($name:ident => $kind:ident),*) => {$(
        pub fn $name(message: impl fmt::Display) -> Self {
            Self::new(ErrorKind::$kind, message)
        }
    )*};
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(ErrorDetails {
            kind,
            message: message.to_string(),
            sqlstate: None,
            step: None,
        }))
    }

    constructors!(
        invalid => Invalid, failed => Failed, not_found => NotFound, conflict => Conflict,
        unavailable => Unavailable, denied => Denied, exhausted => Exhausted, corrupt => Corrupt,
        cancelled => Cancelled, internal => Internal
    );

    /// Wraps a library's error. The message includes its chain of sources, which often has the
    /// detail.
    pub fn with_causes(kind: ErrorKind, error: &dyn std::error::Error) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            let cause = cause.to_string();
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(kind, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn is_transient(&self) -> bool {
        self.0.kind == ErrorKind::Unavailable
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// PostgreSQL's five-character code for the error, where one was given.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.sqlstate.as_deref()
    }

    pub fn step(&self) -> Option<&str> {
        self.0.step.as_deref()
    }

    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub fn with_sqlstate(mut self, sqlstate: &str) -> Self {
        self.0.sqlstate = Some(sqlstate.to_owned());
        self
    }

    /// Names the step that caused the error. The first name given stays.
    pub fn in_step(mut self, step: &str) -> Self {
        self.0.step.get_or_insert_with(|| step.to_owned());
        self
    }

    /// Prefixes the message with where the error happened, such as a file or a column.
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(step) = &self.0.step {
            write!(f, "step `{step}`: ")?;
        }
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// Applies [`Error::context`] to the error of a `Result`.
pub trait Context<T> {
    fn context(self, place: impl fmt::Display) -> Result<T>;
    fn with_context<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, place: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.into().context(place))
    }

    fn with_context<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| error.into().context(place()))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Io;
        if let Some(ours) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let kind = match error.kind() {
            Io::NotFound => ErrorKind::NotFound,
            Io::PermissionDenied => ErrorKind::Denied,
            Io::StorageFull | Io::QuotaExceeded => ErrorKind::Exhausted,
            Io::ConnectionRefused
            | Io::ConnectionReset
            | Io::ConnectionAborted
            | Io::BrokenPipe
            | Io::TimedOut => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        Self::new(kind, error)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::ExternalError(inner) => {
                inner.downcast::<Self>().map_or_else(Self::failed, |ours| *ours)
            }
            other => Self::failed(other),
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error as Store;
        let kind = match error {
            Store::NotFound { .. } => ErrorKind::NotFound,
            Store::AlreadyExists { .. } | Store::Precondition { .. } => ErrorKind::Conflict,
            Store::PermissionDenied { .. } | Store::Unauthenticated { .. } => ErrorKind::Denied,
            Store::Generic { .. } => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        Self::with_causes(kind, &error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_cancelled() { Self::cancelled(error) } else { Self::internal(error) }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // A status with a source did not come from the server: the connection broke.
        if let Some(source) = std::error::Error::source(&status) {
            return Self::with_causes(ErrorKind::Unavailable, source);
        }
        let kind = match status.code() {
            Code::Unauthenticated => ErrorKind::Denied,
            Code::OutOfRange => ErrorKind::Exhausted,
            Code::DeadlineExceeded | Code::Unknown => ErrorKind::Unavailable,
            code => CODES.iter().find(|pair| pair.1 == code).map_or(ErrorKind::Failed, |p| p.0),
        };
        let mut error = Self::new(kind, status.message());
        if let Some(step) = status.metadata().get_bin(STEP_METADATA).and_then(|s| s.to_bytes().ok())
        {
            // The message names the step too, for clients that read no metadata.
            let step = String::from_utf8_lossy(&step);
            let message = status.message().trim_start_matches(&format!("step `{step}`: "));
            error = Self::new(kind, message).in_step(&step);
        }
        match status.metadata().get(SQLSTATE_METADATA).and_then(|value| value.to_str().ok()) {
            Some(sqlstate) => error.with_sqlstate(sqlstate),
            None => error,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = CODES.iter().find(|pair| pair.0 == error.kind()).map_or(Code::Internal, |p| p.1);
        let mut status = Self::new(code, error.to_string());
        if let Some(sqlstate) = error.sqlstate().and_then(|sqlstate| sqlstate.parse().ok()) {
            status.metadata_mut().insert(SQLSTATE_METADATA, sqlstate);
        }
        if let Some(step) = error.step() {
            status
                .metadata_mut()
                .insert_bin(STEP_METADATA, MetadataValue::from_bytes(step.as_bytes()));
        }
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_message_sqlstate_and_step_cross_grpc() {
        for (kind, _) in CODES {
            let sent = Error::new(kind, "no").context("here").with_sqlstate("22003").in_step("é");
            assert_eq!(Error::from(Status::from(sent.clone())), sent);
        }
    }
}
