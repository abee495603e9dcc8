//! What `holdfast serve` does with bad settings, and with no cluster.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use serde_json::json;

use super::peer::{assert_denies, review};
use super::standalone::{Files, Standalone};
use crate::sandbox::{Run, SERVICE_HOST};

#[track_caller]
fn refuses(run: Run, causes: &[&str]) -> String {
    let stderr = run.run().failed();
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    assert!(causes.iter().all(|cause| stderr.contains(cause)), "expected {causes:?} in: {stderr}");
    stderr
}

#[test]
fn a_bad_setting_stops_start_up_with_one_line_before_the_cluster_is_asked() {
    let files = Files::new();
    let api_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = api_server.local_addr().unwrap();
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{taken}")}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    });
    files.write("kubeconfig", &kubeconfig.to_string());
    files.write("typo.yaml", "protection:\n  mdoe: warn\n");
    files.write("junk", "junk");
    files.write("other.key", &files.authority.issue(&[SERVICE_HOST]).key);
    for (name, year) in [("expired", 2001), ("early", 3001)] {
        let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
        (params.not_before, params.not_after) = (rcgen::date_time_ymd(year, 1, 1), rcgen::date_time_ymd(year, 2, 1));
        files.write(name, &(params.self_signed(&key).unwrap().pem() + &key.serialize_pem()));
    }

    let cases: &[(&[&str], &[&str])] = &[
        (&["--config=typo.yaml"], &["typo.yaml", "mdoe", "line 2"]),
        (&["--config=absent.yaml"], &["absent.yaml", "No such file"]),
        (&["--tls-cert=absent.crt"], &["absent.crt", "No such file"]),
        (&["--tls-cert=junk"], &["junk", "no PEM certificate"]),
        (&["--tls-key=junk"], &["junk", "private key"]),
        (&["--tls-key=other.key"], &["tls.crt", "other.key", "does not belong"]),
        (&["--tls-cert=expired", "--tls-key=expired"], &["expired at 2001-02-01"]),
        (&["--tls-cert=early", "--tls-key=early"], &["not valid until 3001-01-01"]),
        (&["--client-ca=junk"], &["junk", "no PEM certificate"]),
        (&[&format!("--listen={taken}")], &[&taken.to_string(), "in use"]),
    ];
    for (args, causes) in cases {
        refuses(files.serve(args).env("KUBECONFIG", "kubeconfig"), causes);
    }
    api_server.set_nonblocking(true).unwrap();
    assert!(api_server.accept().is_err(), "the cluster was asked");
}

#[test]
fn a_flag_out_of_range_is_named() {
    let files = Files::new();
    for arg in ["--certificate-lifetime=1s", "--lease-duration=0s", "--name=a/b", "--namespace=", "--listen=9443"] {
        let stderr = files.serve(&[arg]).run().failed();
        let first = stderr.lines().next().unwrap();
        assert!(first.contains(arg.split('=').next().unwrap()) && first.contains("expected"), "{stderr}");
    }
}

#[test]
fn with_certificate_files_it_serves_without_a_cluster_and_says_so_once() {
    let server = Standalone::start(Files::new(), &[]);
    server.admin.get("/readyz").ok();
    server.admin.get("/healthz").ok();
    assert_denies(&server.review(review("{}")).ok());
    assert_eq!(server.logs().matches("no kubeconfig or ServiceAccount").count(), 1, "{}", server.logs());
}

#[test]
fn reconcilers_self_managed_certificates_and_a_broken_kubeconfig_need_a_cluster() {
    let files = Files::new();
    files.write("reconciling.yaml", "reconcilers: {quotaExpiry: {enabled: true}}");
    let cause = ["cannot find the cluster"];
    refuses(files.serve(&["--config=reconciling.yaml"]), &cause);
    files.write("kubeconfig", "current-context: gone");
    refuses(files.serve(&[]).env("KUBECONFIG", "kubeconfig"), &cause);
    refuses(Run::new("holdfast", &["serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]), &cause);
}

#[test]
fn a_kubeconfig_that_cannot_be_parsed_is_refused_in_one_line_that_quotes_no_token() {
    let files = Files::new();
    files.write("kubeconfig", "clusters: 7\nusers: [{name: test, user: {token: do-not-print}}]\n");
    let stderr = refuses(files.serve(&[]).env("KUBECONFIG", "kubeconfig"), &["cannot find the cluster", "kubeconfig"]);
    assert!(!stderr.contains("do-not-print"), "{stderr}");
}

#[test]
fn a_token_file_may_end_in_a_newline() {
    let files = Files::new();
    let api_server = TcpListener::bind("127.0.0.1:0").unwrap();
    api_server.set_nonblocking(true).unwrap();
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", api_server.local_addr().unwrap())}}],
        "users": [{"name": "test", "user": {"tokenFile": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    files.write("kubeconfig", &kubeconfig.to_string());
    files.write("token", "dummy\n");
    let _server = files.serve(&[]).env("KUBECONFIG", "kubeconfig").spawn(&files.dir.path().join("log"));

    let (call, _) = crate::sandbox::eventually("the cluster is asked", || api_server.accept());
    let mut head = BufReader::new(call).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    assert!(head.any(|line| line == "authorization: Bearer dummy"));
}
