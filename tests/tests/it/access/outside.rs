//! Stand-ins for an issuer of tokens and for a sign-in service.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use ring::{hmac, rand::SystemRandom};
use serde_json::{Value, json};

pub(super) fn seconds_from_now(seconds: i64) -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 + seconds
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub(super) fn token(header: Value, claims: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
    format!("{signed}.{}", encode(sign(signed.as_bytes())))
}

pub(super) fn hs256(secret: &str, claims: Value) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    token(json!({"alg": "HS256"}), &claims, |signed| hmac::sign(&key, signed).as_ref().into())
}

pub(super) struct Signer {
    id: String,
    key: EcdsaKeyPair,
    pub pem: String,
}

impl Signer {
    pub(super) fn new(id: &str) -> Self {
        // What comes before a P-256 key in PEM.
        const PREFIX: &str = "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgA=";
        let (scheme, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let made = EcdsaKeyPair::generate_pkcs8(scheme, &random).unwrap();
        let key = EcdsaKeyPair::from_pkcs8(scheme, made.as_ref(), &random).unwrap();
        let der =
            BASE64_STANDARD.encode([&BASE64_STANDARD.decode(PREFIX).unwrap(), key.public_key().as_ref()].concat());
        Self { id: id.into(), key, pem: format!("-----BEGIN PUBLIC KEY-----\n{der}\n-----END PUBLIC KEY-----\n") }
    }

    pub(super) fn jwk(&self) -> Value {
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "use": "sig", "alg": "ES256", "kid": self.id, "x": encode(x), "y": encode(y)})
    }

    pub(super) fn sign(&self, claims: Value) -> String {
        let sign = |signed: &[u8]| self.key.sign(&SystemRandom::new(), signed).unwrap().as_ref().into();
        token(json!({"alg": "ES256", "kid": self.id}), &claims, sign)
    }
}

/// An HTTP server on loopback.
pub(crate) struct Mock {
    pub url: String,
    /// Each with its head and its body.
    requests: Arc<Mutex<Vec<String>>>,
}

fn read_request(stream: &TcpStream) -> Option<String> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|read| *read > 0)?;
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    reader.take(length).read_to_string(&mut head).ok().map(|_| head)
}

impl Mock {
    /// `answer` is given the server's URL and a request. Without an answer, the server hangs until its client leaves.
    pub(crate) fn start(answer: impl Fn(&str, &str) -> Option<(u16, String)> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let shared = Arc::new((mock.url.clone(), mock.requests.clone(), answer));
        let serve = move |mut stream: TcpStream| {
            let (url, requests, answer) = &*shared;
            let Some(request) = read_request(&stream) else { return };
            requests.lock().unwrap().push(request.clone());
            let Some((status, body)) = answer(url, &request) else { return drop(stream.read(&mut [0])) };
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", body.len());
            stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok();
        };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
        mock
    }

    /// It can be discovered, and publishes whatever `keys` holds at the time.
    pub(super) fn issuer(keys: Arc<Mutex<Value>>) -> Self {
        Self::start(move |url, request| match request.split(' ').nth(1)? {
            "/.well-known/openid-configuration" => {
                Some((200, json!({"issuer": url, "jwks_uri": format!("{url}/keys")}).to_string()))
            }
            "/keys" => Some((200, json!({"keys": *keys.lock().unwrap()}).to_string())),
            _ => Some((200, json!({"issuer": "another", "jwks_uri": format!("{url}/keys")}).to_string())),
        })
    }

    /// It answers with the name's entry in `answers`, if the password is `right`.
    pub(super) fn service(answers: Value) -> Self {
        Self::start(move |_, request| {
            let body: Value = serde_json::from_str(request.split_once("\r\n\r\n")?.1).unwrap();
            match &answers[body["username"].as_str()?] {
                Value::Null => Some((200, json!({"result": "ignore"}).to_string())),
                _ if body["password"] != "right" => Some((200, json!({"result": "deny"}).to_string())),
                Value::Bool(_) => None,
                Value::Number(status) => Some((status.as_u64()? as u16, json!({"result": "allow"}).to_string())),
                Value::String(text) => Some((200, text.clone())),
                answer => Some((200, answer.to_string())),
            }
        })
    }

    pub(crate) fn as_source(&self, timeout: &str) -> Value {
        let body = json!({"username": "${username}", "password": "${password}"});
        json!({"mechanism": "password_based", "backend": "http", "url": self.url, "body": body, "request_timeout": timeout})
    }

    /// An authoriser in EMQX's shape. `answer` is given the body of a request.
    pub(super) fn authorizer(answer: impl Fn(&Value) -> Option<(u16, String)> + Send + Sync + 'static) -> Self {
        Self::start(move |_, request| answer(&serde_json::from_str(request.split_once("\r\n\r\n")?.1).unwrap()))
    }

    pub(super) fn as_authorizer(&self, timeout: &str) -> Value {
        let body = ["username", "clientid", "topic", "action"].map(|name| (name, format!("${{{name}}}")));
        json!({"type": "http", "url": self.url, "body": Value::from_iter(body), "request_timeout": timeout})
    }

    /// An HTTP backend in RabbitMQ's shape. `answer` is given a request's path, and a way to read its fields.
    pub(super) fn backend(
        answer: impl Fn(&str, &dyn Fn(&str) -> String) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self::start(move |_, request| {
            let (target, body) = (request.split(' ').nth(1)?, request.split_once("\r\n\r\n")?.1);
            let (path, form) = target.split_once('?').unwrap_or((target, body));
            let field = |name: &str| {
                let value = form.split('&').find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
                value.unwrap_or_default().replace("%2F", "/")
            };
            Some((200, answer(path, &field)?))
        })
    }

    pub(super) fn as_backend(&self, method: &str, timeout: &str) -> Value {
        let mut source = json!({"mechanism": "password_based", "backend": "rabbitmq_http", "http_method": method, "request_timeout": timeout});
        for path in ["user", "vhost", "resource", "topic"] {
            source[format!("{path}_path")] = format!("{}/{path}", self.url).into();
        }
        source
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
