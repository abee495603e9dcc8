//! A client that is driven byte by byte, so that it can stop halfway.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::sandbox::{DEADLINE, SERVICE_HOST, authority, merged, object, protected};

pub const PATH: &str = "/webhooks/validate";

pub struct Peer(StreamOwned<ClientConnection, TcpStream>);

impl Peer {
    /// Shakes hands, trusting the CAs in `bundle`.
    pub fn connect(address: SocketAddr, bundle: &str) -> io::Result<Self> {
        let mut tcp = dial(address)?;
        let config = Arc::new(authority::trusting(bundle));
        let mut tls = ClientConnection::new(config, SERVICE_HOST.try_into().unwrap()).unwrap();
        while tls.is_handshaking() {
            tls.complete_io(&mut tcp)?;
        }
        Ok(Self(StreamOwned::new(tls, tcp)))
    }

    pub fn was_shown(&self, certificate: &str) -> bool {
        let expected = CertificateDer::from_pem_slice(certificate.as_bytes());
        expected.is_ok_and(|expected| self.0.conn.peer_certificates().unwrap()[0] == expected)
    }

    pub fn send(&mut self, text: &str) -> io::Result<()> {
        self.0.write_all(text.as_bytes()).and_then(|()| self.0.flush())
    }

    /// Everything that the server says until it hangs up.
    #[track_caller]
    pub fn last_words(mut self) -> String {
        until_closed(&mut self.0)
    }
}

pub fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let tcp = TcpStream::connect(address)?;
    tcp.set_nodelay(true)?;
    tcp.set_read_timeout(Some(DEADLINE))?;
    Ok(tcp)
}

#[track_caller]
pub fn until_closed(stream: &mut impl Read) -> String {
    let mut bytes = Vec::new();
    let outcome = stream.read_to_end(&mut bytes);
    assert!(!outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock), "the server never hung up");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The head of a review whose body has `length` bytes.
pub fn head(length: usize) -> String {
    format!("POST {PATH} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n")
}

/// The review of a protected, unconfirmed ConfigMap's deletion, with the JSON text `data` as its data.
pub fn review(data: &str) -> String {
    let map = merged(protected(object("v1", "ConfigMap", "shop", "orders")), json!({"metadata": {"uid": "1"}}));
    let review = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "review",
            "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
            "resource": {"group": "", "version": "v1", "resource": "configmaps"},
            "namespace": "shop",
            "name": "orders",
            "operation": "DELETE",
            "userInfo": {"username": "alice"},
            "oldObject": merged(map, json!({"data": "DATA"})),
        },
    });
    review.to_string().replace(r#""DATA""#, data)
}

/// [`review`], of exactly `length` bytes.
pub fn review_of_length(length: usize) -> String {
    let padding = length - review(r#"{"key":""}"#).len();
    review(&format!(r#"{{"key":"{}"}}"#, "x".repeat(padding)))
}

#[track_caller]
pub fn assert_denies(answer: &Value) {
    let response = &answer["response"];
    assert_eq!((&response["allowed"], &response["status"]["code"]), (&json!(false), &json!(403)), "{answer}");
}
