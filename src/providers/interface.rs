//! What a provider is.

#[cfg(node)]
use {
    super::Services, super::keep::Assignment, super::wall::worker::WorkerTask,
    crate::host::store::Folder, crate::model::rehearsal::Rehearsal, std::convert::Infallible,
};

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::Trigger;
use super::mistake::Mistake;
use super::plan::{Grant, Plan};
use crate::model::config::{Config, Namespaces};
use crate::model::limits;
use crate::model::object::{Contents, ObjectName, Objects};
use crate::model::pod::{self, Pod, ServiceAccount};

/// A source of identity or secrets, with its part of the configuration. It has a trait for each of its callers.
pub(crate) trait Provider: Planner + Keeper + Explainer + Prerequisites {}

impl<T: Planner + Keeper + Explainer + Prerequisites> Provider for T {}

/// Which containers need it. This is all that the gate knows of a provider.
pub(crate) trait Selector: Send + Sync {
    /// For the log, `status` and metrics. It also names the provider's record in the state folder.
    fn name(&self) -> &str;

    fn scope(&self) -> Scope;

    /// Whether it is shown and run. One that is off by default is left out until it is switched on.
    fn is_listed(&self) -> bool {
        true
    }

    /// How to tell, from what the runtime knows, that a container needs this provider.
    fn trigger(&self) -> Trigger;
}

/// What a pod gets. It is a pure function of the pod, its ServiceAccount and the configuration.
pub(crate) trait Planner: Selector {
    /// The section of the configuration that has its `namespaces`.
    fn section(&self) -> &str {
        self.name()
    }

    /// Why the pod gets nothing, whatever its ServiceAccount says.
    fn passes_over(&self, pod: &Pod) -> Option<String>;

    /// Whether `plan` looks at the ServiceAccount. If it does, the pod waits for that to be read.
    fn needs_account(&self, pod: &Pod) -> bool;

    /// An error refuses the pod, and is shown in its events.
    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake>;

    /// What the pod's manifest needs before the grant can be carried out. It has to be quick.
    fn changes(&self, _pod: &Pod, _grant: &Grant) -> Vec<Change> {
        Vec::new()
    }

    /// Takes out of the pod what its webhook has put in, and says whether there was any.
    fn set_aside_webhook(&self, _pod: &mut Pod) -> bool {
        false
    }
}

/// How the daemon carries out a plan. The defaults keep one token file fresh.
pub(crate) trait Keeper: Selector {
    /// Makes the grant's files, keeps them fresh, and reports progress. It is dropped at the pod's end.
    #[cfg(node)]
    fn keep<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Infallible> {
        Box::pin(work.keep_token(self.name()))
    }

    /// Runs in the worker, and does what `keep` has delegated. All that reads what a tenant or a server sends belongs here.
    #[cfg(node)]
    fn work<'a>(&'a self, _task: WorkerTask<'a>) -> BoxFuture<'a, Result<Infallible>> {
        Box::pin(async { anyhow::bail!("{} has no work for the worker", self.name()) })
    }

    /// Tries what `keep` would do, for a pod that is only observed. It changes nothing in the pod's folder or in a store.
    #[cfg(node)]
    fn rehearse<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Rehearsal> {
        Box::pin(work.rehearse_token())
    }

    /// Runs in the worker, and does what `rehearse` has delegated. An error is a rehearsal that has failed.
    #[cfg(node)]
    fn work_at_rehearsal<'a>(&'a self, _task: WorkerTask<'a>) -> BoxFuture<'a, Result<Rehearsal>> {
        Box::pin(async { anyhow::bail!("{} has no rehearsal for the worker", self.name()) })
    }

    /// Whether the keeper sets something up in the pod's sandbox, which every container has to wait for.
    fn sets_up_sandbox(&self, _grant: &Grant) -> bool {
        false
    }

