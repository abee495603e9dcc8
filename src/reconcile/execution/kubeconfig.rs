//! A tenant's kubeconfig, read as data.
//!
//! The types here have no field for an exec plugin, an auth provider, a proxy or a file, so none can
//! reach a client.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::config::AuthInfo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::api::null_as_default;
use super::yaml;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Kubeconfig {
    current_context: String,
    #[serde(deserialize_with = "null_as_default")]
    contexts: Vec<Named<ContextEntry>>,
    #[serde(deserialize_with = "null_as_default")]
    clusters: Vec<Named<ClusterEntry>>,
    #[serde(deserialize_with = "null_as_default")]
    users: Vec<Named<UserEntry>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(rename = "context", alias = "cluster", alias = "user")]
    entry: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContextEntry {
    cluster: String,
    user: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ClusterEntry {
    server: String,
    certificate_authority_data: Option<String>,
    tls_server_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UserEntry {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

impl Kubeconfig {
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        yaml::parse(text)
    }

    /// A Target's content is a kubeconfig, or a mapping that holds one as text or as an object.
    pub fn of_target(content: &Value) -> Result<Self, String> {
        let wrapped = ["kubeconfig", "oidcConfig", "selfConfig"].iter().any(|key| content.get(key).is_some());
        match if wrapped { &content["kubeconfig"] } else { content } {
            Value::Null => Err("it has no kubeconfig".to_owned()),
            Value::String(text) => Self::parse(text.as_bytes()),
            object => Self::deserialize(object).map_err(|_| "it is not a kubeconfig".to_owned()),
        }
    }

    /// The URL of the current context's cluster.
    pub fn server(&self) -> Result<&str, String> {
        Ok(&self.current()?.1.server)
    }

    /// How to reach the current context's cluster, with inline credentials alone.
    pub fn connection(&self) -> Result<kube::Config, String> {
        let (context, cluster) = self.current()?;
        let url = cluster.server.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
        let mut config = kube::Config::new(url.ok_or("its server is not an https URL")?);
        config.default_retry = false;
        config.tls_server_name = given(&cluster.tls_server_name);
        config.root_cert = given(&cluster.certificate_authority_data)
            .map(|data| certificates(&data).ok_or("its certificate-authority-data is not base64 of PEM"))
            .transpose()?;

        let user = find(&self.users, &context.user).ok_or("its current context names no user")?;
        config.auth_info = AuthInfo {
            token: given(&user.token).map(Into::into),
            client_certificate_data: given(&user.client_certificate_data),
            client_key_data: given(&user.client_key_data).map(Into::into),
            ..AuthInfo::default()
        };
        if config.auth_info.token.is_none() && config.auth_info.client_key_data.is_none() {
            return Err("it has no inline token or client certificate; plugins and files are never used".to_owned());
        }
        Ok(config)
    }

    fn current(&self) -> Result<(&ContextEntry, &ClusterEntry), &'static str> {
        let context = find(&self.contexts, &self.current_context).ok_or("its current-context names no context")?;
        Ok((context, find(&self.clusters, &context.cluster).ok_or("its current context names no cluster")?))
    }
}

/// A Target's content from its Secret: one entry, or all of them by name when no key is given.
pub fn target_content(secret: &BTreeMap<String, ByteString>, key: &str) -> Result<Value, String> {
    let parse = |key: &str| {
        let entry = secret.get(key).ok_or_else(|| format!("its Secret has no key {key:?}"))?;
        yaml::parse::<Value>(&entry.0).map_err(|problem| format!("key {key:?} of its Secret: {problem}"))
    };
    if !key.is_empty() {
        return parse(key);
    }
    secret.keys().map(|key| Ok((key.clone(), parse(key)?))).collect::<Result<Map<_, _>, _>>().map(Value::Object)
}

fn find<'a, T>(list: &'a [Named<T>], name: &str) -> Option<&'a T> {
    list.iter().find(|named| named.name == name)?.entry.as_ref()
}

fn given(field: &Option<String>) -> Option<String> {
    field.clone().filter(|text| !text.is_empty())
}

fn certificates(base64: &str) -> Option<Vec<Vec<u8>>> {
    let pem = data_encoding::BASE64_MIME_PERMISSIVE.decode(base64.as_bytes()).ok()?;
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(&pem).map(|der| Some(der.ok()?.to_vec())).collect();
    all.filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn two_contexts(server: &str) -> Value {
        json!({
            "current-context": "second",
            "contexts": [
                {"name": "first", "context": {"cluster": "first", "user": "u"}},
                {"name": "second", "context": {"cluster": "second", "user": "u"}},
            ],
            "clusters": [
                {"name": "first", "cluster": {"server": "https://api.other.test"}},
                {"name": "second", "cluster": {"server": server}},
            ],
            "users": [{"name": "u", "user": {"token": "t"}}],
        })
    }

    fn server(content: &Value) -> Result<String, String> {
        Kubeconfig::of_target(content)?.server().map(str::to_owned)
    }

    #[test]
    fn a_target_holds_its_kubeconfig_bare_as_text_or_as_an_object() {
        let kubeconfig = two_contexts("https://api.foo.example");
        let text = serde_saphyr::to_string(&kubeconfig).unwrap();
        let secret = BTreeMap::from([("kubeconfig".to_owned(), ByteString(text.clone().into_bytes()))]);
        for content in [
            json!({"kubeconfig": text}),
            json!({"kubeconfig": kubeconfig}),
            target_content(&secret, "kubeconfig").unwrap(),
            target_content(&secret, "").unwrap(),
        ] {
            assert_eq!(server(&content).unwrap(), "https://api.foo.example");
        }
        assert_eq!(target_content(&secret, "other"), Err(r#"its Secret has no key "other""#.to_owned()));
    }

    #[test]
    fn a_target_without_a_usable_kubeconfig_is_an_error() {
        for content in [json!({"oidcConfig": {}}), json!({"selfConfig": {}}), json!({}), json!(7), Value::Null] {
            assert!(server(&content).is_err(), "{content}");
        }
    }

    #[test]
    fn plugins_files_and_proxies_never_reach_a_client() {
        let mut kubeconfig = two_contexts("https://garden.example");
        kubeconfig["clusters"][1]["cluster"] = json!({
            "server": "https://garden.example", "certificate-authority": "ca.pem",
            "proxy-url": "http://proxy.example", "insecure-skip-tls-verify": true,
        });
        kubeconfig["users"][0]["user"] = json!({
            "exec": {"command": "plugin"}, "auth-provider": {"name": "gcp"}, "as": "admin",
            "tokenFile": "token", "client-certificate": "tls.crt", "client-key": "tls.key",
        });
        let connect = |kubeconfig: &Value| Kubeconfig::parse(kubeconfig.to_string().as_bytes())?.connection();
        assert!(connect(&kubeconfig).unwrap_err().contains("no inline token"));

        kubeconfig["users"][0]["user"]["token"] = json!("inline");
        let config = connect(&kubeconfig).unwrap();
        assert_eq!(json!(config.auth_info), json!({"token": "inline"}));
        assert!(config.proxy_url.is_none() && config.root_cert_file.is_none() && !config.accept_invalid_certs);
    }

    #[test]
    fn credentials_are_never_sent_in_the_clear() {
        let kubeconfig = Kubeconfig::of_target(&two_contexts("http://garden.example")).unwrap();
        assert_eq!(kubeconfig.connection().unwrap_err(), "its server is not an https URL");
    }
}
