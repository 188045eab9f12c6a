//! Pods that ask for the clouds' secrets.

use serde_json::Value;
use testkit::api::Namespace;
use testkit::pod::{CLIENT_ID, ROLE, Template};
use testkit::{cloud, secrets};

pub const FOLDER: &str = "/var/run/secrets/bookend";
pub const POD_IDENTITY: (&str, &str) = ("bookend.dev/eks-pod-identity", "true");
pub const BINDING: (&str, &str) = ("azure.workload.identity/use-identity-binding", "true");

/// Adds the ServiceAccount `reader`, with an identity of its own in each cloud. Gives the name of its secrets' owner.
pub fn add_reader(team: &Namespace) -> String {
    let owner = format!("{}-reader", team.0);
    let role = secrets::role(&owner);
    team.account("reader", &[(CLIENT_ID, &owner), (ROLE.0, &role)]);
    for identity in [&owner, &role] {
        cloud::federate(identity, &team.0, "reader");
    }
    owner
}

/// A pod of `reader` that asks for its variables.
pub fn reading(containers: impl IntoIterator<Item = Value>) -> Template {
    Template::new(containers)
        .azure()
        .account("reader")
        .bookend("secret-env", "true")
}

/// A pod of `reader` that asks for these files.
pub fn with_files(container: Value, files: &[(&str, &str)]) -> Template {
    let mut template = Template::new([container]).azure().account("reader");
    for (name, reference) in files {
        template = template.bookend(&format!("secret-file.{name}"), reference);
    }
    template
}
