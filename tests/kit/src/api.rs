//! The API server as its administrator, through the node's `kubectl proxy`.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::pod::Template;
use crate::{command, node, run, until, until_true};

pub const PROXY: &str = "http://127.0.0.1:8001";

/// For plain HTTP inside the node. No status counts as an error.
pub static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .build()
        .into()
});

/// The status, or 0 for no answer, and the body.
pub fn http(method: &str, url: &str, header: (&str, &str), body: Option<&Value>) -> (u16, String) {
    let request = ureq::http::Request::builder()
        .method(method)
        .uri(url)
        .header(header.0, header.1);
    match AGENT.run(
        request
            .body(body.map(Value::to_string).unwrap_or_default())
            .unwrap(),
    ) {
        Ok(mut response) => (
            response.status().as_u16(),
            response
                .body_mut()
                .with_config()
                .limit(1 << 30)
                .read_to_string()
                .unwrap_or_default(),
        ),
        Err(error) => (0, error.to_string()),
    }
}

pub fn call(method: &str, path: &str, body: Option<&Value>) -> (u16, String) {
    let kind = if method == "PATCH" {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    http(
        method,
        &format!("{PROXY}{path}"),
        ("content-type", kind),
        body,
    )
}

pub fn get(path: &str) -> Option<Value> {
    let (status, body) = call("GET", path, None);
    serde_json::from_str(&body).ok().filter(|_| status == 200)
}

pub fn items(path: &str) -> Vec<Value> {
    get(path)
        .and_then(|mut list| serde_json::from_value(list["items"].take()).ok())
        .unwrap_or_default()
}

#[track_caller]
pub fn send(method: &str, path: &str, body: &Value) -> Value {
    let (status, answer) = call(method, path, Some(body));
    assert!(
        (200..300).contains(&status),
        "{method} {path}: {status} {answer}"
    );
    serde_json::from_str(&answer).unwrap()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Lets a user or a group do something in the whole cluster.
pub fn allow(name: &str, (kind, subject): (&str, &str), rule: &Value) {
    let base = "/apis/rbac.authorization.k8s.io/v1";
    call(
        "POST",
        &format!("{base}/clusterroles"),
        Some(&json!({"metadata": {"name": name}, "rules": [rule]})),
    );
    let binding = json!({"metadata": {"name": name}, "subjects": [{"kind": kind, "name": subject}], "roleRef": {"kind": "ClusterRole", "name": name}});
    call(
        "POST",
        &format!("{base}/clusterrolebindings"),
        Some(&binding),
    );
}

/// The audit log's entries for calls with Bookend's user agent.
pub fn calls_by_bookend() -> Vec<Value> {
    let log = std::fs::read_to_string(format!("{}/audit.log", node::FOLDER)).unwrap();
    log.lines()
        .filter(|line| line.contains("\"userAgent\":\"bookend/"))
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// Those that are writes, other than TokenRequests. There should never be any.
pub fn writes_by_bookend() -> Vec<Value> {
    let harmless = |call: &Value| match text(&call["verb"]) {
        "create" => {
            call["objectRef"]["resource"] == "serviceaccounts"
                && call["objectRef"]["subresource"] == "token"
        }
        verb => ["get", "list", "watch"].contains(&verb),
    };
    calls_by_bookend()
        .into_iter()
        .filter(|call| !harmless(call))
        .collect()
}

/// A namespace of one test's own. Dropping it removes its workloads.
pub struct Namespace(pub String);

impl Namespace {
    pub fn new(name: &str) -> Self {
        call(
            "POST",
            "/api/v1/namespaces",
            Some(&json!({"metadata": {"name": name}})),
        );
        let this = Self(name.into());
        until("the default ServiceAccount", || {
            get(&this.path("serviceaccounts/default"))
        });
        until("the root certificate", || {
            get(&this.path("configmaps/kube-root-ca.crt"))
        });
        this
    }

    pub fn path(&self, resource: &str) -> String {
        let group = match resource.split(['/', '?']).next() {
            Some("jobs") => "apis/batch/v1",
            Some("deployments" | "daemonsets" | "replicasets") => "apis/apps/v1",
            _ => "api/v1",
        };
        format!("/{group}/namespaces/{}/{resource}", self.0)
    }

    #[track_caller]
    pub fn create(&self, resource: &str, object: &Value) -> Value {
        send("POST", &self.path(resource), object)
    }

    pub fn delete(&self, resource: &str, grace: Option<u32>) {
        call(
            "DELETE",
            &self.path(resource),
            Some(&json!({"gracePeriodSeconds": grace, "propagationPolicy": "Background"})),
        );
    }

    /// Deletes its Jobs and pods, and waits until the pods have gone.
    pub fn clear(&self) {
        self.delete("jobs", None);
        self.delete("pods", Some(1));
        until_true("the pods to go", || items(&self.path("pods")).is_empty());
    }

    pub fn account(&self, name: &str, annotations: &[(&str, &str)]) {
        let annotations: Value = annotations.iter().copied().collect();
        self.create(
            "serviceaccounts",
            &json!({"metadata": {"name": name, "annotations": annotations}}),
        );
    }

    #[track_caller]
    pub fn pod(&self, name: &str, template: &Template) -> Pod {
        let mut object = template.0.clone();
        object["metadata"]["name"] = name.into();
        Pod::of(&self.create("pods", &object))
    }

    pub fn job_object(name: &str, template: &Template) -> Value {
        let retries = if template.0["spec"]["restartPolicy"] == "Never" {
            0
        } else {
            6
        };
        json!({"metadata": {"name": name}, "spec": {"backoffLimit": retries, "template": template.0}})
    }

    #[track_caller]
    pub fn job(&self, name: &str, template: &Template) -> Pod {
        self.create("jobs", &Self::job_object(name, template));
        self.labelled(&format!("job-name={name}"))
    }

    /// The first pod with this label, once there is one.
    pub fn labelled(&self, selector: &str) -> Pod {
        until(selector, || {
            items(&self.path(&format!("pods?labelSelector={selector}")))
                .first()
                .map(Pod::of)
        })
    }

    /// Waits for the Job's end, and gives `Complete` or `Failed`.
    #[track_caller]
    pub fn outcome(&self, job: &str) -> String {
        until(&format!("the Job {}/{job} to end", self.0), || {
            job_outcome(&get(&self.path(&format!("jobs/{job}")))?)
        })
    }
}

pub fn job_outcome(job: &Value) -> Option<String> {
    let kinds = job["status"]["conditions"]
        .as_array()?
        .iter()
        .map(|condition| text(&condition["type"]));
    kinds
        .into_iter()
        .find(|kind| ["Complete", "Failed"].contains(kind))
        .map(String::from)
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let report = run(&mut command(
                &format!("kubectl -n {} get pods,events", self.0),
                &[],
            ))
            .unwrap_or_default();
            eprintln!(
                "{}",
                report
                    .lines()
                    .filter(|line| !line.contains(" Normal "))
                    .map(|line| line.chars().take(400).collect::<String>())
                    .take(20)
                    .collect::<Vec<_>>()
                    .join("\n")
            );
        }
        ["jobs", "deployments", "replicasets"]
            .iter()
            .for_each(|kind| self.delete(kind, None));
        self.delete("pods", Some(1));
    }
}

pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Pod {
    pub fn of(object: &Value) -> Self {
        let field = |name: &str| text(&object["metadata"][name]).to_owned();
        Self {
            namespace: field("namespace"),
            name: field("name"),
            uid: field("uid"),
        }
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    pub fn get(&self) -> Value {
        get(&self.path()).unwrap_or_default()
    }

    /// The name of the node that it is bound to.
    pub fn node(&self) -> String {
        text(&self.get()["spec"]["nodeName"]).into()
    }

    pub fn status(&self, container: &str) -> Value {
        container_status(&self.get(), container)
    }

    /// Waits for the container to be `waiting`, `running` or `terminated`, and gives that state. A pod's status can lag
    /// seconds behind its events.
    #[track_caller]
    pub fn reaches(&self, container: &str, state: &str) -> Value {
        let what = format!("{}/{} {container} to be {state}", self.namespace, self.name);
        until(&what, || {
            self.status(container)["state"].get(state).cloned()
        })
    }

    /// Waits for the pod's end, and gives its phase.
    #[track_caller]
    pub fn end(&self) -> String {
        let phase = || {
            Some(text(&self.get()["status"]["phase"]).to_owned())
                .filter(|phase| phase == "Succeeded" || phase == "Failed")
        };
        until(&format!("{}/{} to end", self.namespace, self.name), phase)
    }

    /// Waits for the pod to succeed, and gives the container's log.
    #[track_caller]
    pub fn output(&self, container: &str) -> String {
        assert_eq!(
            self.end(),
            "Succeeded",
            "{}: {}",
            self.name,
            self.log(container)
        );
        self.log(container)
    }

    /// What the container's program has logged. Bookend's lines on a hold depend on how busy the machine is.
    #[track_caller]
    pub fn log(&self, container: &str) -> String {
        let log = self.whole_log(container);
        let is_on_hold = |line: &str| {
            line.starts_with("bookend: this container's program is held")
                || line.starts_with("bookend: the wait for the sidecars")
        };
        log.split_inclusive('\n')
            .filter(|line| !is_on_hold(line))
            .collect()
    }

    /// Waits until kubelet serves the container's log, which may be a while after the container has started.
    #[track_caller]
    pub fn whole_log(&self, container: &str) -> String {
        until(
            &format!("the log of {}/{} {container}", self.namespace, self.name),
            || {
                let (status, body) = call(
                    "GET",
                    &format!("{}/log?container={container}", self.path()),
                    None,
                );
                (status == 200).then_some(body)
            },
        )
    }

    /// Waits for a test sidecar to be up, and asserts that no signal or request has reached it.
    #[track_caller]
    pub fn assert_undisturbed(&self, container: &str) {
        self.logs(container, "ready\n");
        assert_eq!(
            self.log(container),
            "ready\n",
            "{}/{} {container}",
            self.namespace,
            self.name
        );
    }

    #[track_caller]
    pub fn logs(&self, container: &str, text: &str) {
        until_true(
            &format!("{}/{} to log {text:?}", self.namespace, self.name),
            || self.log(container).contains(text),
        );
    }

    pub fn events(&self) -> Vec<String> {
        let path = format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={}",
            self.namespace, self.uid
        );
        items(&path)
            .iter()
            .map(|event| text(&event["message"]).to_owned())
            .collect()
    }

    /// Waits for an event with this text, and gives the whole of it.
    #[track_caller]
    pub fn event(&self, text: &str) -> String {
        until(
            &format!(
                "{}/{} to have the event {text:?}",
                self.namespace, self.name
            ),
            || self.events().into_iter().find(|e| e.contains(text)),
        )
    }

    #[track_caller]
    pub fn exec(&self, container: &str, script: &str) -> String {
        run(&mut command(
            &format!(
                "kubectl -n {} exec {} -c {container} -- sh -c",
                self.namespace, self.name
            ),
            &[&script],
        ))
        .unwrap()
    }

    /// The id by which containerd knows the container's latest run.
    pub fn container_id(&self, container: &str) -> String {
        text(&self.status(container)["containerID"]).replace("containerd://", "")
    }

    /// The node's pid of a running container's first process.
    pub fn pid(&self, container: &str) -> i32 {
        self.reaches(container, "running");
        let id = self.container_id(container);
        std::fs::read_to_string(format!(
            "/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid"
        ))
        .unwrap()
        .parse()
        .unwrap()
    }

    /// Ends the container's first process with SIGTERM. An exec of `kill` could itself be killed as the container ends.
    pub fn terminate(&self, container: &str) {
        let pid = nix::unistd::Pid::from_raw(self.pid(container));
        // The kernel drops the signal for a first process that has not set its handler yet.
        until_true("the container's process to end", || {
            nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGTERM).is_err()
        });
    }

    /// Runs `work` in the pod's network namespace.
    pub fn in_network<T: Send>(&self, container: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace =
            std::fs::File::open(format!("/proc/{}/ns/net", self.pid(container))).unwrap();
        let inside =
            || nix::sched::setns(&namespace, nix::sched::CloneFlags::CLONE_NEWNET).map(|()| work());
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap().unwrap())
    }

    /// Bookend's folder for this pod.
    pub fn folder(&self) -> std::path::PathBuf {
        format!("/run/bookend/v1/{}", self.uid).into()
    }
}

pub fn container_status(pod: &Value, container: &str) -> Value {
    let lists = [
        "initContainerStatuses",
        "containerStatuses",
        "ephemeralContainerStatuses",
    ]
    .map(|key| pod["status"][key].as_array());
    lists
        .into_iter()
        .flatten()
        .flatten()
        .find(|status| status["name"] == container)
        .cloned()
        .unwrap_or_default()
}
