//! `triq user`

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use triq_core::access::TopicPermission;

use super::api::{escaped, read_password};
use super::output::{cell, confirm, table};
use super::user_files::Import;
use super::{Api, Run};
use crate::Failure;

const ROLES: [&str; 3] = ["administrator", "viewer", "client"];

#[derive(Debug, Subcommand)]
pub(crate) enum UserCommand {
    /// List users
    List,
    /// Add a user. The first must be an administrator, and from then on everyone must sign in
    Add {
        name: String,
        #[arg(long, value_parser = ROLES, default_value = "client")]
        role: String,
        #[command(flatten)]
        password: NewPassword,
        /// For one that signs in only by certificate or API key
        #[arg(long, conflicts_with = "new_password_file")]
        no_password: bool,
        /// For its MQTT and RESP connections, if not /
        #[arg(long, value_name = "NAME")]
        default_vhost: Option<String>,
        /// One of RabbitMQ's tags; may repeat. With `management`, it can list the queues of its virtual hosts
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
    },
    /// Change a user's password
    SetPassword {
        name: String,
        #[command(flatten)]
        password: NewPassword,
    },
    /// Change a user's role
    SetRole {
        name: String,
        #[arg(value_parser = ROLES)]
        role: String,
    },
    /// Delete a user with its keys, and close its connections
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Set all that a user may do in the virtual host, in place of what it could
    Grant(Grant),
    /// Shut a user out of the virtual host
    Revoke { name: String },
    /// List permissions in all virtual hosts
    Permissions {
        /// Only this user's
        name: Option<String>,
    },
    /// Add the users of EMQX's CSV or JSON file, or of Mosquitto's password and ACL files
    Import(Import),
    /// List the sources of sign-ins, and why the node has refused sign-ins
    Sources,
    /// Make, list and delete API keys
    #[command(subcommand)]
    Key(KeyCommand),
}

#[derive(Debug, Args)]
pub(crate) struct NewPassword {
    /// File that holds it, or `-` for standard input, in place of a prompt
    #[arg(long, value_name = "FILE")]
    new_password_file: Option<PathBuf>,
}

impl NewPassword {
    fn read(&self, name: &str) -> Result<String, Failure> {
        let ask = |prompt: &str| read_password(self.new_password_file.as_deref(), prompt, "give --new-password-file");
        let password = ask(&format!("New password of {name}: "))?;
        if self.new_password_file.is_none() && ask("Once more: ")? != password {
            return Err("the two differ".into());
        }
        Ok(password)
    }
}

