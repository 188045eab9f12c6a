//! A cluster of several nodes, and work that runs on it throughout a test.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::thread::JoinHandle;

use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::node::member::Member;
use testkit::pod::{Template, shell, sidecar};
use testkit::server::{Response, serve};
use testkit::{in_parallel, must, node, pause, until, until_true, vault};

use crate::team;

/// The label of the nodes that the load runs on.
const POOL: (&str, &str) = ("pool", "steady");
const WITNESS: &str = "192.0.2.1:7099";
const JOBS_AT_ONCE: usize = 3;
const REPLICAS: usize = 3;

/// What each container has found, as `/served/POD` or `/bare/POD`. It outlasts the pod and its node.
static TESTIMONY: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A container that tells the test whether these variables name files, and then runs `script`.
pub fn witnessed(variables: &[&str], script: &str) -> Value {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| {
        serve(WITNESS, false, |request| {
            TESTIMONY.lock().unwrap().insert(request.path.clone());
            Response::new(200, "")
        });
    });
    let tests = variables
        .iter()
        .map(|variable| format!(r#"test -s "${variable}" || found=bare; "#));
    let tests = String::from_iter(tests);
    let tell =
        format!("until wget -qO /dev/null http://{WITNESS}/$found/$HOSTNAME; do sleep 1; done");
    shell("main", &format!("found=served; {tests}{tell}; {script}"))
}

/// The pods that have found themselves `served` or `bare`, and whose names begin so.
pub fn found(state: &str, prefix: &str) -> Vec<String> {
    let prefix = format!("/{state}/{prefix}");
    let testimony = TESTIMONY.lock().unwrap();
    let matching = testimony.iter().filter(|path| path.starts_with(&prefix));
    matching.cloned().collect()
}

pub const AZURE: &str = "AZURE_FEDERATED_TOKEN_FILE";
pub const AWS: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";

pub fn on(node: &str, template: Template) -> Template {
    template.spec(json!({"nodeSelector": {"kubernetes.io/hostname": node}}))
}

/// Nodes that have joined, with Bookend's image. `prepare` runs on each before its kubelet does.
pub fn add_nodes(count: usize, prepare: impl Fn(&Member) + Sync) -> Vec<Member> {
    in_parallel(count, 0..count, |_| {
        let member = Member::boot();
        member.import("bookend.tar");
        prepare(&member);
        member.join(&format!("--node-labels={}={}", POOL.0, POOL.1));
        member
    })
}

/// A stream of Jobs and a Deployment, each with both clouds' identities and a secret from Vault.
pub struct Load {
    jobs: Namespace,
    pub servers: Namespace,
    is_over: Arc<AtomicBool>,
    stream: Option<JoinHandle<()>>,
}

fn of_load(containers: Vec<Value>) -> Template {
    Template::new(containers)
        .azure()
        .account("app")
        .spec(json!({"nodeSelector": {POOL.0: POOL.1}}))
}

fn deployment(name: &str) -> Value {
    let lease = format!(
        r#"{{{{ with secret "{}-long" }}}}{{{{ .LeaseID }}}}{{{{ end }}}}"#,
        vault::database()
    );
    let labels = json!({"matchLabels": {"app": name}});
    let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": labels});
    let server = of_load(vec![witnessed(&[AZURE, AWS], "exec /sidecar")])
        .label("app", name)
        .vault(&[("agent-inject-template-lease", &lease)])
        .spec(json!({"restartPolicy": "Always", "topologySpreadConstraints": [spread]}));
    json!({"metadata": {"name": name}, "spec": {"replicas": REPLICAS, "selector": labels, "template": server.0}})
}

fn stream_jobs(namespace: &str, is_over: &AtomicBool) {
    let path = format!("/apis/batch/v1/namespaces/{namespace}/jobs");
    let main = witnessed(&[AZURE, AWS], "test -s /vault/secrets/password; sleep 1");
    let job = of_load(vec![sidecar("azwi-proxy", "--on exit:2"), main]);
    let job = job.vault(&[vault::PASSWORD_FILE]);
    let mut number = 0;
    while !is_over.load(Ordering::Relaxed) {
        let jobs = api::items(&path);
        let unfinished = jobs.iter().filter(|job| api::job_outcome(job).is_none());
        if unfinished.count() < JOBS_AT_ONCE {
            let mut object = Namespace::job_object(&format!("{namespace}-{number}"), &job);
            // A pod can be lost with its node.
            object["spec"]["backoffLimit"] = 6.into();
            api::send("POST", &path, &object);
            number += 1;
        }
        pause(4.0);
    }
}

impl Load {
    /// Each of its pods has a name that begins with `name`.
    pub fn start(name: &str) -> Self {
        must(&format!(
            "kubectl label --overwrite node {} {}={}",
            node::NAME,
            POOL.0,
            POOL.1
        ));
        let jobs = team(name);
        let servers = team(&format!("{name}-servers"));
        servers.create("deployments", &deployment(&servers.0));
        let is_over = Arc::new(AtomicBool::new(false));
        let stream = std::thread::spawn({
            let name = name.to_owned();
            let is_over = is_over.clone();
            move || stream_jobs(&name, &is_over)
        });
        let load = Self {
            jobs,
            servers,
            is_over,
            stream: Some(stream),
        };
        load.replicas();
        load
    }

    /// Waits until the Deployment has all of its pods running, and no others.
    pub fn replicas(&self) -> Vec<Pod> {
        until("the Deployment's pods", || {
            let pods = api::items(&self.servers.path("pods"));
            let is_up = |pod: &Value| {
                api::container_status(pod, "main")["ready"] == true
                    && pod["metadata"]["deletionTimestamp"].is_null()
            };
            (pods.len() == REPLICAS && pods.iter().all(is_up))
                .then(|| pods.iter().map(Pod::of).collect())
        })
    }

    /// The Jobs' pods that have failed.
    pub fn failed_pods(&self) -> usize {
        let jobs = api::items(&self.jobs.path("jobs"));
        let failures = jobs
            .iter()
            .filter_map(|job| job["status"]["failed"].as_u64());
        failures.sum::<u64>() as usize
    }

    pub fn wait_for_more_jobs(&self) {
        let served = || found("served", &self.jobs.0).len();
        let before = served();
        until_true("more Jobs to run", || served() > before + JOBS_AT_ONCE);
    }

    /// The Deployment's pod on this node, once all of its pods are running.
    pub fn server_on(&self, node: &str) -> Option<Pod> {
        self.replicas().into_iter().find(|pod| pod.node() == node)
    }

    /// The pods that have started without their identity.
    pub fn bare(&self) -> Vec<String> {
        found("bare", &self.jobs.0)
    }

    /// Starts no more Jobs, and asserts that each one completes. Gives their number.
    pub fn complete_jobs(&mut self) -> usize {
        self.is_over.store(true, Ordering::Relaxed);
        self.stream.take().unwrap().join().unwrap();
        let jobs = api::items(&self.jobs.path("jobs"));
        for job in &jobs {
            let name = text(&job["metadata"]["name"]);
            assert_eq!(self.jobs.outcome(name), "Complete", "{name}");
        }
        jobs.len()
    }

    /// Asserts that each Job has completed and that no container was bare. Gives the number of pods that failed.
    pub fn finish(mut self) -> usize {
        let jobs = self.complete_jobs();
        self.replicas();
        assert_eq!(self.bare(), [""; 0]);
        assert!(found("served", &self.jobs.0).len() > jobs);
        let failed = self.failed_pods();
        println!("{jobs} Jobs completed, of whose pods {failed} failed and none was bare");
        failed
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}
