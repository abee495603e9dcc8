//! A kubeconfig's credential plugin. kube would run it three times for one client, and each run may open a browser
//! or ask for a touch of a key.

use std::io::IsTerminal;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use data_encoding::BASE64;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use crate::cluster::token::{Bearer, Token};

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Runs the user's plugin, if there is one. A certificate takes its place in `user`. A token is returned, and the
/// plugin runs again only when that expires.
pub fn take(user: &mut AuthInfo) -> anyhow::Result<Option<Bearer>> {
    let Some(plugin) = user.exec.take().filter(|_| user.token.is_none()) else { return Ok(None) };
    let issued = run(&plugin)?;
    if let (Some(certificate), Some(key)) = (&issued.client_certificate_data, &issued.client_key_data) {
        let encoded = |pem: &str| BASE64.encode(format!("{pem}\n").as_bytes());
        user.client_certificate_data = Some(encoded(certificate));
        user.client_key_data = Some(encoded(key).into());
        if issued.token.as_deref().is_none_or(str::is_empty) {
            return Ok(None);
        }
    }
    Ok(Some(Bearer::new(issued.into_token()?, move || run(&plugin)?.into_token())))
}

impl ExecCredentialStatus {
    fn into_token(self) -> anyhow::Result<Token> {
        let text = self.token.context("the credential plugin gave neither a token nor a certificate")?;
        Token::new(&text, self.expiration_timestamp.unwrap_or(Timestamp::MAX))
    }
}

/// Errors name only the program: its arguments and its output may hold a credential.
fn run(plugin: &ExecConfig) -> anyhow::Result<ExecCredentialStatus> {
    let program = plugin.command.as_deref().context("the credential plugin has no command")?;
    let interactive = plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    let mut spec = json!({ "interactive": interactive });
    if let Some(cluster) = &plugin.cluster {
        spec["cluster"] = serde_json::to_value(cluster)?;
    }
    let request = json!({ "apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec });

    let mut command = Command::new(program);
    command.args(plugin.args.iter().flatten());
    command.envs(plugin.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value"))));
    command.env("KUBERNETES_EXEC_INFO", request.to_string());
    command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() }).stderr(Stdio::inherit());
    let output = match (command.output(), &plugin.install_hint) {
        (Ok(output), _) => output,
        (Err(error), Some(hint)) => bail!("cannot run the credential plugin {program}: {error}\n{}", hint.trim()),
        (Err(error), None) => bail!("cannot run the credential plugin {program}: {error}"),
    };
    ensure!(output.status.success(), "the credential plugin {program} failed ({})", output.status);
    // kubectl takes YAML from a plugin too.
    let credential = serde_saphyr::from_slice::<ExecCredential>(&output.stdout).ok();
    Ok(credential.with_context(|| format!("the credential plugin {program} printed no ExecCredential"))?.status)
}
