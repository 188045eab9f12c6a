//! What would happen to a set of manifests, and why. It calls the same pure functions as the daemon.

mod argo;
mod cores;
pub(crate) mod endings;
pub(crate) mod evidence;
mod findings;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod keep_alive;
pub(crate) mod manifests;
mod mistakes;
mod outside;
pub(crate) mod report;
pub(crate) mod shapes;
pub(crate) mod surroundings;
pub(crate) mod verdict;
mod wait;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use self::cores::in_shares;
use self::findings::Findings;
use self::manifests::{Manifests, Workload};
use self::mistakes::Vocabulary;
use self::report::{Explained, Gets, Report, Role, Stop};
use self::surroundings::Surroundings;
use self::verdict::{Finding, Proof, Verdict, Weight};
use crate::model::config::{Config, Mode};
use crate::model::object::{ObjectName, Objects};
use crate::model::pod::{Container, Pod, RestartPolicy, ServiceAccount};
use crate::model::text;
use crate::providers::plan::Plan;
use crate::providers::{self, Provider, Review, Unserved};
use crate::sidecars::catalogue::Kind;
use crate::sidecars::classify::{Roles, classify};
use crate::sidecars::decide;

/// Without a configuration file, the defaults hold, and every provider is taken to be on.
pub(crate) fn explain(manifests: &Manifests, config: Option<&Config>) -> Report {
    // The last one wins, as it would when applied.
    let accounts: HashMap<_, _> = manifests
        .accounts
        .iter()
        .map(|account| {
            (
                (&*account.metadata.namespace, &*account.metadata.name),
                account,
            )
        })
        .collect();
    let no_objects = Objects::new();
    let shares = in_shares(&manifests.workloads, |share| {
        let explainer = Explainer::new(config);
        let explained = share.iter().map(|workload| {
            let namespace = &*workload.pod.metadata.namespace;
            let account = accounts
                .get(&(namespace, workload.pod.account_name()))
                .copied();
            let objects = manifests.objects.get(namespace).unwrap_or(&no_objects);
            explainer.explain(workload, account, objects)
        });
        Vec::from_iter(explained)
    });
    Report {
        workloads: shares.into_iter().flatten().collect(),
        notes: notes(manifests, config),
        unchecked: manifests.unchecked.clone(),
    }
}

fn notes(manifests: &Manifests, config: Option<&Config>) -> Vec<String> {
    let mut notes = Vec::new();
    if config.is_some_and(|config| config.mode != Mode::Enforce) {
        notes
            .push("this is what mode: enforce would do; the configuration has another mode".into());
    }
    if config.is_some_and(|config| config.nri.max_container_size.is_some()) {
        notes.push(
            "nri.maxContainerSize also counts envFrom, valueFrom and service links, which only the node knows"
                .into(),
        );
    }
    if !manifests.others.is_empty() {
        let kinds: BTreeSet<_> = manifests.others.iter().map(String::as_str).collect();
        notes.push(format!("passed over: {}", Vec::from_iter(kinds).join(", ")));
    }
    notes.extend(
        manifests
            .repeated
            .iter()
            .map(|repeated| format!("warning: {repeated}")),
    );
    notes.extend(object_warnings(manifests));
    notes
}

fn object_warnings(manifests: &Manifests) -> Vec<String> {
    let config = Config::default();
    let providers = providers::every(&config);
    let mut warnings = Vec::new();
    for (namespace, objects) in &manifests.objects {
        for (name, contents) in objects {
            let found = providers
                .iter()
                .filter_map(|provider| provider.object_warning(name, contents));
            warnings.extend(found.map(|why| format!("warning: in {namespace}, {why}")));
        }
    }
    warnings
}

/// Explains workloads one at a time. `check` and `why` use it too.
pub(crate) struct Explainer<'a> {
    config: Option<&'a Config>,
    vocabulary: Vocabulary,
    surroundings: Surroundings,
}

/// One provider's plan for the workload.
struct Planned<'a> {
    provider: Box<dyn Provider + 'a>,
    plan: Plan,
    review: Review,
}

impl<'a> Planned<'a> {
    fn new(
        provider: Box<dyn Provider + 'a>,
        pod: &Pod,
        account: &ServiceAccount,
        objects: &Objects,
    ) -> Self {
        let plan = provider.plan_for(pod, account);
        let review = plan
            .grant()
            .map(|grant| provider.review(pod, grant, objects));
        Self {
            provider,
            plan,
            review: review.unwrap_or_default(),
        }
    }
}

impl<'a> Explainer<'a> {
    pub(crate) fn new(config: Option<&'a Config>) -> Self {
        Self {
            config,
            vocabulary: Vocabulary::new(config.unwrap_or(&Config::default())),
            surroundings: Surroundings::default(),
        }
    }

    pub(crate) fn within(self, surroundings: Surroundings) -> Self {
        Self {
            surroundings,
            ..self
        }
    }

