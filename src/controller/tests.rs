//! What a real API server cannot be made to show: panics, hangs, and a tenure that has run out.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use http::Method;
use kube::api::ApiResource;
use kube::client::Body;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::lease::Tenure;
use super::metrics::Instruments;
use super::*;
use crate::cluster::events::{Events, Publisher};
use crate::server::metrics::Metrics;

const WIDGET: Kind = Kind { group: "example.com", kind: "Widget", versions: &[] };
const DEADLINE: Duration = Duration::from_secs(60);

type Widget = Map<String, Value>;

/// A stand-in for the API server, whose watches never deliver.
pub struct Cluster {
    task: Task,
    metrics: Metrics,
    /// The bodies of the requests that were not reads.
    writes: Arc<Mutex<Vec<Value>>>,
    publisher: Mutex<Option<Publisher>>,
}

fn widget(name: &str) -> Value {
    json!({"metadata": {"namespace": "a", "name": name, "uid": format!("uid-{name}"), "resourceVersion": "7"}})
}

fn idle(dry_run: bool) -> Reconciler {
    Reconciler::new("test", dry_run, (), |_, ()| pending())
}

pub fn failure(code: u16, message: &str) -> (u16, Value) {
    (code, json!({"status": "Failure", "code": code, "message": message}))
}

/// Three Widgets that never change. Every other read finds the API down.
fn three_widgets(method: &Method, path: &str, _body: &Value) -> (u16, Value) {
    if method != Method::GET || path.ends_with("/widgets/x") {
        (200, widget("x"))
    } else if path.ends_with("/widgets") {
        (200, json!({"metadata": {"resourceVersion": "7"}, "items": (["x", "y", "z"].map(widget))}))
    } else {
        failure(503, "service unavailable")
    }
}

/// From a request's method, path and body to the status and body of the response.
type Answer = dyn Fn(&Method, &str, &Value) -> (u16, Value) + Send + Sync;

impl Cluster {
    fn new(reconciler: &Reconciler, tenure: Duration) -> Self {
        Self::with(reconciler, tenure, Arc::new(three_widgets))
    }

    pub fn answering(answer: impl Fn(&Method, &str, &Value) -> (u16, Value) + Send + Sync + 'static) -> Self {
        Self::with(&idle(false), DEADLINE, Arc::new(answer))
    }

    fn with(reconciler: &Reconciler, tenure: Duration, answer: Arc<Answer>) -> Self {
        let writes = Arc::<Mutex<Vec<Value>>>::default();
        let written = writes.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (written, answer) = (written.clone(), answer.clone());
            async move {
                let (head, body) = request.into_parts();
                if head.uri.query().is_some_and(|query| query.contains("watch=true")) {
                    pending::<()>().await;
                }
                let body: Value = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
                let (code, answer) = answer(&head.method, head.uri.path(), &body);
                if head.method != Method::GET {
                    written.lock().push(body);
                }
                let response = http::Response::builder().status(code).body(Body::from(answer.to_string().into_bytes()));
                Ok::<_, Infallible>(response.unwrap())
            }
        });
        let (client, metrics) = (kube::Client::new(service, "default"), Metrics::default());
        let (events, publisher) = Events::new(client.clone(), "test", Default::default());
        let instruments = Arc::new(Instruments::new(metrics.clone()));
        let tenure = Tenure::until(Instant::now() + tenure);
        let task = Task::new(reconciler, &ClusterAccess::new(client, events), instruments, tenure);
        Self { task, metrics, writes, publisher: Mutex::new(Some(publisher)) }
    }

    pub fn objects<T>(&self, kind: &str) -> Objects<T> {
        self.task.objects(ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk("example.com", "v1", kind)))
    }

    fn widgets(&self) -> Objects<Widget> {
        self.objects("Widget")
    }

    fn shows(&self, sample: &str) -> bool {
        self.metrics.encode().unwrap().lines().any(|line| line.strip_prefix("holdfast_") == Some(sample))
    }

    /// Runs `work` until the metrics show every one of `samples`, and then drops it.
    async fn run_until(&self, work: impl Future, samples: &[&str]) {
        let shown = async {
            while !samples.iter().all(|sample| self.shows(sample)) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            _ = work => panic!("the work ended"),
            shown = timeout(DEADLINE, shown) => assert!(shown.is_ok(), "{}", self.metrics.encode().unwrap()),
        }
    }

    /// Runs `work` until an Event with this reason has been written `times` times. Returns all that were written.
    async fn run_until_event(&self, work: impl Future, reason: &str, times: usize) -> Vec<Value> {
        let publisher = self.publisher.lock().take().unwrap();
        let written = async {
            while self.writes.lock().iter().filter(|event| event["reason"] == reason).count() < times {
                sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            _ = work => panic!("the work ended"),
            () = publisher.run(Default::default()) => panic!("the publisher ended"),
            written = timeout(DEADLINE, written) => assert!(written.is_ok(), "{:?}", self.writes.lock()),
        }
        self.writes.lock().clone()
    }

    /// Tries one write of each sort, and tells which succeeded.
    async fn write_everything(&self) -> [bool; 7] {
        let (widgets, widget) = (self.widgets(), serde_json::from_value(widget("x")).unwrap());
        [
            widgets.patch(&widget, json!({"spec": {"size": null}})).await.is_ok(),
            widgets.patch_status(&widget, json!({"ready": true})).await.is_ok(),
            widgets.add_finalizer(&widget, "held").await.is_ok(),
            widgets.create(json!({"metadata": {"namespace": "a", "name": "new"}})).await.is_ok(),
            widgets.replace(&widget, |whole| whole["size"] = Value::Null).await.is_ok(),
            widgets.rehearse_delete(&widget).await.is_ok(),
            widgets.delete(&widget).await.is_ok(),
        ]
    }
}

