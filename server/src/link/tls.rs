//! TLS 1.3 between nodes, with nothing to configure or renew.
//!
//! Every node derives the same Ed25519 key from the secret in the store, and accepts only a peer that has that key. So
//! whoever cannot read the store can neither join, nor listen, nor stand in between.

use std::io;
use std::sync::Arc;

use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// What stands before an Ed25519 seed in PKCS #8 (RFC 8410, 7).
const PKCS8_START: [u8; 16] = [0x30, 0x2E, 2, 1, 0, 0x30, 5, 6, 3, 0x2B, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Clone, Copy)]
pub(super) enum Role {
    Dialler,
    Listener,
}

pub(super) async fn secure(stream: TcpStream, role: Role, secret: &[u8]) -> io::Result<TlsStream<TcpStream>> {
    let provider = crate::tls::provider();
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"triq node link");
    let pkcs8 = PrivatePkcs8KeyDer::from([&PKCS8_START, seed.as_ref()].concat());
    let key = provider.key_provider.load_private_key(pkcs8.into()).map_err(io::Error::other)?;
    let public = key.public_key().ok_or_else(|| io::Error::other("the link's key has no public half"))?.to_vec();
    let own = Arc::new(CertifiedKey::new(vec![public.clone().into()], key));
    let same_key = Arc::new(SameKey { public, algorithms: provider.signature_verification_algorithms });
    match role {
        Role::Dialler => {
            let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
            let builder = builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(same_key);
            let mut config = builder.with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own)));
            config.resumption = Resumption::disabled();
            let name = ServerName::from(stream.peer_addr()?.ip());
            Ok(TlsConnector::from(Arc::new(config)).connect(name, stream).await?.into())
        }
        Role::Listener => {
            let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
            let builder = builder.map_err(io::Error::other)?.with_client_cert_verifier(same_key);
            let mut config = builder.with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
            config.send_tls13_tickets = 0;
            Ok(TlsAcceptor::from(Arc::new(config)).accept(stream).await?.into())
        }
    }
}

#[derive(Debug)]
struct SameKey {
    public: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let foreign = || Error::General("it does not have this cluster's secret".into());
        (**presented == *self.public).then_some(()).ok_or_else(foreign)
    }
}

/// What the verifiers of both ends have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public[..].into(), signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    signatures!();

    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }
}
