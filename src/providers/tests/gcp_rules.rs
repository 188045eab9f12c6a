use super::*;

const ON: &str = "gcp: {enabled: true}";
const POOL: &str = "cloud.google.com/workload-identity-provider: projects/1/locations/global/workloadIdentityPools/p/providers/n";
const EMAIL: &str = "cloud.google.com/service-account-email: a@b.iam.gserviceaccount.com";

#[test]
fn google_serves_an_account_with_both_annotations() {
    let both = &format!("{POOL}, {EMAIL}");
    let and = |more: &str| format!("{both}, cloud.google.com/{more}");
    let life =
        |seconds: &str| format!("annotations: {{cloud.google.com/token-expiration: '{seconds}'}}");
    check(
        "gcp",
        &[
            ("", APP, both, "", "nothing: gcp.enabled is false"),
            ("", APP, "", ON, "nothing: *has no*"),
            ("", APP, both, ON, "token \"sts.googleapis.com\" 86400s"),
            (
                &life("60"),
                APP,
                &and("token-expiration: '7200'"),
                ON,
                "token * 3600s",
            ),
            (&life("1h"), APP, both, ON, "refuse: *token-expiration*"),
            ("", APP, &and("audience: x"), ON, "token \"x\" *"),
            ("", APP, &and("injection-mode: GCloud"), ON, "token *"),
            (
                "",
                APP,
                &and("injection-mode: other"),
                ON,
                "refuse: *direct or gcloud",
            ),
            ("", APP, POOL, ON, "refuse: *also needs*email"),
            (
                "",
                APP,
                &format!("{POOL}/x, {EMAIL}"),
                ON,
                "refuse: *must look like projects*",
            ),
            (
                "",
                APP,
                &format!("{POOL}, {EMAIL}/../x"),
                ON,
                "refuse: *must look like NAME*",
            ),
            (
                "",
                "volumes: [{name: gcp-iam-token}]",
                both,
                ON,
                "nothing: the webhook*",
            ),
        ],
    );
}

#[test]
fn googles_credentials_replace_the_containers_own_and_its_project_does_not() {
    let spec = "containers: [{name: app, env: [{name: GOOGLE_APPLICATION_CREDENTIALS}, {name: CLOUDSDK_CORE_PROJECT}]}]";
    let plan = plan(
        "gcp",
        "",
        spec,
        &format!("{POOL}, {EMAIL}"),
        "gcp: {enabled: true, region: r}",
    );
    let env = env(&plan, "app").join(" ");
    let want = "GOOGLE_APPLICATION_CREDENTIALS=*.json CLOUDSDK_AUTH*.json CLOUDSDK_CONFIG=*/config BOTO_PATH=* CLOUDSDK_COMPUTE_REGION=r";
    assert!(text::matches(want, &env), "{env}");
    assert!(
        plan.grant().unwrap().files["gcp/federation.json"]
            .contains("\"https://sts.googleapis.com/v1/token\"")
    );
}

#[test]
fn gsutil_is_told_of_the_credentials_unless_the_container_has_settings_of_its_own() {
    const FILE: &str = "/var/run/secrets/workload-identity/boto.cfg";
    let spec = "containers: [{name: app}, {name: own, env: [{name: BOTO_CONFIG}]}]";
    let plan = plan("gcp", "", spec, &format!("{POOL}, {EMAIL}"), ON);
    let grant = plan.grant().unwrap();
    assert!(env(&plan, "app").contains(&format!("BOTO_PATH=/etc/boto.cfg:~/.boto:{FILE}")));
    assert!(mounts(&plan, "app").contains(&FILE.into()));
    assert_eq!(
        grant.files["gcp/boto.cfg"],
        "[Credentials]\ngs_external_account_file = /var/run/secrets/workload-identity/federation.json\n"
    );
    assert!(!env(&plan, "own").join(" ").contains("BOTO"));
    assert!(text::matches(
        "own sets BOTO_CONFIG*",
        &grant.notes.concat()
    ));
}
