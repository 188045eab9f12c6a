//! Why the API server would not give a pod's token, and what to do about it. Pure.

use super::audience_rule;
use crate::clients::api::is_forbidden;
use crate::model::pod::Pod;
use crate::model::text;

/// The API server looks for the audience in the pod's volumes before it looks at any rule. It gives up with these words if
/// it cannot follow a volume to its CSIDriver object.
const VOLUME_UNFOLLOWED: &str = "error validating audience";

pub(super) fn explain(error: &anyhow::Error, pod: &Pod, audience: &str) -> String {
    let said = error.to_string();
    if !is_forbidden(error) || !said.contains("audience") {
        let namespace = &pod.metadata.namespace;
        let account = pod.account_name();
        return format!("cannot get a token for the ServiceAccount {namespace}/{account}");
    }
    if !said.contains(VOLUME_UNFOLLOWED) {
        return audience_rule(audience);
    }
    let remedy = match said.contains("csidriver") {
        true => "create a CSIDriver object for that volume's driver",
        false => "check that each of the pod's claims exists and is bound",
    };
    format!(
        "the API server gives no token while it cannot look up one of the pod's volumes: {remedy}, \
         or give the pod a projected serviceAccountToken volume with the audience {}",
        text::quote(audience)
    )
}

#[cfg(test)]
mod tests {
    use hyper::StatusCode;

    use super::*;
    use crate::clients::api::Refusal;

    #[test]
    fn each_refusal_has_its_own_remedy() {
        for (said, want) in [
            (
                r#"system:node:n is not authorized to request tokens for audience "a""#,
                "nodes may not ask*rbac.extraAudiences)",
            ),
            (
                r#"error validating audience "a": csidriver.storage.k8s.io "d" not found"#,
                r#"*create a CSIDriver object*with the audience "a""#,
            ),
            (
                r#"error validating audience "a": persistentvolume "" not found"#,
                "*claims exists and is bound*",
            ),
            ("no relationship found", "cannot get a token for*"),
        ] {
            let refusal = Refusal {
                code: StatusCode::FORBIDDEN,
                message: said.into(),
            };
            let got = explain(&refusal.into(), &Pod::default(), "a");
            assert!(text::matches(want, &got), "{said}: {got}");
        }
    }
}
