//! One watch per resource feeds the index.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{Error, Event};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::health::Reporter;
use crate::cluster::client::{describe, status_code};
use crate::cluster::discovery::Resource;
use crate::guard::LABEL;
use crate::model::{Object, Role};

/// A listing that is silent for this long has failed.
const LISTING_STALL: Duration = Duration::from_secs(15);
/// A watch that has lasted this long works. Its listing proves less: RBAC may allow that alone.
const PROVEN: Duration = Duration::from_secs(1);
/// Failures in a row after which a resource counts as unreadable, unless the API server says so outright.
const PATIENCE: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Breadth {
    Labelled,
    /// For resources that rules name or that are ancestors. The index drops what it has no use for.
    Whole,
}

pub struct Watch {
    pub resource: Arc<Resource>,
    pub breadth: Breadth,
    /// It has listed the resource, or given up for now.
    settled: AtomicBool,
    failing: AtomicBool,
}

impl Watch {
    pub fn new(resource: Arc<Resource>, breadth: Breadth) -> Self {
        Self { resource, breadth, settled: AtomicBool::new(false), failing: AtomicBool::new(false) }
    }

    pub fn is_settled(&self) -> bool {
        self.settled.load(Ordering::Acquire)
    }

    pub fn is_working(&self) -> bool {
        self.is_settled() && !self.failing.load(Ordering::Acquire)
    }

    /// Never returns. `listings` bounds how many resources are listed at once.
    pub async fn run(self: Arc<Self>, shared: Arc<Shared>, listings: Arc<Semaphore>) {
        let mut failures = 0;
        loop {
            let error = self.follow(&shared, &listings, &mut failures).await;
            failures += 1;
            let code = status_code(&error);
            let refused = matches!(code, Some(403 | 405));
            if code == Some(404) {
                shared.apis_changed.notify_one();
            }
            if refused {
                shared.index.write().clear(&self.resource.name);
            }
            if refused || code == Some(503) || failures >= PATIENCE {
                shared.health.unreadable.open(Reporter::Watch, self.resource.name.to_string(), &describe(&error));
                self.failing.store(true, Ordering::Release);
                self.settle(&shared);
            }
            let longest = Duration::from_secs(if refused { 30 } else { 3 });
            sleep(Duration::from_millis(100 << failures.min(10)).min(longest)).await;
        }
    }

    /// Lists, then watches until something fails. After a failure, only a new listing shows a recovery.
    async fn follow(&self, shared: &Shared, listings: &Semaphore, failures: &mut u32) -> kube::Error {
        let selector = (self.breadth == Breadth::Labelled).then_some(LABEL);
        let mut events = shared.reader(&self.resource).watch(selector);
        let mut listing = listings.acquire().await.ok();
        let mut proven = false;
        let mut mark = 0;
        loop {
            let event = match timeout(if listing.is_some() { LISTING_STALL } else { PROVEN }, events.next()).await {
                Ok(event) => event,
                Err(_) if listing.is_some() => {
                    *failures = PATIENCE;
                    return kube::Error::Service("the listing stalled".into());
                }
                Err(_) => {
                    self.prove(shared, &mut proven, failures);
                    events.next().await
                }
            };
            match event {
                Some(Ok(Event::Init)) => mark = shared.index.write().begin_listing(),
                Some(Ok(Event::InitApply(object))) => self.observe(shared, &object),
                Some(Ok(Event::InitDone)) => {
                    shared.index.write().sweep(&self.resource.name, mark);
                    listing = None;
                    self.settle(shared);
                }
                Some(Ok(Event::Apply(object))) => {
                    self.prove(shared, &mut proven, failures);
                    self.observe(shared, &object);
                }
                Some(Ok(Event::Delete(object))) => {
                    shared.index.write().forget(&object);
                    if shared.index.read().has_dependents(object.uid()) {
                        shared.progressed.notify_one();
                    }
                    self.notice_api_change(shared);
                }
                Some(Err(
                    Error::InitialListFailed(error) | Error::WatchStartFailed(error) | Error::WatchFailed(error),
                )) => {
                    return error;
                }
                Some(Err(Error::WatchError(status))) => return kube::Error::Api(status),
                Some(Err(Error::NoResourceVersion)) | None => {
                    return kube::Error::Service("it cannot be watched".into());
                }
            }
        }
    }

    fn observe(&self, shared: &Shared, object: &Object) {
        let may_block = shared.policy.may_block_cascades(object);
        if shared.index.write().observe(&self.resource, object, may_block) {
            shared.progressed.notify_one();
        }
        self.notice_api_change(shared);
    }

    fn notice_api_change(&self, shared: &Shared) {
        if defines_apis(&self.resource) {
            shared.apis_changed.notify_one();
        }
    }

    fn settle(&self, shared: &Shared) {
        self.settled.store(true, Ordering::Release);
        shared.progressed.notify_one();
    }

    fn prove(&self, shared: &Shared, proven: &mut bool, failures: &mut u32) {
        if !std::mem::replace(proven, true) {
            *failures = 0;
            self.failing.store(false, Ordering::Release);
            shared.health.unreadable.close(&self.resource.name.to_string());
        }
    }
}

pub fn defines_apis(resource: &Resource) -> bool {
    Role::of(&resource.name) == Role::Definition || resource.name.is("apiregistration.k8s.io", "apiservices")
}