#[tokio::test]
async fn a_warning_is_repeated_for_as_long_as_it_holds() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    let passes = &AtomicU32::new(0);
    let work = Controller::new(&cluster.task, &cluster.widgets()).run(|widget, pass| async move {
        if widget.name() != "x" {
            return Ok(Action::await_change());
        }
        pass.inform("Normal", "");
        pass.warn("Holds", "");
        match passes.fetch_add(1, Relaxed) {
            0 => pass.warn("Ended", ""),
            _ => return Ok(Action::await_change()),
        }
        Ok(Action::requeue(Duration::ZERO))
    });
    let repeating = cluster.task.warnings.repeat(Duration::from_secs(1));
    let events = cluster.run_until_event(async { tokio::join!(work, repeating) }, "Holds", 3).await;
    let written = |reason| events.iter().filter(|event| event["reason"] == reason).count();
    assert_eq!((written("Normal"), written("Ended"), passes.load(Relaxed)), (1, 1, 2));
}

#[derive(Clone, Debug, serde::Deserialize)]
struct Measured {
    size: Option<u32>,
}

fn one_malformed(method: &Method, path: &str, body: &Value) -> (u16, Value) {
    let (code, mut answer) = three_widgets(method, path, body);
    if let Some(second) = answer.pointer_mut("/items/1") {
        second["size"] = "large".into();
    }
    (code, answer)
}

