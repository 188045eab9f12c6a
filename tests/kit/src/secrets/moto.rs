//! moto, which checks signatures and IAM policies. The stand-in passes the calls of moto's roles on to it.
//!
//! With its checks on, moto refuses the unsigned call that logs a pod in. So each role's answer is fetched before, and given
//! once the stand-in has checked the pod's token.

use std::collections::BTreeMap;
use std::fs::File;
use std::process::Child;
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::server::{Request, Response};
use crate::{api, cloud, command, node, tools, until_true};

const ADDRESS: &str = "127.0.0.1:8484";

/// moto's answer to `AssumeRoleWithWebIdentity`, by the role's ARN.
static LOGINS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// Nothing, for a call that is not moto's.
pub(super) fn answer(request: &Request) -> Option<Response> {
    let logins = LOGINS.lock().unwrap().clone();
    if let Some(login) = logins.get(&request.form("RoleArn")) {
        let checked = cloud::sts(request);
        return Some(match checked.status {
            200 => Response::new(200, login),
            _ => checked,
        });
    }
    let (_, credential) = request.header("authorization").split_once("Credential=")?;
    let key = format!(">{}<", credential.split('/').next()?);
    let is_motos = logins.values().any(|login| login.contains(&key));
    is_motos.then(|| request.forward(ADDRESS).unwrap())
}

/// Dropping it kills it.
pub struct Moto(Child);

impl Moto {
    pub fn start() -> Self {
        let program = tools::cache().join("python/bin/moto_server");
        let (host, port) = ADDRESS.split_once(':').unwrap();
        let log = File::create(format!("{}/moto.log", node::FOLDER)).unwrap();
        let mut server = command(&format!("{} -H {host} -p {port}", program.display()), &[]);
        server.env("AWS_EC2_METADATA_DISABLED", "true");
        let this = Self(
            server
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
        until_true("moto to listen", || {
            std::net::TcpStream::connect(ADDRESS).is_ok()
        });
        this
    }

    /// Until its checks are on, moto reads only the service and the region from a signature.
    fn post(&self, service: &str, path: &str, headers: &[(&str, &str)], body: &str) -> String {
        let scope =
            format!("AWS4-HMAC-SHA256 Credential=setup/20260101/eu-west-1/{service}/aws4_request");
        let mut request = api::AGENT.post(format!("http://{ADDRESS}{path}"));
        for (name, value) in [("authorization", scope.as_str())].iter().chain(headers) {
            request = request.header(*name, *value);
        }
        let mut response = request.send(body).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status(), 200, "{answer}");
        answer
    }

    pub fn call(&self, service: &str, target: &str, input: &Value) -> Value {
        let headers = [
            ("content-type", "application/x-amz-json-1.1"),
            ("x-amz-target", target),
        ];
        self.post(service, "/", &headers, &input.to_string())
            .parse()
            .unwrap()
    }

    fn query(&self, service: &str, pairs: &[(&str, &str)]) -> String {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(pairs)
            .finish();
        let headers = [("content-type", "application/x-www-form-urlencoded")];
        self.post(service, "/", &headers, &form)
    }

    /// Makes the owner's role one of moto's, which may do these actions. `alter` gets the answer to its logins.
    pub fn add_role(&self, owner: &str, actions: &[&str], alter: impl FnOnce(String) -> String) {
        let policy =
            |statement| json!({"Version": "2012-10-17", "Statement": [statement]}).to_string();
        let trust = policy(
            json!({"Effect": "Allow", "Principal": {"Federated": "*"}, "Action": "sts:AssumeRoleWithWebIdentity"}),
        );
        let rights = policy(json!({"Effect": "Allow", "Action": actions, "Resource": "*"}));
        let name = ("RoleName", owner);
        self.query(
            "iam",
            &[
                ("Action", "CreateRole"),
                name,
                ("AssumeRolePolicyDocument", &trust),
            ],
        );
        self.query(
            "iam",
            &[
                ("Action", "PutRolePolicy"),
                name,
                ("PolicyName", "least"),
                ("PolicyDocument", &rights),
            ],
        );
        let role = super::role(owner);
        let login = [
            ("Action", "AssumeRoleWithWebIdentity"),
            ("RoleArn", &role),
            ("RoleSessionName", owner),
            ("WebIdentityToken", "unchecked"),
        ];
        let login = alter(self.query("sts", &login));
        LOGINS.lock().unwrap().insert(role, login);
    }

    pub fn turn_checks_on(&self) {
        self.post(
            "",
            "/moto-api/reset-auth",
            &[("content-type", "text/plain")],
            "0",
        );
    }
}

impl Drop for Moto {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
