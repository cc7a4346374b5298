//! [`Acceptor`]: TLS on a listener, with certificates that can be replaced while it runs.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::signal::unix::Signal;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::config::{CertificateName, Tls, Verify};
use crate::socket::Socket;

/// Kubernetes and cert-manager replace files without a signal.
const CHECK_EVERY: Duration = Duration::from_secs(5);

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but the other provider is a far larger build of C"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The contents of the files with the certificate chain, the key, and the authorities.
type Contents = [Vec<u8>; 3];

struct Loaded {
    config: Arc<ServerConfig>,
    /// What the files held at the last look, whether or not it was any good.
    seen: Result<Contents, String>,
}

pub(crate) struct Acceptor {
    options: Tls,
    loaded: Mutex<Loaded>,
}

fn paths(options: &Tls) -> [&Path; 3] {
    let authorities = options.cacertfile.as_ref().filter(|_| options.verify == Verify::Peer);
    [options.certfile.as_ref(), options.keyfile.as_ref(), authorities]
        .map(|path| path.map_or(Path::new(""), PathBuf::as_path))
}

fn read(options: &Tls) -> Result<Contents, String> {
    let [chain, key, authorities] = paths(options).map(|path| match path.as_os_str().is_empty() {
        true => Ok(Vec::new()),
        false => read_pem(path),
    });
    Ok([chain?, key?, authorities?])
}

pub(crate) fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(triq_core::decode_text(&bytes).map(|text| text.as_bytes().to_vec()).unwrap_or(bytes))
}

pub(crate) fn certificates(pem: &[u8], path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| format!("{} holds no certificate in PEM", path.display()))
}

fn configure(options: &Tls, [chain, key, authorities]: &Contents) -> Result<Arc<ServerConfig>, String> {
    let [chain_path, key_path, authorities_path] = paths(options);
    // The parser's own error can quote a line of the key.
    let no_key = |_| format!("{} holds no private key in PEM, or only an encrypted one", key_path.display());
    let (chain, key) = (certificates(chain, chain_path)?, PrivateKeyDer::from_pem_slice(key).map_err(no_key)?);
    let verifier = match options.verify {
        Verify::None => WebPkiClientVerifier::no_client_auth(),
        Verify::Peer => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(authorities, authorities_path)?);
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
            let verifier = if options.fail_if_no_peer_cert { verifier } else { verifier.allow_unauthenticated() };
            verifier.build().map_err(|error| format!("{}: {error}", authorities_path.display()))?
        }
    };
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
    config
        .map(Arc::new)
        .map_err(|error| format!("cannot use {} with {}: {error}", chain_path.display(), key_path.display()))
}

/// Puts into words the two faults that certificates from `openssl`'s defaults have. The library has only names for them.
pub(crate) fn explained(error: io::Error) -> io::Error {
    let text = error.to_string();
    let advice = [
        ("CaUsedAsEndEntity", "the peer's certificate is an authority's; make it with basicConstraints=CA:FALSE"),
        (
            "UnsupportedCertVersion",
            "the peer's certificate is not X.509 version 3; give it an extension, such as subjectAltName",
        ),
    ];
    let kind = error.kind();
    advice.into_iter().find(|(name, _)| text.contains(name)).map_or(error, |(_, advice)| io::Error::new(kind, advice))
}

/// The common name of a certificate's subject, if it has exactly one.
fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let mut names = parsed.subject().iter_common_name();
    names.next()?.as_str().ok().filter(|_| names.next().is_none()).map(String::from)
}

impl Acceptor {
    pub(crate) fn new(options: Tls) -> Result<Self, String> {
        let contents = read(&options)?;
        let loaded = Loaded { config: configure(&options, &contents)?, seen: Ok(contents) };
        Ok(Self { options, loaded: Mutex::new(loaded) })
    }

    pub(crate) fn is_for(&self, options: &Tls) -> bool {
        self.options == *options
    }

    /// Makes the TLS handshake. Also returns the user that the client's certificate names, if certificates sign clients
    /// in.
    pub(crate) async fn accept(&self, stream: Socket) -> io::Result<(TlsStream<Socket>, Option<String>)> {
        let config = self.loaded.lock().unwrap_or_else(PoisonError::into_inner).config.clone();
        let stream = TlsAcceptor::from(config).accept(stream).await.map_err(explained)?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let name =
            certificate.filter(|_| self.options.peer_cert_as_username == CertificateName::Cn).and_then(common_name);
        Ok((stream, name))
    }

    /// Files that are no good, as they are while only one of a pair has been replaced, change nothing.
    fn reload(&self) {
        let contents = read(&self.options);
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.seen == contents {
            return;
        }
        match contents.as_ref().map_err(String::clone).and_then(|contents| configure(&self.options, contents)) {
            Ok(config) => {
                loaded.config = config;
                tracing::info!(
                    certfile = paths(&self.options)[0].to_str(),
                    "tls_reloaded: new connections get the new certificates"
                );
            }
            Err(error) => tracing::warn!(%error, "tls_reload_failed: the certificates in use stay as they are"),
        }
        loaded.seen = contents;
    }
}

/// Looks at the files every few seconds, and at once on SIGHUP.
pub(crate) async fn watch_certificates(acceptors: Vec<Arc<Acceptor>>, mut hang_up: Signal) {
    while !acceptors.is_empty() {
        let _ = tokio::time::timeout(CHECK_EVERY, hang_up.recv()).await;
        tokio::task::block_in_place(|| acceptors.iter().for_each(|acceptor| acceptor.reload()));
    }
}
