//! Bookend beside the real webhooks and the real Argo. The tests run one at a time.

mod agent;
mod argo;
mod comparison;
mod known_bugs;
mod manifests;
mod openbao;

use serde_json::json;
use testkit::daemon::{self, Daemon};
use testkit::{cloud, vault};

/// The audience that one of the manifests asks for.
const OWN_AUDIENCE: &str = "own-audience";
const OTHER_AUDIENCES: [&str; 3] = [OWN_AUDIENCE, cloud::AGENT_AUDIENCE, cloud::BINDING_AUDIENCE];

/// A daemon with the settings that the webhooks are started with.
fn start_bookend() -> Daemon {
    daemon::allow_audiences();
    daemon::allow("other-audiences", &OTHER_AUDIENCES);
    let config = json!({
        // Pods only read this address. No test here asks for an exchange.
        "azure": {
            "authorityHost": "https://login.microsoftonline.com/",
            "tokenPath": "v1.6",
            "identityBinding": {"sniName": cloud::SNI_NAME, "tokenProxy": cloud::BINDING_PROXY},
        },
        "aws": {"podIdentity": {"agentUrl": cloud::AGENT}},
        "vault": {"address": vault::PLAIN_ADDRESS},
    });
    // The Vault injector leaves the administrator's token at the default path.
    Daemon::spawn(config, "bookend run --account-token /no/token").ready()
}
