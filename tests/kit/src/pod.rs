//! Pod templates and containers, in few words.

use serde_json::{Value, json};

use crate::image;

pub const AZURE_TOKEN: &str = "/var/run/secrets/azure/tokens/azure-identity-token";
pub const AWS_TOKEN: &str = "/var/run/secrets/eks.amazonaws.com/serviceaccount/token";
pub const ROLE: (&str, &str) = (
    "eks.amazonaws.com/role-arn",
    "arn:aws:iam::123456789012:role/test",
);
pub const CLIENT_ID: &str = "azure.workload.identity/client-id";

/// A busybox container that runs a script, and stops at its first error.
pub fn shell(name: &str, script: &str) -> Value {
    json!({"name": name, "image": image::BUSYBOX, "command": ["sh", "-ec", script.replace("$(", "$$(")]})
}

/// A busybox container that runs until it is told to stop.
pub fn idle(name: &str) -> Value {
    json!({"name": name, "image": image::BUSYBOX, "command": ["/sidecar"]})
}

/// The shell-less test sidecar.
pub fn sidecar(name: &str, flags: &str) -> Value {
    json!({"name": name, "image": image::SIDECAR, "args": flags.split_whitespace().collect::<Vec<_>>()})
}

/// `base` with `more` laid over it, section by section.
pub fn with(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(more) if base.is_object() => {
            more.into_iter()
                .for_each(|(key, value)| base[&key] = with(base[&key].take(), value));
            base
        }
        more => more,
    }
}

#[derive(Clone)]
pub struct Template(pub Value);

impl Template {
    pub fn new(containers: impl IntoIterator<Item = Value>) -> Self {
        Self(
            json!({"metadata": {}, "spec": {"restartPolicy": "Never", "dnsPolicy": "Default", "containers": Vec::from_iter(containers)}}),
        )
    }

    pub fn spec(self, more: Value) -> Self {
        Self(with(self.0, json!({"spec": more})))
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    /// An annotation of Bookend's own.
    pub fn bookend(self, key: &str, value: &str) -> Self {
        self.annotate(&format!("bookend.dev/{key}"), value)
    }

    pub fn kept_alive(self) -> Self {
        self.bookend("keep-sidecars-alive", "true")
    }

    /// The same pod with none of Bookend's annotations, where every container but `main` is a native sidecar.
    pub fn with_native_sidecars(mut self) -> Self {
        let containers: Vec<Value> =
            serde_json::from_value(self.0["spec"]["containers"].take()).unwrap();
        let (mains, others): (Vec<_>, Vec<_>) = containers
            .into_iter()
            .partition(|container| container["name"] == "main");
        let native = |container| with(container, json!({"restartPolicy": "Always"}));
        let sidecars = Value::from_iter(others.into_iter().map(native));
        self.0["metadata"]["annotations"] = json!({});
        self.spec(json!({"containers": mains, "initContainers": sidecars}))
    }

    pub fn account(self, name: &str) -> Self {
        self.spec(json!({"serviceAccountName": name}))
    }

    pub fn azure(self) -> Self {
        self.label("azure.workload.identity/use", "true")
    }

    pub fn endpoint(self) -> Self {
        self.azure()
            .annotate("azure.workload.identity/inject-proxy-sidecar", "true")
    }

    /// Asks for Vault's secrets with the role `app`, and these annotations besides.
    pub fn vault(self, annotations: &[(&str, &str)]) -> Self {
        let all = [("agent-inject", "true"), ("role", "app")]
            .iter()
            .chain(annotations);
        all.fold(self, |template, (key, value)| {
            template.annotate(&format!("vault.hashicorp.com/{key}"), value)
        })
    }
}