#[tokio::test]
async fn a_malformed_object_is_reported_and_the_others_get_their_passes() {
    let cluster = Cluster::answering(one_malformed);
    let work = Controller::<Measured>::new(&cluster.task, &cluster.objects("Widget")).run(|widget, pass| async move {
        pass.inform("Passed", format!("{:?}", widget.size));
        Ok(Action::await_change())
    });
    let events = cluster.run_until_event(work, "Passed", 2).await;
    let mut said: Vec<_> = events.iter().map(|it| format!("{} {}", it["reason"], it["regarding"]["name"])).collect();
    said.sort();
    assert_eq!(said, [r#""Malformed" "y""#, r#""Passed" "x""#, r#""Passed" "z""#]);

    let widgets = cluster.objects::<Measured>("Widget");
    let listing = widgets.list_readable("a", "").await.unwrap();
    assert_eq!((listing.objects.len(), listing.malformed.len()), (2, 1));
    let error = widgets.list("a", "").await.unwrap_err();
    assert_eq!(error.to_string(), "cannot read a Widget: a/y is malformed at size");
}

#[tokio::test]
async fn only_the_named_namespaces_are_watched_and_a_forbidden_one_holds_up_no_other() {
    let cluster = Cluster::answering(|method, path, body| match path.split('/').nth(5) {
        Some("a") => three_widgets(method, path, body),
        Some("empty") => (200, json!({"metadata": {"resourceVersion": "7"}, "items": []})),
        _ => failure(403, "forbidden"),
    });
    let widgets = cluster.widgets().in_namespaces(&["a", "empty", "forbidden"].map(str::to_owned));
    let work = Controller::new(&cluster.task, &widgets).run(|_, _| async { Ok(Action::await_change()) });
    cluster.run_until(work, &[r#"reconciles_total{reconciler="test",outcome="success"} 3"#]).await;
}

#[tokio::test]
async fn a_pass_that_panics_hangs_or_fails_is_retried_until_it_succeeds() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    let seen = &Mutex::new(std::collections::HashSet::new());
    let controller = Controller::new(&cluster.task, &cluster.widgets()).limits(1, Duration::from_millis(50));
    let work = controller.run(|widget, _| async move {
        let first = seen.lock().insert(widget.name().to_owned());
        match widget.name() {
            "x" if first => panic!("a bug"),
            "y" if first => pending().await,
            "z" if first => anyhow::bail!("an error"),
            _ => Ok(Action::await_change()),
        }
    });
    let samples = [
        r#"reconciles_total{reconciler="test",outcome="error"} 3"#,
        r#"reconciles_total{reconciler="test",outcome="success"} 3"#,
        r#"reconciler_failing_objects{reconciler="test"} 0"#,
    ];
    cluster.run_until(work, &samples).await;
}

#[tokio::test]
async fn passes_are_bounded_and_all_end_with_their_controller() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    let running = &cluster.task.metric::<Gauge>("running", "");
    let work = Controller::new(&cluster.task, &cluster.widgets()).limits(2, DEADLINE).run(|_, pass| async move {
        pass.count(running.clone());
        pending().await
    });
    cluster.run_until(work, &["running 2"]).await;
    assert_eq!(running.get(), 0);
}

#[tokio::test]
async fn a_reconciler_that_panics_starts_over_with_the_same_metrics() {
    let reconciler = Reconciler::new("test", false, Arc::new(AtomicU32::new(0)), |task, runs| async move {
        task.metric::<Gauge>("runs", "").inc();
        assert!(runs.fetch_add(1, Relaxed) > 0, "a bug");
        pending().await
    });
    let cluster = Cluster::new(&reconciler, DEADLINE);
    let samples = ["runs 2", r#"reconciler_errors_total{reconciler="test"} 1"#];
    cluster.run_until(cluster.task.clone().supervise(reconciler), &samples).await;
}

#[tokio::test]
async fn an_api_that_is_down_is_neither_missing_nor_empty() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    let error = cluster.task.optional::<Widget>(WIDGET).await.err().unwrap();
    assert_eq!(error.to_string(), "cannot discover the installed APIs: service unavailable");

    let mut controller = Controller::new(&cluster.task, &cluster.widgets());
    let gadgets = ApiResource { plural: "gadgets".to_owned(), ..cluster.widgets().resource };
    controller.watch::<Widget>(&cluster.task.objects(gadgets), |_| Vec::new());
    let cache = controller.cache();
    let work = controller.run(|_, _| async { Ok(Action::await_change()) });
    cluster.run_until(work, &[r#"reconciler_errors_total{reconciler="test"} 2"#]).await;
    assert_eq!(cache.all().len(), 3);
    assert!(!cluster.metrics.encode().unwrap().contains("outcome="));
}

#[tokio::test]
async fn a_list_that_keeps_failing_is_retried_ever_more_slowly() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    let started = Instant::now();
    let controller = Controller::<Widget>::new(&cluster.task, &cluster.objects("Gadget"));
    let work = controller.run(|_, _| async { Ok(Action::await_change()) });
    cluster.run_until(work, &[r#"reconciler_errors_total{reconciler="test"} 4"#]).await;
    assert!(started.elapsed() >= Duration::from_millis(800 + 1600 + 3200), "{:?}", started.elapsed());
}

#[tokio::test]
async fn a_tenure_that_ends_between_reading_and_replacing_stops_the_write() {
    let tenure = Duration::from_millis(200);
    let slow = move |method: &Method, path: &str, body: &Value| {
        std::thread::sleep(tenure);
        three_widgets(method, path, body)
    };
    let cluster = Cluster::with(&idle(false), tenure, Arc::new(slow));
    let replaced = cluster.widgets().replace(&serde_json::from_value(widget("x")).unwrap(), |_| {}).await;
    assert_eq!(replaced.unwrap_err().message, "this replica no longer leads");
    assert_eq!(*cluster.writes.lock(), [] as [Value; 0]);
}

#[tokio::test]
async fn every_change_names_the_object_as_it_was_read() {
    let cluster = Cluster::new(&idle(false), DEADLINE);
    assert_eq!(cluster.write_everything().await, [true; 7]);
    let read = json!({"uid": "uid-x", "resourceVersion": "7"});
    let expected = [
        json!({"metadata": read, "spec": {"size": null}}),
        json!({"metadata": read, "status": {"ready": true}}),
        json!({"metadata": {"uid": "uid-x", "resourceVersion": "7", "finalizers": ["held"]}}),
        json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"namespace": "a", "name": "new"}}),
        json!({"metadata": widget("x")["metadata"], "size": null}),
        json!({"preconditions": read, "dryRun": ["All"]}),
        json!({"preconditions": read}),
    ];
    assert_eq!(*cluster.writes.lock(), expected);
}

#[tokio::test]
async fn nothing_is_written_in_a_dry_run_or_after_the_tenure() {
    for (dry_run, tenure, succeeds) in [(true, DEADLINE, true), (false, Duration::ZERO, false)] {
        let cluster = Cluster::new(&idle(dry_run), tenure);
        assert_eq!(cluster.write_everything().await, [succeeds; 7]);
        assert_eq!(*cluster.writes.lock(), [] as [Value; 0]);
    }
}
