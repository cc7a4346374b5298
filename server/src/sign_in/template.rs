//! [`Template`]: a text with EMQX's placeholders, such as `${username}`.

use triq_core::access::SignInAttempt;

#[derive(Clone, Copy, PartialEq)]
enum Placeholder {
    Username,
    ClientId,
    Password,
    PeerHost,
    PeerPort,
}

pub(super) struct Template {
    /// Each with the text before it.
    placeholders: Vec<(String, Placeholder)>,
    end: String,
}

impl Template {
    pub(super) fn new(key: &str, mut text: &str) -> Result<Self, String> {
        let unknown =
            || format!("{key} has a placeholder other than username, clientid, password, peerhost and peerport");
        let mut placeholders = Vec::new();
        while let Some((before, rest)) = text.split_once("${") {
            let (name, after) = rest.split_once('}').ok_or_else(unknown)?;
            let placeholder = match name {
                "username" => Placeholder::Username,
                "clientid" => Placeholder::ClientId,
                "password" => Placeholder::Password,
                "peerhost" => Placeholder::PeerHost,
                "peerport" => Placeholder::PeerPort,
                _ => return Err(unknown()),
            };
            placeholders.push((before.into(), placeholder));
            text = after;
        }
        Ok(Self { placeholders, end: text.into() })
    }

    pub(super) fn of_pairs(key: &str, pairs: Vec<(String, String)>) -> Result<Vec<(String, Self)>, String> {
        pairs.into_iter().map(|(name, text)| Ok((name, Self::new(key, &text)?))).collect()
    }

    pub(super) fn has_username(&self) -> bool {
        self.placeholders.iter().any(|(_, placeholder)| *placeholder == Placeholder::Username)
    }

    /// `None` if the password is wanted, and is not text.
    pub(super) fn fill(&self, attempt: &SignInAttempt<'_>) -> Option<String> {
        self.fill_with(attempt, |value| Some(value.into()))
    }

    pub(super) fn fill_with(
        &self,
        attempt: &SignInAttempt<'_>,
        write: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let mut filled = String::new();
        for (before, placeholder) in &self.placeholders {
            filled += before;
            filled += &match placeholder {
                Placeholder::Username => write(attempt.username),
                Placeholder::ClientId => write(attempt.client_id),
                Placeholder::Password => write(str::from_utf8(attempt.password).ok()?),
                Placeholder::PeerHost => write(&attempt.peer.ip().to_canonical().to_string()),
                Placeholder::PeerPort => write(&attempt.peer.port().to_string()),
            }?;
        }
        Some(filled + &self.end)
    }
}
