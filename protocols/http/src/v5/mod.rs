//! `/api/v5`: the REST API in EMQX's shape. It works on the default virtual host.

mod clients;
mod error;
mod extract;
mod paging;
mod publish;
mod queues;
mod retained;
mod settings;
mod status;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};

use error::Error;
pub(crate) use status::status;

use crate::Shared;

pub(crate) fn router() -> Router<Shared> {
    let queues = get(queues::list).post(queues::create);
    let queue = get(queues::show).put(queues::update).delete(queues::delete);
    let queue_settings = get(settings::show_mq).put(settings::update_mq);
    Router::new()
        // The paths of EMQX today, of its earlier versions, and of its guide.
        .route("/queues", queues.clone())
        .route("/queue/{name}", queue.clone())
        .route("/queues/config", queue_settings.clone())
        .route("/message_queues/queues", queues.clone())
        .route("/message_queues/queues/{name}", queue.clone())
        .route("/message_queues/config", queue_settings)
        .route("/message_queues", queues)
        .route("/message_queues/{name}", queue)
        .route("/publish", post(publish::one))
        .route("/publish/bulk", post(publish::bulk))
        .route("/clients", get(clients::list))
        .route("/clients/{id}", get(clients::show).delete(clients::kick))
        .route("/clients/{id}/subscriptions", get(clients::subscriptions_of))
        .route("/clients/{id}/subscribe", post(clients::subscribe))
        .route("/clients/{id}/unsubscribe", post(clients::unsubscribe))
        .route("/subscriptions", get(clients::subscriptions))
        .route("/mqtt/auto_subscribe", get(settings::show_auto_subscribe).put(settings::update_auto_subscribe))
        .route("/mqtt/retainer/messages", get(retained::list).delete(retained::delete_all))
        .route("/mqtt/retainer/message/{*topic}", get(retained::show).delete(retained::delete))
        .route("/configs/mqtt", get(settings::show_mqtt).put(settings::update_mqtt))
        .route("/configs/global_zone", get(settings::show_zone).put(settings::update_zone))
        .route("/status", get(status))
        .fallback(async || Error::not_found("No such route"))
        .method_not_allowed_fallback(async || {
            Error::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "The route does not take this method")
        })
}
