//! Every route under `/api`: one table, from which come both the matching and the OpenAPI document.

use axum::http::StatusCode;
use triq_core::ReportSubject;

use super::bindings::{self, Ends};
use super::request::{Call, CallResult, Failure, deleted};
use super::{clients, definitions, exchanges, health, listing, messages, overview, policies, queues, users, vhosts};
use crate::openapi::{About, about};

/// Each row is a method, the segments of a path, a description, and the answer.
macro_rules! routes {
    ($call:ident; $($method:literal [$($segment:tt),*] $about:expr => $answer:expr,)*) => {
        pub(super) const ALL: &[(&str, &[&str], About)] = &[$(($method, &[$(stringify!($segment)),*], $about)),*];

        #[allow(unused_variables)]
        pub(super) fn find(method: &str, path: &[&str]) -> Option<About> {
            match (method, path) {
                $(($method, &[$($segment),*]) => Some($about),)*
                _ => None,
            }
        }

        #[allow(unused_variables)]
        pub(super) async fn follow($call: &Call, method: &str, path: &[&str]) -> CallResult {
            match (method, path) {
                $(($method, &[$($segment),*]) => $answer,)*
                ("GET", _) => Err(Failure::not_found()),
                _ => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed")),
            }
        }
    };
}

const fn list(summary: &'static str) -> About {
    about(summary).query("name use_regex sort sort_reverse page page_size columns").gives("Listing")
}

const fn show(summary: &'static str) -> About {
    about(summary).query("columns").gives("Object")
}

/// 201 if it is new.
const fn put(summary: &'static str) -> About {
    about(summary).statuses(&[201, 204])
}

/// 503 if the check fails.
const fn check(summary: &'static str) -> About {
    about(summary).gives("Object").or_management_tag()
}

const IN_SERVICE: About = check("Whether this node can serve clients");
const BIND: About = about("Make a binding").by_permission().takes("Binding").statuses(&[201]);
const IMPORT: About = about("Import definitions").query("users report skip_unsupported").takes("Object");

