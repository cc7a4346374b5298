//! The functions for JSON, Base64, hexadecimal and hashes.

use std::collections::BTreeMap;

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::value::RawValue;
use sha2::Digest;
use sha2::digest::ExtendableOutput;

use super::value::{Failure, Outcome, TEXT_BYTES_MAX, Value, require};

/// What is at a dotted path of objects, or null. The rest of the document is checked, but not built.
pub(super) fn json_value<'a>(json: &[u8], path: &str) -> Value<'a> {
    let found = path.split('.').filter(|name| !name.is_empty()).try_fold(json, |json, name| {
        Some(serde_json::from_slice::<BTreeMap<String, &RawValue>>(json).ok()?.remove(name)?.get().as_bytes())
    });
    found.and_then(|json| serde_json::from_slice::<serde_json::Value>(json).ok()).map_or(Value::Null, Value::from)
}

/// It reads a claim, and does not check the signature.
pub(super) fn jwt_value<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let [_, claims, _] = a[0].str()?.splitn(4, '.').collect::<Vec<_>>()[..] else { return Err(Failure::Unfit) };
    let claims = base64(&["urlsafe".into()])?.decode(claims).map_err(|_| Failure::Unfit)?;
    require(serde_json::from_slice::<&RawValue>(&claims).is_ok())?;
    Ok(json_value(&claims, a[1].str()?))
}

fn base64(options: &[Value<'_>]) -> Result<GeneralPurpose, Failure> {
    let mut config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let mut alphabet = STANDARD;
    for option in options {
        match option.str()? {
            "urlsafe" => alphabet = URL_SAFE,
            "no_padding" => config = config.with_encode_padding(false),
            _ => return Err(Failure::Unfit),
        }
    }
    Ok(GeneralPurpose::new(&alphabet, config))
}

pub(super) fn base64_encode<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    Ok(base64(&a[1..])?.encode(a[0].bytes()?).into())
}

pub(super) fn base64_decode<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    base64(&a[1..])?.decode(a[0].bytes()?).map(Value::from).map_err(|_| Failure::Unfit)
}

/// In lower case. It stops once the text is too long to be a result.
pub(super) fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().take(TEXT_BYTES_MAX).flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

pub(super) fn unhex<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (pairs, odd) = a[0].bytes()?.as_chunks();
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let bytes: Option<Vec<u8>> =
        pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect();
    bytes.filter(|_| odd.is_empty()).map(Value::from).ok_or(Failure::Unfit)
}

pub(super) fn digest(algorithm: &[u8], data: &[u8]) -> Result<Vec<u8>, Failure> {
    fn fixed<D: Digest>(data: &[u8]) -> Vec<u8> {
        D::digest(data).to_vec()
    }
    fn extendable<D: ExtendableOutput + Default>(data: &[u8], bytes: usize) -> Vec<u8> {
        let mut output = vec![0; bytes];
        D::digest_xof(data, &mut output);
        output
    }
    Ok(match algorithm {
        b"md4" => fixed::<md4::Md4>(data),
        b"md5" => fixed::<md5::Md5>(data),
        b"sha" | b"sha1" => fixed::<sha1::Sha1>(data),
        b"sha224" => fixed::<sha2::Sha224>(data),
        b"sha256" => fixed::<sha2::Sha256>(data),
        b"sha384" => fixed::<sha2::Sha384>(data),
        b"sha512" => fixed::<sha2::Sha512>(data),
        b"sha3_224" => fixed::<sha3::Sha3_224>(data),
        b"sha3_256" => fixed::<sha3::Sha3_256>(data),
        b"sha3_384" => fixed::<sha3::Sha3_384>(data),
        b"sha3_512" => fixed::<sha3::Sha3_512>(data),
        b"shake128" => extendable::<shake::Shake128>(data, 16),
        b"shake256" => extendable::<shake::Shake256>(data, 32),
        b"blake2b" => fixed::<blake2::Blake2b512>(data),
        b"blake2s" => fixed::<blake2::Blake2s256>(data),
        _ => return Err(Failure::Unfit),
    })
}
