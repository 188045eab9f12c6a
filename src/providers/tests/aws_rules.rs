use super::*;

#[test]
fn aws_triggers_audiences_and_lives() {
    let and = |annotation: &str| format!("{ROLE}, eks.amazonaws.com/{annotation}");
    let life =
        |value: &str| format!("annotations: {{eks.amazonaws.com/token-expiration: '{value}'}}");
    let day = "token \"sts.amazonaws.com\" 86400s";
    let served = "containers: [{name: a, env: [{name: AWS_ROLE_ARN}], volumeMounts: [{name: aws-iam-token}]}]";
    let skip = "eks.amazonaws.com/skip-pod-identity-webhook: ''";
    check(
        "aws",
        &[
            ("", APP, ROLE, "", day),
            (
                "",
                "serviceAccountName: s",
                "",
                "",
                "nothing: the ServiceAccount s has no eks.amazonaws.com/role-arn",
            ),
            ("", APP, "eks.amazonaws.com/role-arn: ''", "", "nothing*"),
            ("", APP, "eks.amazonaws.com/role-arn: malformed", "", day),
            (
                "",
                APP,
                "example.com/role-arn: r",
                "aws: {annotationPrefix: example.com}",
                day,
            ),
            (
                &format!("labels: {{{skip}}}"),
                APP,
                ROLE,
                "",
                "nothing: *skip-pod-identity-webhook*",
            ),
            (
                &format!("labels: {{{skip}, bookend.dev/identity: 'true'}}"),
                APP,
                ROLE,
                "",
                day,
            ),
            (
                "labels: {eks.amazonaws.com/pod-identity: enabled, bookend.dev/identity: 'true'}",
                APP,
                ROLE,
                "",
                "nothing: *Pod Identity*",
            ),
            (
                "",
                "volumes: [{name: eks-pod-identity-token}]",
                ROLE,
                "",
                "nothing: *Pod Identity*",
            ),
            (
                "",
                served,
                ROLE,
                "",
                "nothing: the webhook has served this pod",
            ),
            (
                "",
                APP,
                ROLE,
                "aws: {audience: flag, tokenExpiration: 1h}",
                "token \"flag\" 3600s",
            ),
            (
                "",
                APP,
                &and("audience: own"),
                "aws: {audience: flag}",
                "token \"own\"*",
            ),
            ("", APP, &and("audience: ''"), "", "token \"\"*"),
            (
                &life("7200"),
                APP,
                &and("token-expiration: '900'"),
                "",
                "* 7200s",
            ),
            (
                &life("junk"),
                APP,
                &and("token-expiration: '900'"),
                "",
                "* 900s",
            ),
            (&life("junk"), APP, &and("token-expiration: junk"), "", day),
            (&life("5"), APP, ROLE, "", "* 600s"),
            (&life("-5"), APP, ROLE, "", "* 600s"),
            ("", APP, ROLE, "aws: {tokenExpiration: 5}", "* 600s"),
            (&life("999999"), APP, ROLE, "", "* 999999s"),
            (
                &life("99999999999"),
                APP,
                ROLE,
                "",
                "refuse: *token-expiration*at most*",
            ),
        ],
    );
}

#[test]
fn aws_variables_come_in_three_groups() {
    let sts = &["AWS_STS_REGIONAL_ENDPOINTS=regional"][..];
    let region = &["AWS_DEFAULT_REGION=r", "AWS_REGION=r"][..];
    let credentials = &[
        "AWS_ROLE_ARN=arn:aws:iam::1:role/r",
        "AWS_WEB_IDENTITY_TOKEN_FILE=/m/token",
    ][..];
    let all = "region: r, regionalSts: true";
    for (set, regional, config, want, mounted) in [
        ("", "", "", vec![credentials], true),
        ("", "", all, vec![sts, region, credentials], true),
        ("", "T", "", vec![sts, credentials], true),
        ("", "0", all, vec![region, credentials], true),
        ("", "perhaps", all, vec![sts, region, credentials], true),
        (
            "AWS_STS_REGIONAL_ENDPOINTS",
            "",
            all,
            vec![region, credentials],
            true,
        ),
        ("AWS_REGION", "", all, vec![sts, credentials], true),
        ("AWS_DEFAULT_REGION", "", all, vec![sts, credentials], true),
        ("AWS_ROLE_ARN", "", all, vec![sts, region], true),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "", "", vec![], true),
        (
            "AWS_STS_REGIONAL_ENDPOINTS AWS_REGION AWS_ROLE_ARN",
            "",
            all,
            vec![],
            false,
        ),
    ] {
        let set: String = set
            .split_whitespace()
            .map(|name| format!("{{name: {name}}},"))
            .collect();
        let account = format!("{ROLE}, eks.amazonaws.com/sts-regional-endpoints: '{regional}'");
        let spec = format!("containers: [{{name: app, env: [{set}]}}]");
        let plan = plan(
            "aws",
            "",
            &spec,
            &account,
            &format!("aws: {{mountPath: /m/, {config}}}"),
        );
        assert_eq!(
            (env(&plan, "app"), mounts(&plan, "app") == ["/m"]),
            (
                want.concat().into_iter().map(String::from).collect(),
                mounted
            ),
            "{set} {regional} {config}"
        );
    }
}

#[test]
fn a_bare_role_name_is_composed_in_the_regions_partition() {
    for (region, partition) in [
        ("eu-west-1", "aws"),
        ("cn-north-1", "aws-cn"),
        ("us-gov-west-1", "aws-us-gov"),
        ("us-iso-east-1", "aws-iso"),
        ("us-isob-east-1", "aws-iso-b"),
        ("eusc-de-east-1", "aws-eusc"),
    ] {
        let plan = plan(
            "aws",
            "",
            APP,
            "eks.amazonaws.com/role-arn: r",
            &format!("aws: {{accountId: '7', region: {region}}}"),
        );
        assert!(
            env(&plan, "app").contains(&format!("AWS_ROLE_ARN=arn:{partition}:iam::7:role/r")),
            "{region}"
        );
    }
}

#[test]
fn pod_identity_is_for_an_account_that_opts_in_and_wins_over_irsa() {
    let opt_in = |value| format!("{ROLE}, {}: '{value}'", aws::POD_IDENTITY);
    let by_agent = "token \"pods.eks.amazonaws.com\" 86400s";
    let marked = "labels: {eks.amazonaws.com/pod-identity: enabled}";
    let served = "volumes: [{name: eks-pod-identity-token}]";
    check(
        "aws",
        &[
            ("", APP, &opt_in("true"), "", by_agent),
            (marked, APP, &opt_in("true"), "", by_agent),
            (
                "",
                served,
                &opt_in("true"),
                "",
                "nothing: the webhook has given*",
            ),
            (
                "",
                APP,
                &opt_in("false"),
                "",
                "token \"sts.amazonaws.com\"*",
            ),
            (
                "",
                APP,
                &opt_in("ture"),
                "",
                "refuse: *must be true or false",
            ),
        ],
    );
    let want = [
        "AWS_DEFAULT_REGION=r",
        "AWS_REGION=r",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://169.254.170.23/v1/credentials",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=/var/run/secrets/pods.eks.amazonaws.com/serviceaccount/eks-pod-identity-token",
    ];
    assert_eq!(
        env(
            &plan("aws", "", APP, &opt_in("true"), "aws: {region: r}"),
            "app"
        ),
        want
    );
}