    /// Undoes what the keeper did outside the pod's folder, when the pod has ended. The folder is
    /// then removed. After an error this is called again.
    #[cfg(node)]
    fn clear<'a>(
        &'a self,
        _services: &'a Services,
        _folder: &'a Folder,
        _pod_name: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }
}

/// What `explain` and `check` say besides the plan.
pub(crate) trait Explainer {
    /// The labels and annotations that it reads, so that `explain` can point out a misspelt one.
    fn keys(&self) -> Keys;

    /// The pods by which `self-test` tries it. One that needs an account or a server of the user's has none.
    fn samples(&self) -> Vec<Sample> {
        Vec::new()
    }

    /// What a grant holds besides its variables, its mounts and its token.
    fn describe(&self, _grant: &Grant) -> Description {
        Description::default()
    }

    /// Looks for faults that would keep the pod waiting, and that cost too much for `plan` to look for.
    fn review(&self, _pod: &Pod, _grant: &Grant, _objects: &Objects) -> Review {
        Review::default()
    }

    /// What a pod that its webhook serves has to add, to ask Bookend for the same. See `Change::lines`.
    fn lines_to_ask(&self, _pod: &Pod) -> Option<String> {
        None
    }

    /// Marks on the pod that do not do what their author probably meant.
    fn warnings(&self, _pod: &Pod) -> Vec<String> {
        Vec::new()
    }

    /// What is wrong with a pod that has no grant, though it needs one.
    fn faults(&self, _pod: &Pod) -> Vec<Change> {
        Vec::new()
    }

    /// The variables that its SDKs need, and that each container has to get from somewhere. Without the cluster's own
    /// configuration, those that may come from there are left out.
    fn needed_variables(&self, _has_config: bool) -> &'static [&'static str] {
        &[]
    }

    /// What its webhook does to this Secret or ConfigMap, and a node cannot.
    fn object_warning(&self, _name: &ObjectName, _contents: &Contents) -> Option<String> {
        None
    }

    /// Why the pod would not get from these objects what its webhook puts in them.
    fn object_faults(&self, _pod: &Pod, _objects: &Objects) -> Vec<Mistake> {
        Vec::new()
    }

    /// Switches it on in `config`, if it is off by default.
    fn assume_on(&self, _pod: &Pod, _account: &ServiceAccount, _config: &mut Config) {}
}

/// What has to work outside the node, which `doctor` checks.
pub(crate) trait Prerequisites {
    /// The audience of the tokens that it asks for, unless a ServiceAccount names another.
    fn audience(&self) -> Option<&str> {
        None
    }

    /// What `doctor` should check besides the audience.
    #[cfg(node)]
    fn check<'a>(&'a self, _services: &'a Services) -> Option<Check<'a>> {
        None
    }
}

/// Where a provider serves pods.
pub(crate) enum Scope {
    /// Nowhere, for this reason.
    Off(String),
    Namespaces(Namespaces),
}

/// Keys of labels and annotations, in which `*` stands for anything.
#[derive(Default)]
pub(crate) struct Keys {
    pub pod_labels: Vec<String>,
    pub pod_annotations: Vec<String>,
    pub account_annotations: Vec<String>,
    /// The starts of keys that are all this provider's, so that any other such key is a mistake.
    pub own_prefixes: &'static [&'static str],
    /// Variables that it injects under some configurations only.
    pub optional_variables: &'static [&'static str],
}

#[derive(Default)]
pub(crate) struct Description {
    /// As containers see them.
    pub files: Vec<String>,
    /// An address that the keeper answers at, inside the pod.
    pub endpoint: Option<String>,
    /// The audiences of tokens that the keeper uses itself, and that the pod never sees.
    pub login_audiences: Vec<String>,
    /// The secret store that has to let the pod in, from its node.
    pub store: Option<&'static str>,
}

/// Something to add to a manifest, or to take out of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Change {
    /// A few words that many pods' changes share.
    pub cause: &'static str,
    pub why: String,
    /// YAML on one line, from the pod's top.
    pub lines: Option<String>,
}

