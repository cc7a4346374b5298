//! [`Keys`]: what a token may be signed with, from the configuration or from an issuer.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use serde_json::Value;
use ureq::http::Request;
use x509_parser::prelude::{FromDer, Pem, SubjectPublicKeyInfo};

use super::fields::Fields;
use super::web::{self, Web};
use crate::tls;

/// A token without a key id is tried against each.
const KEYS_MAX: usize = 32;
/// Anyone can send tokens with made-up key ids.
const FETCH_EVERY_MIN: Duration = Duration::from_secs(5);
/// How long past their refresh keys still count, while their issuer cannot be reached.
const GRACE: Duration = Duration::from_secs(3600);

pub(super) struct Key {
    id: Option<String>,
    algorithm: Option<Algorithm>,
    pub key: DecodingKey,
}

impl Key {
    pub(super) fn fits(&self, header: &Header) -> bool {
        self.key.family() == header.alg.family()
            && self.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && self.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(own, asked)| own == asked)
    }

    /// `None` for one that is not a public key for signatures.
    fn published(jwk: &Value) -> Option<Self> {
        let key = DecodingKey::from_jwk(&serde_json::from_value(jwk.clone()).ok()?).ok()?;
        let algorithm = jwk["alg"].as_str().map(str::parse).transpose().ok()?;
        let signs = key.family() != AlgorithmFamily::Hmac && jwk["use"].as_str().is_none_or(|it| it == "sig");
        signs.then(|| Self { id: jwk["kid"].as_str().map(String::from), algorithm, key })
    }
}

pub(super) enum Keys {
    Given(Arc<[Key]>),
    Published(Arc<KeySet>),
}

fn public_key(pem: &[u8]) -> Option<DecodingKey> {
    let of = |info: &SubjectPublicKeyInfo<'_>| {
        let bytes = &info.subject_public_key.data;
        match info.algorithm.algorithm.to_id_string().as_str() {
            "1.2.840.113549.1.1.1" => Some(DecodingKey::from_rsa_der(bytes)),
            // The sizes of points on P-256 and P-384.
            "1.2.840.10045.2.1" if matches!(bytes.len(), 65 | 97) => Some(DecodingKey::from_ec_der(bytes)),
            "1.3.101.112" => Some(DecodingKey::from_ed_der(bytes)),
            _ => None,
        }
    };
    let pem = Pem::iter_from_buffer(pem).next()?.ok()?;
    match pem.label.as_str() {
        "CERTIFICATE" => of(pem.parse_x509().ok()?.public_key()),
        "RSA PUBLIC KEY" => Some(DecodingKey::from_rsa_der(&pem.contents)),
        _ => of(&SubjectPublicKeyInfo::from_der(&pem.contents).ok()?.1),
    }
}

impl Keys {
    pub(super) fn read(fields: &mut Fields, issuer: Option<&str>) -> Result<Self, String> {
        let (secret, public) = (fields.secret("secret")?, fields.secret("public_key")?);
        let endpoint = fields.text("endpoint")?.or(fields.text("jwks_uri")?);
        let is_encoded = fields.flag("secret_base64_encoded", false)?;
        let is_published = fields.flag("use_jwks", secret.is_none() && public.is_none())?;
        let key = match (fields.text("algorithm")?.as_deref(), secret, public) {
            (_, None, None) if is_published => return KeySet::read(fields, endpoint, issuer).map(Self::Published),
            _ if is_published || endpoint.is_some() => return Err("it has both a key of its own and JWKS".into()),
            (None | Some("hmac-based"), Some(secret), None) => {
                let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
                let base64 = GeneralPurpose::new(&base64::alphabet::STANDARD, config);
                let bytes = if is_encoded { base64.decode(secret).ok() } else { Some(secret.into_bytes()) };
                DecodingKey::from_secret(&bytes.ok_or("secret is not Base64")?).map_err(|_| "secret is empty")?
            }
            (None | Some("public-key"), None, Some(key)) => {
                let pem = if key.contains("-----") { key.into_bytes() } else { tls::read_pem(Path::new(&key))? };
                public_key(&pem).ok_or("public_key is not an RSA, P-256, P-384 or Ed25519 public key in PEM")?
            }
            _ => return Err("it needs a secret for hmac-based, a public_key for public-key, or JWKS".into()),
        };
        Ok(Self::Given([Key { id: None, algorithm: None, key }].into()))
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Given(keys) if keys.iter().any(|it| it.key.family() == AlgorithmFamily::Hmac) => {
                "a shared secret".into()
            }
            Self::Given(_) => "a public key".into(),
            Self::Published(set) => format!("the keys of {}", set.origin),
        }
    }

    /// `None` while they cannot be had.
    pub(super) async fn for_token(&self, header: &Header) -> Option<Arc<[Key]>> {
        match self {
            Self::Given(keys) => Some(keys.clone()),
            // No published key is a secret, so the token is another source's.
            Self::Published(_) if header.alg.family() == AlgorithmFamily::Hmac => Some([].into()),
            Self::Published(set) => set.for_token(header).await,
        }
    }
}

