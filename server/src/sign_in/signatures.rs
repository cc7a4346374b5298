//! Gives `jsonwebtoken` the cryptography of `ring`, which TLS has brought in already.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::hmac;
use ring::signature::{self as schemes, RsaPublicKeyComponents, UnparsedPublicKey};

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: verifier,
    key_utils: KeyUtils::new_unimplemented(),
};

pub(super) fn install() {
    // Each source installs it, and only the first can.
    PROVIDER.install_default().ok();
}

struct Verifier(Algorithm, DecodingKey);

fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    // Or a public key could serve as a shared secret.
    match key.family() == algorithm.family() {
        true => Ok(Box::new(Verifier(*algorithm, key.clone()))),
        false => Err(ErrorKind::InvalidAlgorithm.into()),
    }
}

impl JwtVerifier for Verifier {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), signature::Error> {
        let Self(algorithm, key) = self;
        let bytes = key.try_get_as_bytes().unwrap_or_default();
        let shared = |digest| hmac::verify(&hmac::Key::new(digest, bytes), message, signature);
        let public = |scheme| UnparsedPublicKey::new(scheme, bytes).verify(message, signature);
        let rsa = |scheme: &'static schemes::RsaParameters| match key.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                // Some issuers write the modulus with a sign byte.
                let n = n.strip_prefix(&[0]).unwrap_or(n);
                RsaPublicKeyComponents { n, e }.verify(scheme, message, signature)
            }
            DecodingKeyKind::SecretOrDer(der) => UnparsedPublicKey::new(scheme, der).verify(message, signature),
        };
        let outcome = match algorithm {
            Algorithm::HS256 => shared(hmac::HMAC_SHA256),
            Algorithm::HS384 => shared(hmac::HMAC_SHA384),
            Algorithm::HS512 => shared(hmac::HMAC_SHA512),
            Algorithm::RS256 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => rsa(&schemes::RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => rsa(&schemes::RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => rsa(&schemes::RSA_PSS_2048_8192_SHA512),
            Algorithm::ES256 => public(&schemes::ECDSA_P256_SHA256_FIXED as &dyn schemes::VerificationAlgorithm),
            Algorithm::ES384 => public(&schemes::ECDSA_P384_SHA384_FIXED),
            Algorithm::EdDSA => public(&schemes::ED25519),
            _ => Err(ring::error::Unspecified),
        };
        outcome.map_err(|_| signature::Error::new())
    }
}
