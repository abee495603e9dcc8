//! Helm's release records.

use data_encoding::BASE64;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use crate::undo::record::{deflate, inflate};

/// `helm uninstall` marks the newest revision before it deletes it, and no upgrade starts from one so marked.
/// Returns `None` if the record cannot be read.
pub fn mark_deployed(secret: &mut DynamicObject) -> Option<()> {
    // Helm encodes it once, and the Secret again.
    let encoded = BASE64.decode(secret.data.pointer("/data/release")?.as_str()?.as_bytes()).ok()?;
    let mut release: Value = serde_json::from_str(&inflate(&BASE64.decode(&encoded).ok()?).ok()?).ok()?;
    let info = release.get_mut("info")?.as_object_mut()?;
    info.remove("deleted");
    info.insert("status".into(), "deployed".into());
    info.insert("description".into(), "Restored by holdfast undo".into());
    let encoded = BASE64.encode(&deflate([release.to_string().as_str()]));
    *secret.data.pointer_mut("/data/release")? = BASE64.encode(encoded.as_bytes()).into();
    secret.labels_mut().insert("status".into(), "deployed".into());
    Some(())
}