    pub(crate) fn config_for(&self, pod: &Pod, account: &ServiceAccount) -> Cow<'a, Config> {
        let assumed = || Cow::Owned(providers::assumed_config(pod, account));
        self.config.map_or_else(assumed, Cow::Borrowed)
    }

    /// A pod that comes from a cluster is judged as if its webhooks were gone.
    pub(crate) fn explain(
        &self,
        workload: &Workload,
        account: Option<&ServiceAccount>,
        objects: &Objects,
    ) -> Explained {
        let no_account = ServiceAccount::default();
        let account_or_blank = account.unwrap_or(&no_account);
        let config = &*self.config_for(&workload.pod, account_or_blank);
        let unserved = match workload.pod.metadata.uid.is_empty() {
            true => Unserved::as_it_is(&workload.pod),
            false => providers::without_webhooks(&workload.pod, config),
        };
        let providers = providers::for_pod(config, &unserved);
        let Unserved { pod, served_by } = unserved;
        let pod = &*pod;
        let plan = |provider| Planned::new(provider, pod, account_or_blank, objects);
        let plans: Vec<_> = providers.into_iter().map(plan).collect();
        let roles = classify(pod, &config.sidecars);
        let wait = wait::explain(pod, &config.sidecars);
        let never = decide::never(pod, &roles);
        let is_held = wait
            .start
            .as_ref()
            .is_some_and(|start| !start.holds.is_empty());
        let has_grant = plans.iter().any(|planned| planned.plan.grant().is_some());

        let mut findings = Findings::new(&self.vocabulary);
        for finding in self.vocabulary.findings(workload, account) {
            findings.warn(finding);
        }
        self.add_plans(&mut findings, pod, &plans, &served_by, account.is_some());
        findings.add_oversized(pod, config.nri.max_container_size);
        if account.is_none() {
            missing_account(pod, config, &plans)
                .into_iter()
                .for_each(|finding| findings.warn(finding));
        }
        wait.refused
            .into_iter()
            .for_each(|why| findings.refuse(why));
        findings.warnings.extend(wait.warnings);
        if is_held || has_grant {
            findings.warnings.extend(wait::warning_for_airflow(pod));
        }
        let keep_alive = keep_alive::explain(pod, &roles, &config.sidecars, &mut findings.warnings);
        let is_kept_alive = keep_alive
            .as_ref()
            .is_some_and(|kept| !kept.sidecars.is_empty());
        add_endings(
            &mut findings,
            pod,
            &roles,
            config,
            is_held,
            never.is_none() || is_kept_alive,
        );
        findings
            .list
            .extend(endings::open_restart_policy(workload, &roles));
        findings
            .list
            .extend(is_kept_alive.then(needs_newer_containerd));

        findings.list.extend(is_held.then(needs_ready_sidecars));

        let delivery = outside::delivery(pod, &plans, &self.vocabulary);
        let from_chart = providers::audiences(config);
        for finding in outside::audiences(pod, &plans, &from_chart, &self.surroundings, delivery) {
            findings.warn(finding);
        }
        findings.list.extend(outside::stores(&plans, delivery));
        findings.add_objects(pod, objects, config);
        let is_served =
            has_grant || is_held || is_kept_alive || never.is_none() || !served_by.is_empty();
        if let Some(finding) = outside::placement(pod, &self.surroundings).filter(|_| is_served) {
            findings.warn(finding);
        }
        let unread = Vec::from_iter(
            plans
                .iter()
                .flat_map(|planned| planned.review.unread.clone()),
        );
        findings.list.extend(
            unread
                .iter()
                .map(|object| unread_object(object).shown_by(delivery)),
        );

        findings.list.shrink_to_fit();

        Explained {
            kind: workload.kind.clone(),
            namespace: pod.metadata.namespace.clone(),
            name: pod.metadata.name.clone(),
            source: workload.source.clone(),
            service_account: pod.account_name().into(),
            verdict: Verdict::of(&findings.list),
            uses_bookend: is_served || !findings.list.is_empty(),
            start: wait.start,
            keep_alive,
            stops_sidecars: never.is_none(),
            stops: if never.is_none() {
                stops(pod, &roles)
            } else {
                Vec::new()
            },
            sidecars: never.map_or(
                "stopped when the main containers have finished".into(),
                |why| format!("nothing is stopped: {why}"),
            ),
            containers: pod
                .all_containers()
                .map(|container| role(container, &roles, &plans))
                .collect(),
            served_by,
            refused: findings.refused,
            warnings: findings.warnings,
            findings: findings.list,
            delivery,
            unread,
        }
    }

    fn add_plans(
        &self,
        findings: &mut Findings<'_>,
        pod: &Pod,
        plans: &[Planned<'_>],
        served_by: &[String],
        has_account: bool,
    ) {
        for finding in mistakes::in_values(pod, plans) {
            findings.warn(finding);
        }
        for planned in plans {
            let was_served = served_by.iter().any(|name| name == planned.provider.name());
            findings.warnings.extend(planned.provider.warnings(pod));
            findings.add_plan(pod, planned, was_served, has_account);
            if has_account {
                findings.list.extend(outside::missing_variables(
                    pod,
                    planned,
                    self.config.is_some(),
                ));
            }
        }
        findings.add_early_expansions(pod, plans);
    }
}

