//! The users that the configuration asks for: the first administrator, and a viewer for Prometheus.

use triq_core::access::PasswordHash;
use triq_core::{Broker, Role};

use crate::Failure;
use crate::config::Account;

/// A configured account that has a password.
struct Login {
    name: String,
    password: String,
    reset: bool,
}

pub(crate) struct Accounts {
    admin: Option<Login>,
    monitor: Option<Login>,
}

/// All of a file but for the line ending that editors and `echo` add.
pub(crate) fn read_secret(bytes: &[u8]) -> Option<String> {
    Some(triq_core::decode_text(bytes)?.trim_end_matches(['\r', '\n']).into())
}

fn wanted(section: &str, account: &Account) -> Result<Option<Login>, String> {
    let password = match (&account.password, &account.password_file) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err(format!("{section}.password and {section}.password_file cannot both be set")),
        (Some(password), None) => password.clone(),
        (None, Some(path)) => {
            let unreadable = |why: String| format!("{section}.password_file: cannot read {}: {why}", path.display());
            let bytes = std::fs::read(path).map_err(|error| unreadable(error.to_string()))?;
            read_secret(&bytes)
                .ok_or_else(|| unreadable("it is not UTF-8 text, nor UTF-16 with a byte-order mark".into()))?
        }
    };
    if password.is_empty() {
        return Err(format!("{section}: the password is empty"));
    }
    Ok(Some(Login { name: account.username.clone(), password, reset: account.reset }))
}

impl Accounts {
    pub(crate) fn new(admin: &Account, monitor: &Account) -> Result<Self, String> {
        if admin.username == monitor.username {
            return Err("admin.username and monitor.username must differ".into());
        }
        Ok(Self { admin: wanted("admin", admin)?, monitor: wanted("monitor", monitor)? })
    }

    /// A password that was changed at run time stays, unless `reset` says otherwise. Several nodes may do this at once.
    pub(crate) async fn make(&self, broker: &Broker) -> Result<(), Failure> {
        if let Some(admin) = &self.admin {
            let has_users = broker.definitions().has_users();
            if !has_users && broker.users().add_first(&admin.name, PasswordHash::of(&admin.password).await?).await? {
                tracing::info!(user = admin.name, "made the first administrator; everyone must sign in from now on");
            }
            admin.keep(broker, Role::Administrator, false).await?;
        }
        match &self.monitor {
            Some(monitor) => monitor.keep(broker, Role::Viewer, true).await,
            None => Ok(()),
        }
    }
}

impl Login {
    async fn keep(&self, broker: &Broker, role: Role, make_if_missing: bool) -> Result<(), Failure> {
        let user = broker.definitions().user(&self.name).cloned();
        if let Some(user) = user.as_ref().filter(|user| user.role == role)
            && let Some(hash) = &user.password
            && hash.is_of(&self.password).await
        {
            return Ok(());
        }
        if self.reset || make_if_missing && user.is_none() {
            let hash = Some(PasswordHash::of(&self.password).await?);
            let set = broker.users().set(&self.name, move |user| (user.role, user.password) = (role, hash.clone()));
            set.await.map_err(|error| format!("cannot set up the user {:?}: {error}", self.name))?;
            tracing::info!(user = self.name, %role, "set a user's password from the configuration");
        } else {
            tracing::warn!(
                user = self.name,
                "the configured password is not this user's, and has no effect without `reset = true`"
            );
        }
        Ok(())
    }
}
