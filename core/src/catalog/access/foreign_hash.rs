//! [`ForeignHash`]: a password's hash as EMQX or Mosquitto made it.
//!
//! It is written `<method>$<digest>$<salt>$<hash>`, with the last two in Base64. The method is `prefix` or `suffix`, for
//! where the salt goes, or else the number of PBKDF2's rounds. A bcrypt hash is written as it usually is.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pbkdf2::pbkdf2_hmac;
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

/// Such a hash states its own cost, and every sign-in would pay it.
const ROUNDS_MAX: u32 = 1_000_000;
const BCRYPT_COST_MAX: u32 = 14;
const SALT_BYTES_MAX: usize = 256;

type Once = fn(&[u8]) -> Vec<u8>;
type Repeated = fn(&[u8], &[u8], u32, &mut [u8]);

pub(super) enum ForeignHash<'a> {
    Salted { digest: Once, salt_first: bool, salt: Vec<u8>, hash: Vec<u8> },
    Pbkdf2 { derive: Repeated, rounds: u32, salt: Vec<u8>, hash: Vec<u8> },
    Bcrypt(&'a str),
}

impl<'a> ForeignHash<'a> {
    pub(super) fn read(text: &'a str) -> Option<Self> {
        if text.starts_with("$2") {
            let cost = text.parse::<bcrypt::HashParts>().ok()?.get_cost();
            return (4..=BCRYPT_COST_MAX).contains(&cost).then_some(Self::Bcrypt(text));
        }
        let [method, digest, salt, hash] = *text.split('$').collect::<Vec<_>>() else { return None };
        let (digest, derive): (Once, Repeated) = match digest {
            "md5" => (|it| md5::Md5::digest(it).to_vec(), pbkdf2_hmac::<md5::Md5>),
            "sha" => (|it| sha1::Sha1::digest(it).to_vec(), pbkdf2_hmac::<sha1::Sha1>),
            "sha256" => (|it| Sha256::digest(it).to_vec(), pbkdf2_hmac::<Sha256>),
            "sha512" => (|it| Sha512::digest(it).to_vec(), pbkdf2_hmac::<Sha512>),
            _ => return None,
        };
        let salt = BASE64_STANDARD.decode(salt).ok().filter(|salt| salt.len() <= SALT_BYTES_MAX)?;
        let hash = BASE64_STANDARD.decode(hash).ok().filter(|hash| (16..=64).contains(&hash.len()))?;
        match method {
            "prefix" | "suffix" if hash.len() == digest(b"").len() => {
                Some(Self::Salted { digest, salt_first: method == "prefix", salt, hash })
            }
            rounds => {
                let rounds = rounds.parse().ok().filter(|rounds| (1..=ROUNDS_MAX).contains(rounds))?;
                Some(Self::Pbkdf2 { derive, rounds, salt, hash })
            }
        }
    }

    pub(super) fn is_slow(&self) -> bool {
        !matches!(self, Self::Salted { .. })
    }

    pub(super) fn matches(&self, password: &[u8]) -> bool {
        match self {
            Self::Salted { digest, salt_first, salt, hash } => {
                let salted = if *salt_first { [salt, password] } else { [password, salt] };
                digest(&salted.concat()).ct_eq(hash).into()
            }
            Self::Pbkdf2 { derive, rounds, salt, hash } => {
                let mut derived = vec![0; hash.len()];
                derive(password, salt, *rounds, &mut derived);
                derived.ct_eq(hash).into()
            }
            Self::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
        }
    }
}