impl Change {
    /// For a reference in a pod that does not ask, by `annotation`, to have those replaced.
    pub(super) fn for_reference(
        container: &str,
        variable: &str,
        store: &str,
        annotation: &str,
    ) -> Self {
        Self {
            cause: "a reference that would stay in place of its secret",
            why: format!("{container} would start with a reference to {store} as its {variable}"),
            lines: Some(format!(
                "metadata: {{annotations: {{{annotation}: \"true\"}}}}"
            )),
        }
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.lines {
            Some(lines) => write!(f, "{}; add to the pod's template: {lines}", self.why),
            None => f.write_str(&self.why),
        }
    }
}

#[derive(Default)]
pub(crate) struct Review {
    pub faults: Vec<Mistake>,
    /// The objects that it would have had to see.
    pub unread: Vec<ObjectName>,
    /// Files that only the objects show, as containers see them.
    pub files: Vec<String>,
}

pub(crate) struct Check<'a> {
    pub title: &'static str,
    /// What was found, or what is wrong and how to put it right.
    pub result: BoxFuture<'a, Result<String>>,
}

/// The rules that hold for every provider.
impl dyn Provider + '_ {
    pub(crate) fn is_on(&self) -> bool {
        matches!(self.scope(), Scope::Namespaces(_))
    }

    /// Bookend's own label asks only for what the ServiceAccount names, so it does not count.
    pub(crate) fn is_asked_by(&self, pod: &Pod) -> bool {
        let mut trigger = self.trigger();
        trigger.labels.retain(|label| label != pod::OPT_IN);
        trigger.is_asked_by(&pod.metadata.labels, &pod.metadata.annotations)
    }

    /// The plan, unless it depends on the ServiceAccount.
    pub(crate) fn plan_without_account(&self, pod: &Pod) -> Option<Plan> {
        if let Some(why) = self.why_nothing(pod) {
            return Some(Plan::Nothing(why));
        }
        let can_do_without = !self.needs_account(pod);
        can_do_without.then(|| self.plan_within_limits(pod, &ServiceAccount::default()))
    }

    pub(crate) fn plan_for(&self, pod: &Pod, account: &ServiceAccount) -> Plan {
        match self.why_nothing(pod) {
            Some(why) => Plan::Nothing(why),
            None => self.plan_within_limits(pod, account),
        }
    }

    /// Why the configuration leaves the pod out.
    pub(crate) fn why_left_out(&self, pod: &Pod) -> Option<String> {
        let namespace = &pod.metadata.namespace;
        match self.scope() {
            Scope::Off(why) => Some(why),
            Scope::Namespaces(served) if served.has(namespace) => None,
            Scope::Namespaces(_) => Some(format!(
                "{}.namespaces leaves out {namespace}",
                self.section()
            )),
        }
    }

    fn why_nothing(&self, pod: &Pod) -> Option<String> {
        if pod::is_on(&pod.metadata.labels, pod::OWN_POD) {
            return Some("this is Bookend's own pod".into());
        }
        self.why_left_out(pod).or_else(|| self.passes_over(pod))
    }

    fn plan_within_limits(&self, pod: &Pod, account: &ServiceAccount) -> Plan {
        let limit = limits::CONTAINERS;
        match self.plan(pod, account) {
            Ok(Plan::Grant(_)) if pod.all_containers().count() > limit => {
                Plan::Refuse(format!("the pod has more than {limit} containers, the limit").into())
            }
            Ok(plan) => plan,
            Err(why) => Plan::Refuse(why),
        }
    }
}

/// What a pod needs to get a provider's token, besides the label `bookend.dev/identity`.
#[derive(Clone, Default)]
pub(crate) struct Sample {
    pub title: &'static str,
    pub labels: pod::Pairs,
    pub annotations: pod::Pairs,
    pub account_annotations: pod::Pairs,
    /// It has to name a file with the token.
    pub token_variable: &'static str,
    /// An operator who does not want this feature leaves the daemon without it.
    pub capability: Option<&'static str>,
}
