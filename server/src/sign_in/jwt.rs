//! [`Tokens`]: a source that takes a signed JWT at its word.

use async_trait::async_trait;
use jsonwebtoken::Validation;
use serde_json::{Map, Value};
use triq_core::Timestamp;
use triq_core::access::{Objection, OutsideUser, SignInAttempt, SignInSource, SourceInfo, Verdict};

use super::acl::{self, NoMatch};
use super::fields::Fields;
use super::keys::Keys;
use super::scopes::ResourceServer;
use super::signatures;
use super::template::{Purpose, Template, Values};

type Claims = Map<String, Value>;

pub(super) struct Tokens {
    is_in_username: bool,
    keys: Keys,
    issuer: Option<String>,
    expected: Vec<(String, Template)>,
    /// Without one, the rights are in the claim `acl_claim`.
    resource_server: Option<ResourceServer>,
    acl_claim: String,
    no_match: NoMatch,
}

/// Only an audience may be one of several.
pub(super) fn claim_is(claims: &Claims, name: &str, expected: &str) -> bool {
    match claims.get(name) {
        Some(Value::Array(several)) if name == "aud" => several.iter().any(|claim| claim == expected),
        claim => claim.is_some_and(|claim| claim == expected),
    }
}

/// From Unix seconds.
pub(super) fn time(claims: &Claims, name: &str) -> Result<Option<Timestamp>, Objection> {
    let seconds = |claim: &Value| claim.as_f64().or_else(|| claim.as_str()?.parse::<u32>().ok().map(f64::from));
    let time = |claim| seconds(claim).map(|seconds| Timestamp((seconds * 1000.0) as u64)).ok_or(Objection::WrongClaim);
    claims.get(name).map(time).transpose()
}

impl Tokens {
    pub(super) fn read(fields: &mut Fields, no_match: NoMatch) -> Result<Self, String> {
        signatures::install();
        let is_in_username = match fields.text("from")?.as_deref() {
            None | Some("password") => false,
            Some("username") => true,
            Some(_) => return Err("from is neither password nor username".into()),
        };
        if !fields.flag("disconnect_after_expire", true)? {
            fields.note("disconnect_after_expire");
        }
        let issuer = fields.text("issuer")?;
        Ok(Self {
            is_in_username,
            keys: Keys::read(fields, issuer.as_deref())?,
            issuer,
            expected: Template::of_pairs("verify_claims", fields.pairs("verify_claims")?, Purpose::SignIn)?,
            resource_server: ResourceServer::read(fields)?,
            acl_claim: fields.text("acl_claim_name")?.unwrap_or_else(|| "acl".into()),
            no_match,
        })
    }

    /// What this source has not signed is left to the next.
    async fn verify(&self, token: &[u8]) -> Result<Claims, Verdict> {
        if token.iter().filter(|byte| **byte == b'.').count() != 2 {
            return Err(Verdict::Pass(None));
        }
        let unsigned = || Verdict::Pass(Some(Objection::BadToken));
        let header = jsonwebtoken::decode_header(token).map_err(|_| unsigned())?;
        let keys = self.keys.for_token(&header).await.ok_or(Verdict::Pass(Some(Objection::Unavailable)))?;
        // The claims are checked afterwards, by the broker's clock.
        let mut only_signature = Validation::new(header.alg);
        (only_signature.validate_exp, only_signature.validate_aud) = (false, false);
        only_signature.required_spec_claims.clear();
        let mut fitting = keys.iter().filter(|key| key.fits(&header));
        let verified = fitting.find_map(|it| jsonwebtoken::decode(token, &it.key, &only_signature).ok());
        verified.map(|token| token.claims).ok_or_else(unsigned)
    }

    fn user(&self, claims: &Claims, attempt: &SignInAttempt<'_>) -> Result<OutsideUser, Objection> {
        let expiry = time(claims, "exp")?;
        if time(claims, "nbf")?.is_some_and(|start| start > attempt.now) {
            return Err(Objection::Expired);
        }
        let holds = |(name, text): &(String, Template)| {
            text.fill(Values::of(attempt)).is_some_and(|it| claim_is(claims, name, &it))
        };
        if !self.expected.iter().all(holds) || self.issuer.as_ref().is_some_and(|it| !claim_is(claims, "iss", it)) {
            return Err(Objection::WrongClaim);
        }
        if let Some(resource_server) = &self.resource_server {
            return resource_server.user(claims, expiry);
        }
        // The name owns sessions, so one that the token vouches for comes before the client's own word.
        let given = Some(attempt.username).filter(|name| !name.is_empty() && !self.is_in_username);
        let vouched_for = given.filter(|_| self.expected.iter().any(|(_, text)| text.has_username()));
        let name = vouched_for.or(claims.get("sub").and_then(Value::as_str)).or(given).unwrap_or(attempt.client_id);
        let grant = acl::grant(claims, &self.acl_claim, self.no_match).ok_or(Objection::BadRules)?;
        Ok(OutsideUser::new(name, grant, expiry))
    }
}

#[async_trait]
impl SignInSource for Tokens {
    fn describe(&self) -> SourceInfo {
        SourceInfo::new("jwt", &self.keys.describe(), None)
    }

    async fn decide(&self, attempt: &SignInAttempt<'_>) -> Verdict {
        match self.verify(if self.is_in_username { attempt.username.as_bytes() } else { attempt.password }).await {
            Ok(claims) => self.user(&claims, attempt).map_or_else(Verdict::Refuse, Verdict::Admit),
            Err(verdict) => verdict,
        }
    }
}
