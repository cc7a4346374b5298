//! [`Template`]: a text with EMQX's placeholders, such as `${username}`.

use triq_core::Right;
use triq_core::access::SignInAttempt;

#[derive(Clone, Copy, PartialEq)]
enum Placeholder {
    Username,
    ClientId,
    Password,
    PeerHost,
    PeerPort,
    Topic,
    Action,
    Access,
}

/// What a text is sent for, which decides the placeholders that it may have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    SignIn,
    Authorization,
}

/// Each with the one purpose that it is confined to, if it is.
const PLACEHOLDERS: [(&str, Placeholder, Option<Purpose>); 8] = [
    ("username", Placeholder::Username, None),
    ("clientid", Placeholder::ClientId, None),
    ("password", Placeholder::Password, Some(Purpose::SignIn)),
    ("peerhost", Placeholder::PeerHost, None),
    ("peerport", Placeholder::PeerPort, None),
    ("topic", Placeholder::Topic, Some(Purpose::Authorization)),
    ("action", Placeholder::Action, Some(Purpose::Authorization)),
    ("access", Placeholder::Access, Some(Purpose::Authorization)),
];

/// What the placeholders stand for.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub client: &'a SignInAttempt<'a>,
    pub topic: Option<(Right, &'a str)>,
}

impl<'a> Values<'a> {
    pub(super) fn of(client: &'a SignInAttempt<'a>) -> Self {
        Self { client, topic: None }
    }
}

pub(super) struct Template {
    /// Each with the text before it.
    placeholders: Vec<(String, Placeholder)>,
    end: String,
}

impl Template {
    pub(super) fn new(key: &str, mut text: &str, purpose: Purpose) -> Result<Self, String> {
        let known = || PLACEHOLDERS.iter().filter(|(.., only)| only.is_none_or(|only| only == purpose));
        let unknown = || {
            let names: Vec<_> = known().map(|(name, ..)| *name).collect();
            format!("{key} has a placeholder other than {}", names.join(", "))
        };
        let mut placeholders = Vec::new();
        while let Some((before, rest)) = text.split_once("${") {
            let (name, after) = rest.split_once('}').ok_or_else(unknown)?;
            let (_, placeholder, _) = known().find(|(known, ..)| *known == name).ok_or_else(unknown)?;
            placeholders.push((before.into(), *placeholder));
            text = after;
        }
        Ok(Self { placeholders, end: text.into() })
    }

    pub(super) fn of_pairs(
        key: &str,
        pairs: Vec<(String, String)>,
        purpose: Purpose,
    ) -> Result<Vec<(String, Self)>, String> {
        pairs.into_iter().map(|(name, text)| Ok((name, Self::new(key, &text, purpose)?))).collect()
    }

    pub(super) fn has_username(&self) -> bool {
        self.placeholders.iter().any(|(_, placeholder)| *placeholder == Placeholder::Username)
    }

    /// `None` if the password is wanted, and is not text.
    pub(super) fn fill(&self, values: Values<'_>) -> Option<String> {
        self.fill_with(values, |value| Some(value.into()))
    }

    pub(super) fn fill_with(&self, values: Values<'_>, write: impl Fn(&str) -> Option<String>) -> Option<String> {
        let (Values { client, topic }, mut filled) = (values, String::new());
        let by_right =
            |[read, write]: [&'static str; 2]| topic.map(|it| if it.0 == Right::Read { read } else { write });
        for (before, placeholder) in &self.placeholders {
            filled += before;
            filled += &match placeholder {
                Placeholder::Username => write(client.username),
                Placeholder::ClientId => write(client.client_id),
                Placeholder::Password => write(str::from_utf8(client.password).ok()?),
                Placeholder::PeerHost => write(&client.peer.ip().to_canonical().to_string()),
                Placeholder::PeerPort => write(&client.peer.port().to_string()),
                Placeholder::Topic => write(topic?.1),
                Placeholder::Action => write(by_right(["subscribe", "publish"])?),
                Placeholder::Access => write(by_right(["1", "2"])?),
            }?;
        }
        Some(filled + &self.end)
    }
}
