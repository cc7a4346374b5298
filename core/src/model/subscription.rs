//! [`SubscriptionOptions`]: what a session asks for when it subscribes.

use serde::{Deserialize, Serialize};

/// When a subscription gets the retained messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RetainHandling {
    #[default]
    Always,
    IfNew,
    Never,
}

impl TryFrom<u8> for RetainHandling {
    type Error = ();

    fn try_from(number: u8) -> Result<Self, ()> {
        [Self::Always, Self::IfNew, Self::Never].get(usize::from(number)).copied().ok_or(())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionOptions {
    pub qos: u8,
    /// Leaves out what the session publishes itself.
    pub no_local: bool,
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
    /// Comes with each message that the subscription matches.
    pub id: Option<u32>,
}
