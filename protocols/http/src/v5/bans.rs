//! EMQX's `/banned`.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::access::{Ban, BanKind};
use triq_core::{DefineError, FieldError, Timestamp};

use super::Error;
use super::extract::{Body, Query, Running};
use super::listing::{Key, Listing};
use super::paging::{Paging, time};

fn describe(ban: &Ban) -> Value {
    let until = ban.until.map_or("infinity".into(), time);
    json!({"as": ban.kind, "who": ban.who, "by": ban.by, "reason": ban.reason, "at": time(ban.at), "until": until})
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Who,
    Until,
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (definitions, now) = (broker.definitions(), broker.now());
    let found = definitions.bans().filter(|ban| ban.holds(now) && listing.search.is_in_any([&ban.who, &ban.reason]));
    let key = |ban: &Ban, column| match column {
        Column::Who => Key::text(&ban.who),
        Column::Until => Key::Number(ban.until.map_or(u64::MAX, |until| until.0)),
    };
    listing.reply(paging, found, key, describe)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewBan {
    #[serde(rename = "as")]
    kind: BanKind,
    who: String,
    by: Option<String>,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    at: Value,
    #[serde(default)]
    until: Value,
}

/// From Unix seconds, or RFC 3339.
fn read_time(field: &str, time: &Value) -> Result<Option<Timestamp>, Error> {
    let written = |text: &str| {
        let offset = text.len().checked_sub(6).and_then(|at| text.split_at_checked(at));
        let (utc, ahead_s) = match offset.filter(|(_, offset)| offset.starts_with(['+', '-'])) {
            Some((local, offset)) => {
                let (hours, minutes) = offset[1..].split_once(':')?;
                let seconds = i64::from(hours.parse::<u8>().ok()?) * 3600 + i64::from(minutes.parse::<u8>().ok()?) * 60;
                (format!("{local}Z"), if offset.starts_with('-') { -seconds } else { seconds })
            }
            None => (text.into(), 0),
        };
        let since_epoch = humantime::parse_rfc3339(&utc).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
        since_epoch.as_secs().checked_add_signed(-ahead_s)
    };
    if time.is_null() || time == "infinity" {
        return Ok(None);
    }
    let seconds = time.as_u64().or_else(|| written(time.as_str()?));
    let seconds =
        seconds.ok_or_else(|| Error::field(field, "must be Unix seconds, or a time such as 2030-01-31T00:00:00Z"))?;
    Ok(Some(Timestamp(seconds.saturating_mul(1000))))
}

pub(super) async fn create(Running(broker): Running, Body(asked): Body<NewBan>) -> Result<Json<Value>, Error> {
    let at = read_time("at", &asked.at)?.unwrap_or(broker.now());
    let mut ban = Ban::new(asked.kind, &asked.who, at).map_err(DefineError::from)?;
    ban.by = asked.by.or_else(|| broker.user().map(|user| user.name.clone())).unwrap_or_default();
    (ban.reason, ban.until) = (asked.reason, read_time("until", &asked.until)?);
    broker.users().ban(ban.clone()).await?;
    Ok(Json(describe(&ban)))
}

pub(super) async fn delete(
    Running(broker): Running,
    Path((kind, who)): Path<(String, String)>,
) -> Result<StatusCode, Error> {
    let kind =
        FieldError::read(&kind.into()).map_err(|_| Error::field("as", "must be clientid, username or peerhost"))?;
    let named = Ban::new(kind, &who, broker.now()).map_err(DefineError::from)?;
    let lifted = broker.users().lift_bans(move |ban| (ban.kind, &ban.who) == (named.kind, &named.who)).await?;
    (lifted > 0).then_some(StatusCode::NO_CONTENT).ok_or_else(|| Error::not_found("Ban not found"))
}

pub(super) async fn clear(Running(broker): Running) -> Result<StatusCode, Error> {
    broker.users().lift_bans(|_| true).await?;
    Ok(StatusCode::NO_CONTENT)
}
