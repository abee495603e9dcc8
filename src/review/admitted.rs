//! The deletions that Holdfast admitted on confirmations, which controllers may therefore finish.
//!
//! They are kept in a ConfigMap, so that every replica knows them. A key is the UID of a deletion's root. Its value
//! is 64-bit big-endian numbers: the Unix time, then the digests of an [`Admitted`].

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use crate::cluster::client::within;
use crate::guard::Installation;
use crate::model::Admitted;

const TIMEOUT: Duration = Duration::from_secs(4);
/// A controller asks about each object of a cascade in turn, and one read serves for this long.
const FRESH: Duration = Duration::from_secs(2);
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A ConfigMap holds 1 MiB. The rest is for what other replicas add meanwhile.
const ROOM: usize = 900 << 10;

pub struct Admissions {
    maps: Api<ConfigMap>,
    name: String,
    /// As last read, and when.
    known: Mutex<(Vec<Arc<Admitted>>, Instant)>,
}

struct Noted {
    root: String,
    at: Timestamp,
    admitted: Admitted,
}

impl Admissions {
    pub fn new(client: Client, installation: &Installation) -> Self {
        let name = format!("{}-admitted", installation.webhook_configuration);
        Self {
            maps: Api::namespaced(client, &installation.namespace),
            name,
            known: Mutex::new((Vec::new(), Instant::now())),
        }
    }

    /// The deletions that rest on the confirmation of any of these objects.
    pub async fn resting_on(&self, uids: &BTreeSet<String>) -> kube::Result<Vec<Arc<Admitted>>> {
        let explains_all = |(known, read): &(Vec<Arc<Admitted>>, Instant)| {
            read.elapsed() < FRESH && uids.iter().all(|uid| known.iter().any(|it| it.rests_on(uid)))
        };
        if !explains_all(&self.known.lock()) {
            self.read().await?;
        }
        Ok(self.known.lock().0.iter().filter(|it| uids.iter().any(|uid| it.rests_on(uid))).cloned().collect())
    }

    pub async fn note(&self, root: &str, admitted: &Admitted) -> kube::Result<()> {
        // A controller that carries a deletion on admits part of it again.
        if self.known.lock().0.iter().any(|known| admitted.0.is_subset(&known.0)) {
            return Ok(());
        }
        let new = Noted { root: root.to_owned(), at: Timestamp::now(), admitted: admitted.clone() };
        let patch = Patch::Merge(json!({ "binaryData": changes(self.read().await?, &new) }));
        within(TIMEOUT, self.maps.patch_metadata(&self.name, &PatchParams::default(), &patch)).await?;
        self.known.lock().0.push(Arc::new(new.admitted));
        Ok(())
    }

    async fn read(&self) -> kube::Result<Vec<Noted>> {
        let stored = within(TIMEOUT, self.maps.get(&self.name)).await?.binary_data.unwrap_or_default();
        let noted: Vec<_> = stored.into_iter().map(|(root, bytes)| Noted::decode(root, &bytes.0)).collect();
        *self.known.lock() = (noted.iter().map(|it| Arc::new(it.admitted.clone())).collect(), Instant::now());
        Ok(noted)
    }
}

/// A merge patch that adds `new`, and drops what is too old or no longer fits, oldest first.
fn changes(mut stored: Vec<Noted>, new: &Noted) -> Map<String, Value> {
    let bytes = new.encode();
    let mut size = bytes.len();
    stored.sort_by_key(|it| Reverse(it.at));
    stored.retain(|it| {
        size += it.root.len() + 8 + 8 * it.admitted.0.len();
        size > ROOM || new.at.duration_since(it.at) > KEPT_FOR
    });
    let dropped = stored.into_iter().map(|it| (it.root, Value::Null));
    dropped.chain([(new.root.clone(), json!(ByteString(bytes)))]).collect()
}

impl Noted {
    fn encode(&self) -> Vec<u8> {
        let digests = self.admitted.0.iter().take(ROOM / 8).flat_map(|digest| digest.to_be_bytes());
        self.at.as_second().to_be_bytes().into_iter().chain(digests).collect()
    }

    fn decode(root: String, bytes: &[u8]) -> Self {
        let mut numbers = bytes.as_chunks().0.iter().copied();
        let at = numbers.next().and_then(|it| Timestamp::from_second(i64::from_be_bytes(it)).ok());
        Self { root, at: at.unwrap_or_default(), admitted: Admitted(numbers.map(u64::from_be_bytes).collect()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::examples::minutes;

    fn noted(root: &str, minute: i64, objects: u64) -> Noted {
        Noted { root: root.into(), at: minutes(minute), admitted: Admitted((0..objects).collect()) }
    }

    #[test]
    fn a_stored_deletion_still_opens() {
        let stored = [0, 0, 0, 0, 0x70, 0xdc, 0x81, 0x40, 0xaf, 0x63, 0xdc, 0x4c, 0x86, 0x01, 0xec, 0x8c];
        let noted = Noted::decode("root".into(), &stored);
        assert_eq!((noted.at, &noted.admitted), (minutes(0), &Admitted::of(["a"], [])));
        assert_eq!(Admitted::of([], ["a"]).0, [0x509c_23b3_79fe_1373].into());
        assert_eq!(noted.encode(), stored);
    }

    #[test]
    fn the_oldest_make_room() {
        let stored = [noted("ancient", -50_000, 1), noted("recent", -1, 40_000), noted("older", -2, 40_000)];
        let dropped = |objects| {
            let copies = stored.iter().map(|it| Noted::decode(it.root.clone(), &it.encode())).collect();
            let changes = changes(copies, &noted("new", 0, objects));
            changes.into_iter().filter(|(_, value)| value.is_null()).map(|(root, _)| root).collect::<Vec<_>>()
        };
        assert_eq!(dropped(1), ["ancient"]);
        assert_eq!(dropped(40_000), ["ancient", "older"]);
    }
}