enum Place {
    Known(String),
    OfIssuer(String),
}

pub(super) struct KeySet {
    web: Web,
    place: Place,
    origin: String,
    headers: Vec<(String, String)>,
    refresh_every: Duration,
    fetched: Mutex<Option<(Instant, Arc<[Key]>)>>,
    /// When the last fetch ended. It is held during one.
    tried: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

impl KeySet {
    fn read(fields: &mut Fields, endpoint: Option<String>, issuer: Option<&str>) -> Result<Arc<Self>, String> {
        let (origin, place) = match (endpoint, issuer) {
            (Some(url), _) => (web::origin("endpoint", &url)?, Place::Known(url)),
            (None, Some(url)) => (web::origin("issuer", url)?, Place::OfIssuer(url.into())),
            (None, None) => return Err("it needs a secret, a public_key, an endpoint or an issuer".into()),
        };
        Ok(Arc::new(Self {
            web: Web::read(fields)?,
            place,
            origin,
            headers: fields.pairs("headers")?,
            refresh_every: Duration::from_secs(fields.number("refresh_interval", 300)?),
            fetched: Mutex::default(),
            tried: Arc::default(),
        }))
    }

    /// With whether they are due for a refresh.
    fn usable(&self) -> Option<(Arc<[Key]>, bool)> {
        let (at, keys) = self.fetched.lock().clone()?;
        (at.elapsed() < self.refresh_every.saturating_add(GRACE)).then(|| (keys, at.elapsed() >= self.refresh_every))
    }

    /// During a refresh, only the client that caused it waits, and those whose key is not known yet.
    async fn for_token(self: &Arc<Self>, header: &Header) -> Option<Arc<[Key]>> {
        let turn = match self.usable().filter(|(keys, _)| keys.iter().any(|key| key.fits(header))) {
            Some((keys, false)) => return Some(keys),
            Some(_) => self.tried.clone().try_lock_owned().ok(),
            None => Some(self.tried.clone().lock_owned().await),
        };
        if let Some(mut tried) = turn.filter(|tried| tried.is_none_or(|at| at.elapsed() >= FETCH_EVERY_MIN)) {
            let set = self.clone();
            // It goes on if this client leaves, since others wait for it.
            let fetching = tokio::spawn(async move {
                match set.fetch().await {
                    Ok(keys) => *set.fetched.lock() = Some((Instant::now(), keys)),
                    Err(why) => web::log_failure(&set.origin, &why),
                }
                *tried = Some(Instant::now());
            });
            fetching.await.ok();
        }
        self.usable().map(|(keys, _)| keys)
    }

    async fn fetch(&self) -> Result<Arc<[Key]>, String> {
        let set = match &self.place {
            Place::Known(url) => self.get(url).await?,
            Place::OfIssuer(issuer) => {
                let base = issuer.trim_end_matches('/');
                let about = self.get(&format!("{base}/.well-known/openid-configuration")).await?;
                if about["issuer"] != **issuer {
                    return Err("its discovery document names another issuer".into());
                }
                let is_as_safe = |url: &&str| url.starts_with("https://") || issuer.starts_with("http://");
                self.get(about["jwks_uri"].as_str().filter(is_as_safe).ok_or("it names no usable jwks_uri")?).await?
            }
        };
        let keys = set["keys"].as_array().ok_or("the reply is not a set of keys")?;
        Ok(keys.iter().filter_map(Key::published).take(KEYS_MAX).collect())
    }

    async fn get(&self, url: &str) -> Result<Value, String> {
        // The headers may hold a secret, which is for the configured host alone.
        let is_own = web::origin("jwks_uri", url)? == self.origin;
        let headers = self.headers.iter().filter(|_| is_own);
        let request = headers.fold(Request::get(url), |request, (name, value)| request.header(name, value));
        let reply = self.web.call(request.body(String::new()).map_err(|_| "the URL or a header is not valid")?).await?;
        match reply.status().as_u16() {
            200 => serde_json::from_slice(reply.body()).map_err(|_| "the reply is not JSON".into()),
            status => Err(format!("the status is {status}")),
        }
    }
}