/// Patterns and filters may hold ${clientid} and ${username}.
#[derive(Debug, Args)]
pub(crate) struct Grant {
    name: String,
    /// Queues and exchanges that it may make, change and delete
    #[arg(long, value_name = "REGEX", default_value = "")]
    configure: String,
    /// Queues and exchanges that it may send to
    #[arg(long, value_name = "REGEX", default_value = "")]
    write: String,
    /// Queues that it may consume and purge, and exchanges that it may bind from
    #[arg(long, value_name = "REGEX", default_value = "")]
    read: String,
    /// Queues whose messages it may look at, without taking or removing any
    #[arg(long, value_name = "REGEX", default_value = "")]
    peek: String,
    /// Topics that it may publish to, such as 'devices/${username}/#'; may repeat
    #[arg(long, value_name = "FILTER")]
    write_topic: Vec<String>,
    /// Topics that it may subscribe to; may repeat
    #[arg(long, value_name = "FILTER")]
    read_topic: Vec<String>,
    /// Topics that it may neither publish nor subscribe to, whatever the others allow; may repeat
    #[arg(long, value_name = "FILTER")]
    deny_topic: Vec<String>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum KeyCommand {
    /// Make a key that acts for a user, and show its secret once
    Create {
        #[arg(id = "owner", value_name = "USER")]
        user: String,
        name: String,
        /// It is only a viewer, whatever its user is
        #[arg(long)]
        read_only: bool,
        /// In UTC, such as 2030-01-31T00:00:00Z
        #[arg(long, value_name = "TIME")]
        expires: Option<String>,
    },
    /// List keys
    List,
    /// Delete a key, and close its connections
    Delete { name: String },
}

impl Run for UserCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let user = |name: &str| format!("/api/users/{}", escaped(name));
        let permission = |name: &str| format!("/api/permissions/{}/{}", api.vhost(), escaped(name));
        // A PUT would make one that is missing.
        let must_exist =
            |name: &str| api.find(&user(name))?.ok_or_else(|| Failure::from(format!("there is no user {name}")));
        match self {
            Self::Sources => api.show(&api.get("/api/v5/sign_in_sources")?, |found| {
                let columns = [("MECHANISM", "/mechanism"), ("SOURCE", "/detail"), ("NOT IN FORCE", "/problem")];
                let refusals = found["refusals"].as_object().into_iter().flatten();
                let refusals = refusals.map(|(reason, count)| json!({"reason": reason, "count": count})).collect();
                let sources = table(&found["sources"], &columns, "Only stored users can sign in.");
                let refusals =
                    table(&refusals, &[("REFUSED FOR", "/reason"), ("SIGN-INS", "/count")], "None was refused.");
                format!("{sources}\n\n{refusals}")
            }),
            Self::List => api.show(&api.get("/api/users")?, |users| {
                let columns = [
                    ("NAME", "/name"),
                    ("ROLE", "/role"),
                    ("PASSWORD", "/has_password"),
                    ("DEFAULT VHOST", "/default_vhost"),
                    ("TAGS", "/tags"),
                ];
                // Most users have no tag but the one for their role.
                let has_own_tag = |user: &Value| user["tags"].get(usize::from(user["role"] != "client")).is_some();
                let shows_tags = users.as_array().is_some_and(|users| users.iter().any(has_own_tag));
                table(
                    users,
                    &columns[..columns.len() - usize::from(!shows_tags)],
                    "There are no users, so nobody has to sign in.",
                )
            }),
            Self::Add { name, role, password, no_password, default_vhost, tags } => {
                if api.find(&user(&name))?.is_some() {
                    return Err(format!("the user {name} exists").into());
                }
                let password = (!no_password).then(|| password.read(&name)).transpose()?;
                api.send(
                    "PUT",
                    &user(&name),
                    &json!({"role": role, "password": password, "default_vhost": default_vhost, "tags": tags}),
                )?;
                api.done(format!("Added the {role} {name}."))
            }
            Self::SetPassword { name, password } => {
                must_exist(&name)?;
                api.send("PUT", &user(&name), &json!({"password": password.read(&name)?}))?;
                api.done(format!("Changed the password of {name}."))
            }
            Self::SetRole { name, role } => {
                must_exist(&name)?;
                api.send("PUT", &user(&name), &json!({"role": role}))?;
                api.done(format!("The role of {name} is now {role}."))
            }
            Self::Delete { name, yes } => {
                must_exist(&name)?;
                let is_last = api.get("/api/users?page=1&page_size=1")?["total_count"] == 1;
                let consequence = if is_last { " Without any user, nobody is asked to sign in." } else { "" };
                confirm(&format!("Delete the user {name}?{consequence}"), yes)?;
                api.delete(&user(&name))?;
                api.done(format!("Deleted the user {name}.{consequence}"))
            }
            Self::Grant(Grant { name, configure, write, read, peek, mut write_topic, mut read_topic, deny_topic }) => {
                let denials = || deny_topic.iter().map(|filter| format!("{}{filter}", TopicPermission::DENY));
                write_topic.extend(denials());
                read_topic.extend(denials());
                let names_topics = !(write_topic.is_empty() && read_topic.is_empty());
                let topics = names_topics.then(|| json!({"write": write_topic, "read": read_topic}));
                api.send(
                    "PUT",
                    &permission(&name),
                    &json!({"configure": configure, "write": write, "read": read, "peek": peek, "topics": topics}),
                )?;
                api.done(format!("Set the permissions of {name}."))
            }
            Self::Revoke { name } => {
                api.delete(&permission(&name))?;
                api.done(format!("Revoked the permissions of {name}."))
            }
            Self::Permissions { name } => {
                name.iter().try_for_each(|name| must_exist(name).map(drop))?;
                let path = name.map_or("/api/permissions".into(), |name| user(&name) + "/permissions");
                api.show(&api.get(&path)?, permissions)
            }
            Self::Import(import) => import.run(api),
            Self::Key(command) => command.run(api),
        }
    }
}

fn permissions(rows: &Value) -> String {
    let columns = [
        ("USER", "/user"),
        ("VHOST", "/vhost"),
        ("CONFIGURE", "/configure"),
        ("WRITE", "/write"),
        ("READ", "/read"),
        ("WRITE TOPICS", "/topics/write"),
        ("READ TOPICS", "/topics/read"),
        ("PEEK", "/peek"),
    ];
    let shows_peek = rows.as_array().is_some_and(|rows| rows.iter().any(|row| row["peek"].is_string()));
    table(rows, &columns[..columns.len() - usize::from(!shows_peek)], "There are no permissions.")
}

impl Run for KeyCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        const KEYS: &str = "/api/v5/api_key";
        match self {
            Self::Create { user, name, read_only, expires } => {
                let body =
                    json!({"name": name, "user": user, "role": read_only.then_some("viewer"), "expired_at": expires});
                api.show(&api.send("POST", KEYS, &body)?, |key| {
                    let (id, secret) = (cell(&key["api_key"]), cell(&key["api_secret"]));
                    format!("Sign in with these. The secret is not shown again.\nuser name  {id}\npassword   {secret}")
                })
            }
            Self::List => api.show(&api.get(KEYS)?, |keys| {
                let columns = [
                    ("NAME", "/name"),
                    ("ID", "/api_key"),
                    ("USER", "/user"),
                    ("ROLE", "/role"),
                    ("EXPIRES", "/expired_at"),
                ];
                table(keys, &columns, "There are no keys.")
            }),
            Self::Delete { name } => {
                api.delete(&format!("{KEYS}/{}", escaped(&name)))?;
                api.done(format!("Deleted the key {name}."))
            }
        }
    }
}