fn add_endings(
    findings: &mut Findings<'_>,
    pod: &Pod,
    roles: &Roles,
    config: &Config,
    is_held: bool,
    is_stopped: bool,
) {
    // Unknown keys are among the warnings already, with advice.
    let mistakes = roles
        .mistakes
        .iter()
        .filter(|mistake| !roles.about_unknown_keys.contains(mistake));
    let mistakes = mistakes.map(|why| {
        Finding::new(
            Weight::Change,
            "a mistake in the sidecars' annotations",
            why,
        )
    });
    let all = mistakes
        .chain(endings::unmarked(pod, roles, &config.sidecars))
        .chain(endings::init_before_sidecar(pod, roles, is_held))
        .chain(endings::idle_delays(pod, roles, is_stopped));
    all.for_each(|finding| findings.warn(finding));
}

fn missing_account(pod: &Pod, config: &Config, plans: &[Planned<'_>]) -> Option<Finding> {
    let goes_by_account = |planned: &Planned<'_>| {
        planned.plan.grant().is_some() && planned.provider.needs_account(pod)
    };
    let name = pod.account_name();
    let matters = (name != "default" || plans.iter().any(goes_by_account))
        && providers::any_needs_account(pod, config);
    let namespace = &pod.metadata.namespace;
    let detail = format!(
        "the ServiceAccount {namespace}/{name} is not in these files, and is taken to have no annotations"
    );
    matters.then(|| {
        Finding::unknown(
            "a ServiceAccount that was not read",
            detail,
            "add it to them",
        )
    })
}

fn unread_object(object: &ObjectName) -> Finding {
    let detail = format!("not checked: what it reads from {object}");
    Finding::unknown(
        "an object that was not read",
        detail,
        "give both to `bookend explain`",
    )
}

fn needs_ready_sidecars() -> Finding {
    let detail = "whether its sidecars get ready before the start-timeout";
    let how =
        "under `enforce`, `bookend check` and `bookend why` ask the daemon of one of its pods";
    Finding::unknown("sidecars that the main containers wait for", detail, how)
        .shown_by(Proof::Release)
}

fn needs_newer_containerd() -> Finding {
    let detail = "whether its node can keep its sidecars alive, which needs containerd 2.2";
    let how =
        "under `enforce`, `bookend check` and `bookend why` ask the daemon of one of its pods";
    Finding::unknown("sidecars that are to be kept alive", detail, how).shown_by(Proof::Init)
}

/// In the order of the stops.
fn stops(pod: &Pod, roles: &Roles) -> Vec<Stop> {
    let sidecars = roles
        .members
        .iter()
        .filter_map(|member| Some((member, member.manner?)));
    let mut stops: Vec<_> = sidecars
        .map(|(member, manner)| Stop {
            container: member.name.clone(),
            order: manner.order,
            delay_seconds: manner.delay.as_secs_f64(),
            timeout_seconds: manner.timeout.unwrap_or(pod.grace_period()).as_secs_f64(),
        })
        .collect();
    stops.sort_by_key(|stop| stop.order);
    stops
}

fn role(container: &Container, roles: &Roles, plans: &[Planned<'_>]) -> Role {
    let (role, reason) = match roles
        .members
        .iter()
        .find(|member| member.name == container.name)
    {
        Some(member) if member.kind == Kind::Sidecar && roles.members.len() == 1 => (
            "main".into(),
            "it is the pod's only regular container".into(),
        ),
        Some(member) => (
            format!("{:?}", member.kind).to_lowercase(),
            member.reason.clone(),
        ),
        None if container.restart_policy == Some(RestartPolicy::Always) => {
            ("native sidecar".into(), "kubelet stops it".into())
        }
        None => ("init".into(), "it ends before the others start".into()),
    };
    let identity = plans.iter().map(|planned| gets(&container.name, planned));
    Role {
        name: container.name.clone(),
        role,
        reason,
        identity: identity.collect(),
    }
}

fn gets(
    container: &str,
    Planned {
        provider,
        plan,
        review,
    }: &Planned<'_>,
) -> Gets {
    let nothing = |reason: &str| Gets {
        provider: text::intern(provider.name()),
        reason: reason.into(),
        ..Gets::default()
    };
    let grant = match plan {
        Plan::Nothing(why) => return nothing(why),
        Plan::Refuse(_) => return nothing("the pod is refused"),
        Plan::Grant(grant) => grant,
    };
    let Some(injection) = grant.containers.get(container) else {
        return nothing(grant.passed_over.get(container).map_or("", String::as_str));
    };
    let description = provider.describe(grant);
    Gets {
        injected: true,
        env: injection.env.iter().cloned().collect(),
        mounts: injection
            .mounts
            .iter()
            .map(|mount| mount.destination.clone())
            .collect(),
        files: [description.files, review.files.clone()].concat(),
        audience: grant.token.as_ref().map(|token| token.audience.clone()),
        metadata_endpoint: description.endpoint,
        ..nothing(&grant.reason)
    }
}
