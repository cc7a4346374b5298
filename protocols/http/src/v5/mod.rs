//! `/api/v5`: the REST API in EMQX's shape. A route works on the virtual host in `?vhost=`, or else the default one.

mod backup;
mod bans;
mod browsing;
mod claims;
mod clients;
mod cluster;
mod connections;
mod delayed;
mod details;
mod error;
mod exchanges;
mod extract;
mod figures;
mod groups;
mod keys;
mod listing;
mod messages;
mod paging;
mod permissions;
mod preview;
mod publish;
mod publish_words;
mod queue_request;
mod queues;
mod ranking;
mod retained;
mod rules;
mod scheduled;
mod settings;
mod shared_queues;
mod sign_in;
mod start;
mod status;
mod streams;
mod topics;
mod trace;
mod users;
mod vhosts;

use axum::http::{Method, StatusCode};

use error::Error;
pub(crate) use extract::refuse_unknown;
pub(crate) use figures::Census;
pub(crate) use status::status;

use crate::openapi::{Api, about};

const GET: Method = Method::GET;
const POST: Method = Method::POST;
const PUT: Method = Method::PUT;
const DELETE: Method = Method::DELETE;

const LISTING: &str = "search sort sort_reverse page limit";

#[rustfmt::skip]
pub(crate) fn api() -> Api {
    let mut api = Api::default();

    api.section("Queues");
    // The paths of EMQX today, of its earlier versions, and of its guide.
    let all = "/queues /message_queues/queues /message_queues";
    let one = "/queue/{name} /message_queues/queues/{name} /message_queues/{name}";
    api.add(GET, all, queues::list, about("List queues")
        .query("vhost like_name search condition sort sort_reverse page limit cursor").gives("QueuePage"));
    api.add(POST, all, queues::create, about("Create a queue").by_permission().query("vhost").takes("NewQueue").gives("Queue"));
    api.add(GET, one, queues::show, about("Show a queue").by_permission().query("vhost").gives("Queue"));
    api.add(PUT, one, queues::update, about("Change a queue").by_permission().query("vhost").takes("QueueFields").gives("Queue"));
    api.add(DELETE, one, queues::delete, about("Delete a queue with its messages").by_permission().query("vhost"));
    api.add(GET, "/queue/{name}/details", details::show,
        about("Show a queue with its rules, bindings and consumers").query("vhost").gives("QueueDetails"));
    api.add(GET, "/queue/{name}/keys", keys::show,
        about("Show the busiest and longest-blocked keys of a queue with order by key").by_permission().query("vhost").gives("Keys"));

    api.section("Streams");
    let (all, one) = ("/streams /message_streams/streams", "/stream/{name} /message_streams/streams/{name}");
    api.add(GET, all, streams::list, about("List streams")
        .query("vhost like_name search condition sort sort_reverse page limit cursor").gives("StreamPage"));
    api.add(POST, all, streams::create, about("Create a stream").by_permission().query("vhost").takes("NewStream").gives("Stream"));
    api.add(GET, one, streams::show, about("Show a stream").by_permission().query("vhost").gives("Stream"));
    api.add(PUT, one, streams::update, about("Change a stream").by_permission().query("vhost").takes("StreamFields").gives("Stream"));
    api.add(DELETE, one, streams::delete, about("Delete a stream with its messages and groups").by_permission().query("vhost"));
    api.add(GET, "/stream/{name}/messages", streams::read,
        about("Read from a time or an offset").by_permission().query("vhost from newest_first search page limit cursor truncate").gives("StreamMessagePage"));
    let (all, one) = ("/stream/{name}/groups", "/stream/{name}/groups/{group}");
    api.add(GET, all, groups::list, about("List a stream's groups").by_permission().query("vhost").gives("[Group]"));
    api.add(POST, all, groups::create, about("Create a group").by_permission().query("vhost").takes("NewGroup").gives("Group"));
    api.add(GET, one, groups::show, about("Show a group").by_permission().query("vhost").gives("Group"));
    api.add(DELETE, one, groups::delete, about("Delete a group").by_permission().query("vhost"));
    api.add(POST, "/stream/{name}/groups/{group}/move", groups::move_to,
        about("Move a group to another place in its stream").by_permission().query("vhost").takes("Move").gives("Group"));

    api.section("Messages");
    api.add(GET, "/queue/{name}/messages", messages::peek,
        about("Peek at messages, changing nothing").by_permission().query("vhost from newest_first search page limit cursor ready truncate").gives("QueueMessagePage"));
    api.add(DELETE, "/queue/{name}/messages", messages::purge,
        about("Purge all that no consumer holds").by_permission().query("vhost").gives("Purged"));
    api.add(POST, "/queue/{name}/redrive", messages::redrive,
        about("Move this queue's dead letters back to where they died").by_permission().query("vhost").takes("Redrive").gives("Redriven"));
    api.add(POST, "/queue/{name}/take", claims::take,
        about("Claim messages, until they are settled or the claim lapses").by_permission().query("vhost").takes("Take").gives("MessagePage"));
    api.add(POST, "/queue/{name}/settle", claims::settle,
        about("Settle claimed messages").by_permission().query("vhost").takes("Settle").gives("Settled"));
    api.add(POST, "/publish", publish::one,
        about("Publish a message").by_permission().query("vhost").takes("Publish").gives("Published").statuses(&[200, 202]));
    api.add(POST, "/publish/bulk", publish::bulk,
        about("Publish messages").by_permission().query("vhost").takes("[Publish]").gives("[Published]").statuses(&[200, 202]));

    api.section("Exchanges and virtual hosts");
    api.add(GET, "/exchanges", exchanges::list,
        about("List exchanges with their counts").query("vhost search sort sort_reverse page limit").gives("ExchangePage"));
    api.add(GET, "/exchange/{name}", exchanges::show, about("Show an exchange").query("vhost").gives("Exchange"));
    api.add(GET, "/exchange/{name}/bindings", exchanges::list_bindings,
        about("List an exchange's bindings").query("vhost incoming search sort sort_reverse page limit").gives("BindingPage"));
    api.add(GET, "/vhosts", vhosts::list, about("List virtual hosts with their counts").query(LISTING).gives("VhostPage"));
    api.add(POST, "/vhosts", vhosts::create, about("Add a virtual host, unless it exists").takes("NewVhost"));

    api.section("Clients");
    api.add(GET, "/connections", connections::list,
        about("List the connections of all protocols").query("vhost protocol search sort sort_reverse page limit").gives("ConnectionPage"));
    api.add(GET, "/connections/{id}", connections::show, about("Show a connection with what it consumes").gives("ConnectionDetails"));
    api.add(DELETE, "/connections/{id}", connections::close, about("Close a connection"));
    api.add(GET, "/clients", clients::list, about("List MQTT sessions").gives("ClientPage")
        .query("vhost clientid username like_clientid like_username conn_state node ip_address clean_start proto_ver \
                gte_connected_at lte_connected_at search sort sort_reverse page limit"));
    api.add(POST, "/clients/kickout/bulk", clients::kick_all, about("End sessions").query("vhost").takes("ClientIds"));
    api.add(GET, "/clients/{id}", clients::show, about("Show a session").query("vhost").gives("Client"));
    api.add(DELETE, "/clients/{id}", clients::kick, about("End a session").query("vhost"));
    api.add(GET, "/clients/{id}/subscriptions", clients::subscriptions_of,
        about("List a session's subscriptions").query("vhost").gives("[Subscription]"));
    api.add(POST, "/clients/{id}/subscribe", clients::subscribe,
        about("Subscribe a session").query("vhost").takes("SubscriptionRule").gives("Subscription"));
    api.add(POST, "/clients/{id}/unsubscribe", clients::unsubscribe,
        about("Unsubscribe a session").query("vhost").takes("Topic"));
    api.add(GET, "/subscriptions", clients::subscriptions, about("List subscriptions").gives("SubscriptionPage")
        .query("vhost clientid topic match_topic qos share_group state page limit"));
    api.add(GET, "/topics", topics::list,
        about("List the topic filters that sessions subscribe to").query("vhost topic node page limit").gives("Object"));
    api.add(GET, "/topics/{*topic}", topics::show,
        about("List the nodes that have subscribers of a topic filter").query("vhost").gives("[Object]"));

    api.section("Retained messages");
    let (all, one) = ("/mqtt/retainer/messages", "/mqtt/retainer/message/{*topic}");
    api.add(GET, all, retained::list, about("List them").query("vhost topic search sort sort_reverse page limit").gives("RetainedPage"));
    api.add(DELETE, all, retained::delete_all, about("Delete all").query("vhost"));
    api.add(GET, one, retained::show, about("Show one with its payload").by_permission().query("vhost").gives("Retained"));
    api.add(DELETE, one, retained::delete, about("Delete one").by_permission().query("vhost"));

    api.section("Delayed messages");
    let one = "/mqtt/delayed/messages/{node}/{msgid}";
    api.add(GET, "/mqtt/delayed/messages", delayed::list,
        about("List them, the next to be due first").query("vhost exchange search page limit cursor").gives("DelayedPage"));
    api.add(DELETE, "/mqtt/delayed/messages/{topic}", delayed::cancel_topic, about("Cancel all for a topic").query("vhost"));
    api.add(GET, one, delayed::show, about("Show one with its payload").by_permission().query("vhost").gives("Delayed"));
    api.add(DELETE, one, delayed::cancel, about("Cancel one").by_permission().query("vhost"));
    api.add(POST, "/mqtt/delayed/messages/{node}/{msgid}/send", delayed::send_now,
        about("Send one now").by_permission().query("vhost"));
    api.add(GET, "/queue/{name}/delayed", scheduled::list,
        about("List those that wait in a queue, in the order of sending").by_permission().query("vhost search page limit cursor truncate").gives("ScheduledPage"));
    api.add(DELETE, "/queue/{name}/delayed/{id}", scheduled::cancel, about("Cancel one that waits in a queue").by_permission().query("vhost"));
    api.add(POST, "/queue/{name}/delayed/{id}/send", scheduled::send_now,
        about("Make one that waits in a queue due now").by_permission().query("vhost"));

    api.section("Settings");
    let (mq, rules) = ("/queues/config /message_queues/config", "/mqtt/auto_subscribe");
    api.add(GET, mq, settings::show_mq, about("Show the queue settings").gives("Settings"));
    api.add(PUT, mq, settings::update_mq, about("Change the queue settings").takes("Settings"));
    let streams = "/streams/config /message_streams/config";
    api.add(GET, streams, settings::show_streams, about("Show the stream settings").gives("Settings"));
    api.add(PUT, streams, settings::update_streams, about("Change the stream settings").takes("Settings"));
    api.add(GET, rules, settings::show_auto_subscribe, about("List the auto-subscribe rules").gives("[SubscriptionRule]"));
    api.add(PUT, rules, settings::update_auto_subscribe,
        about("Replace the auto-subscribe rules").takes("[SubscriptionRule]").gives("[SubscriptionRule]"));
    api.add(GET, "/configs/mqtt", settings::show_mqtt, about("Show the MQTT settings").gives("Settings"));
    api.add(PUT, "/configs/mqtt", settings::update_mqtt,
        about("Change the MQTT settings").takes("Settings").gives("Settings"));
    api.add(GET, "/configs/global_zone", settings::show_zone, about("Show the MQTT settings, under `mqtt`").gives("Object"));
    api.add(PUT, "/configs/global_zone", settings::update_zone,
        about("Change the MQTT settings, under `mqtt`").takes("Object").gives("Object"));
    api.add(GET, "/configs/warnings", settings::show_warnings,
        about("List what in the settings cannot work").gives("[Warning]"));

    api.section("Previews");
    let would = |summary, body| about(summary).query("vhost").takes(body).gives("Preview");
    api.add(POST, "/preview/queues", preview::new_queue, would("What is wrong with a new queue", "NewQueue"));
    api.add(POST, "/preview/streams", preview::new_stream, would("What is wrong with a new stream", "NewStream"));
    api.add(POST, "/preview/queue/{name}", preview::edit, would("What changing a queue or a stream would do", "QueueFields"));
    api.add(POST, "/preview/policy/{name}", preview::set_policy, would("What setting a policy would do", "Policy"));
    api.add(POST, "/preview/policy/{name}/delete", preview::delete_policy,
        about("What deleting a policy would do").query("vhost").gives("Preview"));
    api.add(POST, "/preview/matches", preview::matches,
        about("The queues that a policy's pattern matches").query("vhost").takes("PolicyPattern").gives("PolicyMatches"));
    api.add(POST, "/preview/settings", preview::set_settings,
        about("What changing settings would do. They are given by section, such as `mq`").takes("Object").gives("Preview"));

    api.section("Users");
    api.add(GET, "/me", users::me, about("Show who is signed in, and its virtual hosts").by_permission().gives("Visitor"));
    api.add(GET, "/users", users::list,
        about("List users").for_administrators().query("role search sort sort_reverse page limit").gives("UserPage"));
    api.add(POST, "/users", users::create, about("Add a user, unless it exists").takes("NewUser"));
    api.add(PUT, "/users/{name}", users::update, about("Change a user, unless someone else has").takes("UserChanges"));
    api.add(DELETE, "/users/{name}", users::delete, about("Delete a user").query("even_if_last"));
    api.add(GET, "/permissions", permissions::list, about("List permissions").for_administrators().query(LISTING).gives("PermissionPage"));
    api.add(PUT, "/permissions/{name}", permissions::set,
        about("Set a user's permission, unless someone else has").query("vhost").takes("PermissionChanges"));

    api.section("Signing in");
    api.add(POST, "/login", sign_in::login, about("Trade a password for a token").open().takes("Login").gives("Token"));
    api.add(POST, "/logout", sign_in::logout, about("End the token that this is sent with").by_permission());
    let sources = about("List this node's sources of sign-ins").for_administrators().gives("SignInSources");
    api.add(GET, "/sign_in_sources", sign_in::list_sources, sources);
    api.add(GET, "/api_key", sign_in::list_keys, about("List API keys").for_administrators().gives("[ApiKey]"));
    api.add(GET, "/api_keys", sign_in::page_of_keys, about("Search API keys").for_administrators().query(LISTING).gives("ApiKeyPage"));
    api.add(POST, "/api_key", sign_in::create_key, about("Make an API key").takes("NewApiKey").gives("ApiKey"));
    api.add(GET, "/api_key/{name}", sign_in::show_key, about("Show an API key").for_administrators().gives("ApiKey"));
    api.add(DELETE, "/api_key/{name}", sign_in::delete_key, about("Delete an API key"));
    api.add(GET, "/banned", bans::list, about("List bans").query(LISTING).gives("BanPage"));
    api.add(POST, "/banned", bans::create, about("Ban a client id, a user or an address").takes("Ban").gives("Ban"));
    api.add(DELETE, "/banned", bans::clear, about("Lift every ban"));
    api.add(DELETE, "/banned/{as}/{who}", bans::delete, about("Lift a ban"));

    api.section("Trace");
    api.add(GET, "/trace", trace::follow,
        about("Start or renew a trace, and take what it has seen").query("vhost trace topic exchange queue client").gives("TracePage"));
    api.add(GET, "/trace/losses", trace::losses,
        about("List the latest unrouted, refused and dropped messages").query("vhost topic exchange queue client").gives("TracePage"));
    api.add(POST, "/trace/route", trace::route,
        about("Explain where a message would go, sending nothing").for_viewers().query("vhost").takes("Addressed").gives("Route"));

    api.section("Backup");
    api.add(GET, "/backup", backup::download, about("Download all that the node stores").for_administrators().gives("bytes"));

    api.section("Monitoring");
    api.add(GET, "/overview", cluster::overview, about("Sum up all nodes and virtual hosts").gives("Overview"));
    api.add(GET, "/nodes", cluster::nodes, about("List nodes").gives("[Node]"));
    api.add(GET, "/stats", figures::stats,
        about("Count MQTT's sessions, subscriptions and retained messages").query("aggregate").gives("Figures"));
    api.add(GET, "/metrics", figures::metrics, about("Count MQTT's messages").query("aggregate").gives("Figures"));
    api.add(GET, "/prometheus/stats", figures::prometheus,
        about("The figures of `/stats` and `/metrics`, for Prometheus").query("mode").gives("text"));
    api.add(GET, "/status", status, about("Whether this node is serving").query("format").gives("text").open());
    api.add(GET, "/openapi.json", crate::openapi::serve, about("This document").gives("Object"));

    let wrong_method = async || {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "The route does not take this method")
    };
    api.router = api.router.fallback(async || Error::not_found("No such route")).method_not_allowed_fallback(wrong_method);
    api
}
