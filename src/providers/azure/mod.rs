//! Azure Workload Identity, and the metadata endpoint that replaces its proxy sidecar.

#[cfg(node)]
pub(super) mod messages;
pub(crate) mod plan;
#[cfg(node)]
pub(crate) mod root;
#[cfg(node)]
pub(crate) mod worker;

#[cfg(node)]
use {
    super::keep::Assignment, super::wall::worker::WorkerTask, anyhow::Result,
    futures_util::future::BoxFuture, std::convert::Infallible,
};

use super::mistake::Mistake;
use super::plan::{Grant, Plan};
use super::{
    Description, Explainer, Keeper, Keys, Planner, Prerequisites, Sample, Scope, Selector, Trigger,
};
use crate::model::pod::{OPT_IN, Pod, ServiceAccount};
use crate::model::{config, text};

const NAME: &str = "azure";
/// The key of the endpoint's settings among a grant's details.
const ENDPOINT: &str = "metadata";
/// And of an identity binding's.
const BOUND: &str = "binding";

pub(super) struct Azure<'a>(pub &'a config::Azure);

pub(super) fn endpoint_of(grant: &Grant) -> Option<plan::EndpointSettings> {
    grant.detail(ENDPOINT)
}

impl Selector for Azure<'_> {
    fn name(&self) -> &str {
        NAME
    }

    fn scope(&self) -> Scope {
        if self.0.enabled {
            Scope::Namespaces(self.0.namespaces.clone())
        } else {
            Scope::Off("azure.enabled is false".into())
        }
    }

    fn trigger(&self) -> Trigger {
        Trigger {
            labels: vec![plan::USE.into(), OPT_IN.into()],
            skip_annotation: Some(plan::SKIP.into()),
            served_variables: vec![plan::TOKEN_VARIABLE.into()],
            ..Trigger::default()
        }
    }
}

impl Planner for Azure<'_> {
    fn passes_over(&self, pod: &Pod) -> Option<String> {
        plan::passes_over(pod)
    }

    fn needs_account(&self, _: &Pod) -> bool {
        true
    }

    fn plan(&self, pod: &Pod, account: &ServiceAccount) -> Result<Plan, Mistake> {
        plan::plan(pod, account, self.0)
    }

    fn set_aside_webhook(&self, pod: &mut Pod) -> bool {
        plan::set_aside_webhook(pod)
    }
}

impl Keeper for Azure<'_> {
    #[cfg(node)]
    fn keep<'a>(&'a self, work: Assignment<'a>) -> BoxFuture<'a, Infallible> {
        Box::pin(root::keep(work))
    }

    #[cfg(node)]
    fn work<'a>(&'a self, task: WorkerTask<'a>) -> BoxFuture<'a, Result<Infallible>> {
        Box::pin(worker::work(task))
    }

    fn sets_up_sandbox(&self, grant: &Grant) -> bool {
        endpoint_of(grant).is_some()
    }
}

impl Explainer for Azure<'_> {
    fn keys(&self) -> Keys {
        let on_pod = [
            plan::EXPIRATION,
            plan::SKIP,
            plan::PROXY,
            plan::PROXY_PORT,
            plan::BINDING,
        ];
        let on_account = [plan::CLIENT_ID, plan::TENANT_ID, plan::EXPIRATION];
        Keys {
            pod_labels: vec![plan::USE.into()],
            pod_annotations: on_pod.map(String::from).into(),
            account_annotations: on_account.map(String::from).into(),
            own_prefixes: &["azure.workload.identity/"],
            optional_variables: &[],
        }
    }

    fn samples(&self) -> Vec<Sample> {
        let nobody = "00000000-0000-0000-0000-000000000000";
        let identity = Sample {
            title: "an Azure token",
            account_annotations: [(plan::CLIENT_ID.into(), nobody.into())].into(),
            token_variable: plan::TOKEN_VARIABLE,
            ..Sample::default()
        };
        // Its container is created only once the endpoint listens.
        let endpoint = Sample {
            title: "setting up Azure's metadata endpoint",
            annotations: [(plan::PROXY.into(), "true".into())].into(),
            capability: Some("NET_ADMIN"),
            ..identity.clone()
        };
        vec![identity, endpoint]
    }

    fn describe(&self, grant: &Grant) -> Description {
        Description {
            endpoint: endpoint_of(grant).map(|settings| settings.address.to_string()),
            ..Description::default()
        }
    }

    fn needed_variables(&self, has_config: bool) -> &'static [&'static str] {
        match has_config {
            true => &["AZURE_CLIENT_ID", "AZURE_TENANT_ID"],
            false => &["AZURE_CLIENT_ID"],
        }
    }

    fn warnings(&self, pod: &Pod) -> Vec<String> {
        let says_false = pod.annotation(plan::PROXY).and_then(text::boolean) == Some(false);
        let warning = || {
            format!(
                "{} is on, even with that value, as with the webhook; remove it to turn it off",
                plan::PROXY
            )
        };
        says_false.then(warning).into_iter().collect()
    }

    /// The webhook has a tenant and a binding's name of its own too, and they show in each pod that it has served.
    fn assume_on(&self, pod: &Pod, _: &ServiceAccount, config: &mut config::Config) {
        let value = |name: &str| pod.values_of(name).next();
        config.azure.tenant_id = value("AZURE_TENANT_ID").unwrap_or_default().into();
        let sni_name = value(plan::SNI_VARIABLE).unwrap_or("(azure.identityBinding.sniName)");
        config.azure.identity_binding.sni_name = sni_name.into();
    }
}

impl Prerequisites for Azure<'_> {
    fn audience(&self) -> Option<&str> {
        Some(&self.0.audience)
    }
}
