//! Why a connection ends, in the words of client events and of AMQP.

use std::io;

use triq_amqp_model::{Code, Exception};
use triq_core::{Attendance, Closing, Departure};

use crate::handshake::End;

pub(crate) fn departure(end: &End, attendance: &Attendance) -> Departure {
    match end {
        End::Requested => Departure::Normal,
        End::Lost(error) if error.kind() == io::ErrorKind::TimedOut => Departure::KeepAliveTimeout,
        End::Lost(_) => Departure::ConnectionLost,
        End::Refused(exception, _) => match exception.code {
            Code::ConnectionForced => attendance.dismissal().unwrap_or(Departure::Kicked),
            Code::AccessRefused | Code::NotAllowed => Departure::NotAuthorized,
            Code::InternalError => Departure::InternalError,
            _ => Departure::ProtocolError,
        },
    }
}

pub(crate) fn forced(why: Closing) -> Exception {
    Code::ConnectionForced.because(match why {
        Closing::ShuttingDown => "broker forced connection closure with reason 'shutdown'",
        Closing::Failed => "the node has lost its store or its place in the cluster",
        Closing::Kicked => "closed by an administrator",
    })
}