routes! { call;
    "GET" ["overview"] show("Sum up the broker").or_management_tag() => overview::overview(call).await,
    "GET" ["nodes"] list("List nodes") => listing::many(call, overview::nodes(call).await),
    "GET" ["nodes", name] show("Show a node")
        => listing::one(call, overview::nodes(call).await.into_iter().find(|node| node["name"] == name)),
    "GET" ["cluster-name"] show("Show the cluster's name").or_management_tag()
        => listing::one(call, Some(overview::cluster_name())),
    "GET" ["feature-flags"] list("List the feature flags that libraries ask for") => health::feature_flags(call),

    "GET" ["health", "checks", "alarms"] check("Whether no node has an alarm") => health::alarms(call).await,
    "GET" ["health", "checks", "local-alarms"] check("Whether this node has no alarm") => health::local_alarms(call),
    "GET" ["health", "checks", "is-in-service"] IN_SERVICE => health::in_service(call),
    "GET" ["health", "checks", "ready-to-serve-clients"] IN_SERVICE => health::in_service(call),
    "GET" ["health", "checks", "virtual-hosts"] IN_SERVICE => health::in_service(call),
    "GET" ["health", "checks", "metadata-store", "initialized"] IN_SERVICE => health::in_service(call),
    "GET" ["healthchecks", "node"] IN_SERVICE => health::in_service(call),
    "GET" ["aliveness-test", vhost] IN_SERVICE => health::in_service(call),

    "GET" ["vhosts"] list("List virtual hosts").or_management_tag() => vhosts::list(call).await,
    "GET" ["vhosts", vhost] show("Show a virtual host").or_management_tag() => vhosts::show(call, vhost).await,
    "PUT" ["vhosts", vhost] put("Add or describe a virtual host").takes("Vhost") => vhosts::set(call, vhost).await,
    "DELETE" ["vhosts", vhost] about("Delete a virtual host with all in it")
        => deleted(call.broker.topology().delete_vhost(vhost).await?),
    "GET" ["vhost-limits"] list("List virtual hosts' limits").or_management_tag() => vhosts::list_limits(call, None),
    "GET" ["vhost-limits", vhost] list("List a virtual host's limits").or_management_tag()
        => vhosts::list_limits(call, Some(vhost)),
    "PUT" ["vhost-limits", vhost, name] about("Set `max-connections` or `max-queues`").takes("VhostLimit")
        => vhosts::set_limit(call, vhost, name).await,
    "DELETE" ["vhost-limits", vhost, name] about("Remove a limit") => vhosts::delete_limit(call, vhost, name).await,

    "GET" ["queues"] list("List queues").or_management_tag() => queues::list(call, None).await,
    "GET" ["queues", vhost] list("List a virtual host's queues").or_management_tag()
        => queues::list(call, Some(vhost)).await,
    "GET" ["queues", vhost, name] show("Show a queue").by_permission() => queues::show(call, vhost, name).await,
    "PUT" ["queues", vhost, name] put("Declare a queue").by_permission().takes("Declaration")
        => queues::declare(call, vhost, name).await,
    "DELETE" ["queues", vhost, name] about("Delete a queue").by_permission().query("if-unused if-empty")
        => queues::delete(call, vhost, name).await,
    "DELETE" ["queues", vhost, name, "contents"] about("Purge a queue").by_permission() => queues::purge(call, vhost, name).await,
    "POST" ["queues", vhost, name, "get"] about("Take messages").by_permission().takes("Get").gives("[Object]")
        => messages::get(call, vhost, name).await,
    "GET" ["queues", vhost, name, "bindings"] list("List a queue's bindings").or_management_tag()
        => bindings::list_to(call, vhost, "q", name),

    "GET" ["exchanges"] list("List exchanges").or_management_tag() => exchanges::list(call, None),
    "GET" ["exchanges", vhost] list("List a virtual host's exchanges").or_management_tag()
        => exchanges::list(call, Some(vhost)),
    "GET" ["exchanges", vhost, name] show("Show an exchange").or_management_tag() => exchanges::show(call, vhost, name),
    "PUT" ["exchanges", vhost, name] put("Declare an exchange").by_permission().takes("Declaration")
        => exchanges::declare(call, vhost, name).await,
    "DELETE" ["exchanges", vhost, name] about("Delete an exchange").by_permission().query("if-unused")
        => exchanges::delete(call, vhost, name).await,
    "POST" ["exchanges", vhost, name, "publish"] about("Publish a message").by_permission().takes("ExchangePublish").gives("Routed")
        => messages::publish(call, vhost, name).await,
    "GET" ["exchanges", vhost, name, "bindings", "source"] list("List the bindings from an exchange").or_management_tag()
        => bindings::list_from(call, vhost, name),
    "GET" ["exchanges", vhost, name, "bindings", "destination"] list("List the bindings to an exchange").or_management_tag()
        => bindings::list_to(call, vhost, "e", name),

    "GET" ["bindings"] list("List bindings").or_management_tag() => bindings::list(call, None),
    "GET" ["bindings", vhost] list("List a virtual host's bindings").or_management_tag()
        => bindings::list(call, Some(vhost)),
    "GET" ["bindings", vhost, "e", source, kind, destination]
        list("List the bindings to a queue (kind `q`) or an exchange (kind `e`)").or_management_tag()
        => ends(vhost, source, kind, destination)?.list(call),
    "POST" ["bindings", vhost, "e", source, kind, destination] BIND
        => ends(vhost, source, kind, destination)?.bind(call).await,
    "GET" ["bindings", vhost, "e", source, kind, destination, key] show("Show a binding").or_management_tag()
        => ends(vhost, source, kind, destination)?.show(call, key),
    "DELETE" ["bindings", vhost, "e", source, kind, destination, key] about("Delete a binding").by_permission()
        => ends(vhost, source, kind, destination)?.unbind(call, key).await,

    "GET" ["policies"] list("List policies").or_management_tag() => policies::list(call, None),
    "GET" ["policies", vhost] list("List a virtual host's policies").or_management_tag()
        => policies::list(call, Some(vhost)),
    "GET" ["policies", vhost, name] show("Show a policy").or_management_tag() => policies::show(call, vhost, name),
    "PUT" ["policies", vhost, name] put("Set a policy").takes("Policy") => policies::set(call, vhost, name).await,
    "DELETE" ["policies", vhost, name] about("Delete a policy")
        => deleted(call.broker.topology().delete_policy(vhost, name).await?),

    "GET" ["connections"] list("List AMQP connections").or_management_tag()
        => clients::list(call, ReportSubject::Connections, None).await,
    "GET" ["vhosts", vhost, "connections"] list("List a virtual host's AMQP connections").or_management_tag()
        => clients::list(call, ReportSubject::Connections, Some(vhost)).await,
    "GET" ["connections", name] show("Show a connection").or_management_tag()
        => clients::show(call, ReportSubject::Connections, name).await,
    "DELETE" ["connections", name] about("Close a connection") => clients::close(call, name).await,
    "GET" ["connections", name, "channels"] list("List a connection's channels").or_management_tag()
        => clients::channels_of(call, name).await,
    "GET" ["channels"] list("List channels").or_management_tag()
        => clients::list(call, ReportSubject::Channels, None).await,
    "GET" ["vhosts", vhost, "channels"] list("List a virtual host's channels").or_management_tag()
        => clients::list(call, ReportSubject::Channels, Some(vhost)).await,
    "GET" ["channels", name] show("Show a channel").or_management_tag()
        => clients::show(call, ReportSubject::Channels, name).await,
    "GET" ["consumers"] list("List AMQP consumers").or_management_tag()
        => clients::list(call, ReportSubject::Consumers, None).await,
    "GET" ["consumers", vhost] list("List a virtual host's AMQP consumers").or_management_tag()
        => clients::list(call, ReportSubject::Consumers, Some(vhost)).await,

    "GET" ["whoami"] show("Show who is signed in").by_permission().gives("Me") => users::whoami(call),
    "GET" ["users"] list("List users").for_administrators() => users::list(call),
    "GET" ["users", user] show("Show a user").for_administrators() => users::show(call, user),
    "PUT" ["users", user] put("Add or change a user").takes("User") => users::set(call, user).await,
    "DELETE" ["users", user] about("Delete a user") => deleted(call.broker.users().delete(user).await?),
    "GET" ["permissions"] list("List permissions").for_administrators()
        => listing::many(call, users::permissions(call, None, None)),
    "GET" ["users", user, "permissions"] list("List a user's permissions").for_administrators()
        => listing::many(call, users::permissions(call, None, Some(user))),
    "GET" ["vhosts", vhost, "permissions"] list("List a virtual host's permissions").for_administrators()
        => listing::many(call, users::permissions(call, Some(vhost), None)),
    "GET" ["permissions", vhost, user] show("Show a permission").for_administrators()
        => listing::one(call, users::permissions(call, Some(vhost), Some(user)).pop()),
    "PUT" ["permissions", vhost, user] put("Set a permission").takes("Permission")
        => users::set_permission(call, vhost, user).await,
    "DELETE" ["permissions", vhost, user] about("Shut a user out of a virtual host")
        => users::delete_permission(call, vhost, user).await,
    "GET" ["topic-permissions"] list("List rules on routing keys").for_administrators()
        => listing::many(call, users::topic_permissions(call, None, None)),
    "GET" ["topic-permissions", vhost, user] list("List a user's rules on routing keys").for_administrators()
        => match users::topic_permissions(call, Some(vhost), Some(user)) {
            rules if rules.is_empty() => Err(Failure::not_found()),
            rules => listing::many(call, rules),
        },
    "PUT" ["topic-permissions", vhost, user] put("Set a rule on an exchange's routing keys").takes("TopicPermission")
        => users::set_topic_permission(call, vhost, user).await,
    "DELETE" ["topic-permissions", vhost, user] about("Delete a user's rules on routing keys")
        => users::delete_topic_permissions(call, vhost, user).await,

    "GET" ["definitions"] about("Export definitions").query("users").gives("Object") => definitions::export(call, None),
    "GET" ["definitions", vhost] about("Export a virtual host's definitions").gives("Object")
        => definitions::export(call, Some(vhost)),
    "POST" ["definitions"] IMPORT => definitions::import(call, None).await,
    "PUT" ["definitions"] IMPORT => definitions::import(call, None).await,
    "POST" ["definitions", vhost] IMPORT => definitions::import(call, Some(vhost)).await,
    "PUT" ["definitions", vhost] IMPORT => definitions::import(call, Some(vhost)).await,
}

fn ends<'a>(vhost: &'a str, source: &'a str, kind: &str, destination: &'a str) -> Result<Ends<'a>, Failure> {
    matches!(kind, "q" | "e").then(|| Ends::new(vhost, source, kind, destination)).ok_or_else(Failure::not_found)
}
