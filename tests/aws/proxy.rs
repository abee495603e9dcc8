//! moto on loopback, behind a proxy that records calls and adds the failures that moto lacks.
//!
//! One pair serves all tests. Each test has a region to itself, and so its own calls and faults.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use serde_json::json;

use crate::sandbox::process::scratch;
use crate::sandbox::{Process, Run, repository, runtime};

pub const AMBIENT_KEY: &str = "ambient";

#[derive(Clone, Debug)]
pub struct Call {
    /// As it is signed, such as `ec2` or `tagging`.
    pub service: String,
    pub action: String,
    pub access_key: String,
    /// With percent-escapes decoded.
    pub body: String,
}

impl Call {
    pub fn is_write(&self) -> bool {
        !["Describe", "Get", "AssumeRole"].iter().any(|verb| self.action.starts_with(verb))
    }
}

/// Given in moto's place.
#[derive(Clone)]
pub enum Answer {
    Error(u16, &'static str),
    Body(String),
    Never,
}

type Fault = Box<dyn FnMut(&Call) -> Option<Answer> + Send>;

#[derive(Default)]
pub struct Traffic {
    pub calls: Vec<Call>,
    pub faults: Vec<Fault>,
}

type Regions = Arc<Mutex<HashMap<String, Traffic>>>;

pub struct Proxy {
    pub moto: SocketAddr,
    pub regions: Regions,
    address: SocketAddr,
    _process: (Process, tempfile::TempDir),
}

pub static PROXY: LazyLock<Proxy> = LazyLock::new(|| {
    let program = repository(".local/moto/bin/moto_server");
    assert!(program.exists(), "{} is missing: run `make tools`", program.display());
    let dir = scratch();
    let run = Run::new(program, &["--host=127.0.0.1", "--port=0"]).env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
    let process = run.spawn(&dir.path().join("moto.log"));
    let listening = || process.logs().split_once("Running on http://")?.1.split_once('\n')?.0.trim().parse().ok();
    process.wait_until("moto listens", || listening().is_some());
    let moto: SocketAddr = listening().unwrap();

    let regions = Regions::default();
    let listener = runtime().block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    let router = axum::Router::new().fallback(relay).with_state((moto, regions.clone()));
    runtime().spawn(async { axum::serve(listener, router).await });
    Proxy { moto, regions, address, _process: (process, dir) }
});

impl Proxy {
    /// All that Holdfast learns about AWS in a test. Its environment is otherwise empty.
    pub fn environment(&self) -> [(&'static str, String); 6] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", AMBIENT_KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", "dummy".to_owned()),
            ("AWS_EC2_METADATA_DISABLED", "true".to_owned()),
            ("AWS_CONFIG_FILE", "/dev/null".to_owned()),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null".to_owned()),
        ]
    }
}

async fn relay(State((moto, regions)): State<(SocketAddr, Regions)>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let Ok(body) = body.collect().await.map(|body| body.to_bytes()) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let (region, call) = read(&head, &body);
    let answer = {
        let mut regions = regions.lock();
        let traffic = regions.entry(region).or_default();
        traffic.calls.push(call.clone());
        traffic.faults.iter_mut().find_map(|fault| fault(&call))
    };
    match answer {
        Some(Answer::Error(status, code)) => {
            (StatusCode::from_u16(status).unwrap(), error_body(&call.service, code)).into_response()
        }
        Some(Answer::Body(body)) => body.into_response(),
        Some(Answer::Never) => std::future::pending().await,
        None => {
            head.uri = format!("http://{moto}{}", head.uri).parse().unwrap();
            let client = Client::builder(TokioExecutor::new()).build_http();
            let answer = client.request(http::Request::from_parts(head, Full::new(body))).await;
            answer.map_or(StatusCode::BAD_GATEWAY.into_response(), |answer| answer.map(Body::new))
        }
    }
}

fn read(head: &http::request::Parts, body: &Bytes) -> (String, Call) {
    let header = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap());
    let scope = header("authorization").unwrap().split_once("Credential=").unwrap().1;
    let [access_key, _date, region, service, _] = scope.splitn(5, '/').collect::<Vec<_>>()[..] else {
        panic!("an unsigned call: {scope}");
    };
    let body = decoded(str::from_utf8(body).unwrap());
    let action = match service {
        "eks" if head.method == "GET" => "DescribeCluster",
        "tagging" => header("x-amz-target").unwrap().rsplit('.').next().unwrap(),
        _ => body.split('&').find_map(|pair| pair.strip_prefix("Action=")).unwrap(),
    };
    let (service, action, access_key) = (service.to_owned(), action.to_owned(), access_key.to_owned());
    (region.to_owned(), Call { service, action, access_key, body })
}

fn decoded(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap());
    for (escape, rest) in parts.map(|part| part.split_at(2)) {
        bytes.push(u8::from_str_radix(escape, 16).unwrap());
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).unwrap()
}

/// Each of the three protocols has its own.
fn error_body(service: &str, code: &str) -> String {
    let error = format!("<Error><Code>{code}</Code><Message>injected</Message></Error>");
    match service {
        "tagging" | "eks" => json!({"__type": code, "message": "injected"}).to_string(),
        "ec2" => format!("<Response><Errors>{error}</Errors></Response>"),
        _ => format!("<ErrorResponse>{error}</ErrorResponse>"),
    }
}
