//! [`Exception`]: an error with RabbitMQ's code and text, which clients branch on.

use std::fmt;

use triq_core::{DefineError, Denied, QueueError, RouteError};

use crate::encoding::Malformed;

const ACCESS_TO: &str = "access to";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    ConnectionForced = 320,
    AccessRefused = 403,
    NotFound = 404,
    ResourceLocked = 405,
    PreconditionFailed = 406,
    FrameError = 501,
    SyntaxError = 502,
    CommandInvalid = 503,
    ChannelError = 504,
    UnexpectedFrame = 505,
    ResourceError = 506,
    NotAllowed = 530,
    NotImplemented = 540,
    InternalError = 541,
}

impl Code {
    pub fn name(self) -> &'static str {
        match self {
            Self::ConnectionForced => "CONNECTION_FORCED",
            Self::AccessRefused => "ACCESS_REFUSED",
            Self::NotFound => "NOT_FOUND",
            Self::ResourceLocked => "RESOURCE_LOCKED",
            Self::PreconditionFailed => "PRECONDITION_FAILED",
            Self::FrameError => "FRAME_ERROR",
            Self::SyntaxError => "SYNTAX_ERROR",
            Self::CommandInvalid => "COMMAND_INVALID",
            Self::ChannelError => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::ResourceError => "RESOURCE_ERROR",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::NotImplemented => "NOT_IMPLEMENTED",
            Self::InternalError => "INTERNAL_ERROR",
        }
    }

    /// The others close the connection.
    pub fn closes_only_its_channel(self) -> bool {
        matches!(self, Self::AccessRefused | Self::NotFound | Self::ResourceLocked | Self::PreconditionFailed)
    }

    pub fn because(self, detail: impl ToString) -> Exception {
        Exception { code: self, detail: detail.to_string() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} - {detail}", code.name())]
pub struct Exception {
    pub code: Code,
    pub detail: String,
}

impl Exception {
    /// [`Code::AccessRefused`] also stands for what nobody may do.
    pub fn is_for_want_of_permission(&self) -> bool {
        self.code == Code::AccessRefused && self.detail.starts_with(ACCESS_TO)
    }
}

impl From<Malformed> for Exception {
    fn from(problem: Malformed) -> Self {
        Code::SyntaxError.because(problem)
    }
}

/// A queue or an exchange, as errors name it.
#[derive(Clone, Copy, Debug)]
pub struct Named<'a> {
    kind: &'static str,
    pub vhost: &'a str,
    pub name: &'a str,
}

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} '{}' in vhost '{}'", self.kind, self.name, self.vhost)
    }
}

impl<'a> Named<'a> {
    pub fn queue(vhost: &'a str, name: &'a str) -> Self {
        Self { kind: "queue", vhost, name }
    }

    pub fn exchange(vhost: &'a str, name: &'a str) -> Self {
        Self { kind: "exchange", vhost, name }
    }

    pub fn not_found(self) -> Exception {
        Code::NotFound.because(format_args!("no {self}"))
    }

    pub(crate) fn reserved(self) -> Exception {
        Code::AccessRefused.because(format_args!("{} name '{}' contains reserved prefix 'amq.*'", self.kind, self.name))
    }

    pub fn invalid(self, argument: &str, problem: impl fmt::Display) -> Exception {
        Code::PreconditionFailed.because(format_args!("invalid arg '{argument}' for {self}: {problem}"))
    }

    pub(crate) fn inequivalent(self, argument: &str, received: &str, current: &str) -> Exception {
        let detail = format!("inequivalent arg '{argument}' for {self}: received {received} but current is {current}");
        Code::PreconditionFailed.because(detail)
    }

    pub fn denied(self, denied: Denied) -> Exception {
        Code::AccessRefused.because(format_args!("{ACCESS_TO} {self} refused: {denied}"))
    }

    pub fn queue_error(self, error: QueueError) -> Exception {
        match error {
            QueueError::Denied(denied) => self.denied(denied),
            QueueError::Gone => self.not_found(),
            QueueError::ExclusiveUse => Code::AccessRefused.because(format_args!("{self} in exclusive use")),
            QueueError::InUse => Code::PreconditionFailed.because(format_args!("{self} in use")),
            QueueError::NotEmpty => Code::PreconditionFailed.because(format_args!("{self} not empty")),
            QueueError::Full => Code::PreconditionFailed.because(format_args!("{self} is full")),
            // Clients recover a connection by themselves, but not a channel.
            QueueError::Unavailable => Code::InternalError.because(format_args!("{self} is unavailable")),
        }
    }

    pub fn define_error(self, error: DefineError) -> Exception {
        match error {
            DefineError::Invalid(invalid) if invalid.field == "vhost" => {
                Code::PreconditionFailed.because(format_args!("cannot declare {self}: {}", invalid.problem))
            }
            DefineError::Invalid(invalid) if invalid.field == "weight" => {
                Code::PreconditionFailed.because(invalid.problem)
            }
            DefineError::Invalid(invalid) => self.invalid(crate::arguments::name_of(invalid.field), invalid.problem),
            DefineError::Denied(denied) => self.denied(denied),
            DefineError::NoVhost(vhost) => Code::NotFound.because(format_args!("vhost {vhost} not found")),
            DefineError::NoQueue(name) => Named::queue(self.vhost, &name).not_found(),
            DefineError::NoExchange(name) => Named::exchange(self.vhost, &name).not_found(),
            DefineError::ExchangeInUse => Code::PreconditionFailed.because(format_args!("{self} in use")),
            DefineError::Unavailable => Code::InternalError.because(format_args!("cannot change {self}: {error}")),
            _ => Code::PreconditionFailed.because(format_args!("cannot declare {self}: {error}")),
        }
    }

    pub fn route_error(self, error: RouteError) -> Exception {
        match error {
            RouteError::Denied(denied) => self.denied(denied),
            RouteError::NoExchange => self.not_found(),
            RouteError::InternalExchange => {
                Code::AccessRefused.because(format_args!("cannot publish to internal {self}"))
            }
        }
    }
}
