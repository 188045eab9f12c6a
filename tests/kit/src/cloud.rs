//! Stand-ins for what cannot run here: AWS's STS and Pod Identity agent, Entra and AKS's proxy for it, Google's two services
//! and the metadata service. They check what they are sent.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::api::{self, text};
use crate::node::{ADDRESS, METADATA_ADDRESS};
use crate::server::{Request, Response, serve};

pub const ENTRA: &str = "https://192.0.2.1:8443";
pub const STS: &str = "http://192.0.2.1:8480";
pub const GOOGLE: &str = "https://192.0.2.1:8481";
/// SDKs take plain HTTP only on loopback and at the real agent's address, so a pod that calls it needs the host's network.
pub const AGENT: &str = "http://127.0.0.1:8482/v1/credentials";
pub const AGENT_AUDIENCE: &str = "pods.eks.amazonaws.com";
pub const BINDING_PROXY: &str = "https://192.0.2.1:8483";
pub const BINDING_AUDIENCE: &str = "api://AKSIdentityBinding";
pub const SNI_NAME: &str = "a0123.ests.aks";
pub const GOOGLE_POOL: &str =
    "projects/1/locations/global/workloadIdentityPools/pool/providers/node";
pub const TENANT: &str = "11111111-2222-3333-4444-555555555555";

#[derive(Default)]
pub struct Cloud {
    /// The ServiceAccount, as `namespace:name`, that each client id and each role trusts.
    trusts: HashMap<String, String>,
    /// The role that EKS Pod Identity has for each ServiceAccount.
    associations: HashMap<String, String>,
    /// By each access token and session token that has been issued.
    holders: HashMap<String, Holder>,
    /// It is added to each answer of the token services and the secret stores.
    pub delay: Duration,
    /// By client id: the exchanges so far, the life of its tokens, and whether Entra is down for it.
    pub exchanges: HashMap<String, usize>,
    pub lives: HashMap<String, u64>,
    pub down: Vec<String>,
    /// Client ids, once for each coming request of theirs that is to fail.
    pub blips: Vec<String>,
    /// The caller and the path of each request that reached the metadata service.
    pub metadata_requests: Vec<(String, String)>,
}

/// Whose a token is.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Holder {
    /// A client id, or a role's ARN.
    pub identity: String,
    pub pod: String,
    /// For AWS, it is empty.
    pub scope: String,
}

static CLOUD: LazyLock<Mutex<Cloud>> = LazyLock::new(|| {
    serve(ENTRA.trim_start_matches("https://"), true, entra);
    serve(
        BINDING_PROXY.trim_start_matches("https://"),
        true,
        binding_proxy,
    );
    serve(STS.trim_start_matches("http://"), false, sts);
    serve(AGENT.split('/').nth(2).unwrap(), false, agent);
    serve(GOOGLE.trim_start_matches("https://"), true, google);
    serve(METADATA_ADDRESS, false, |request| {
        cloud()
            .metadata_requests
            .push((request.peer.to_string(), request.path.clone()));
        Response::new(
            200,
            json!({"caller": request.peer.to_string(), "path": request.path, "head": request.head}),
        )
    });
    Mutex::default()
});

/// Starts the stand-ins on first use.
pub fn cloud() -> std::sync::MutexGuard<'static, Cloud> {
    CLOUD
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Makes a client id or a role trust a ServiceAccount.
pub fn federate(identity: &str, namespace: &str, account: &str) {
    cloud()
        .trusts
        .insert(identity.into(), subject(namespace, account));
}

/// Gives a ServiceAccount a role by EKS Pod Identity.
pub fn associate(role: &str, namespace: &str, account: &str) {
    cloud()
        .associations
        .insert(subject(namespace, account), role.into());
}

fn subject(namespace: &str, account: &str) -> String {
    format!("system:serviceaccount:{namespace}:{account}")
}

/// Whose this access token or session token is, if one of the stand-ins has issued it.
pub(crate) fn holder(token: &str) -> Option<Holder> {
    cloud().holders.get(token).cloned()
}

pub(crate) fn delay_answer() {
    let delay = cloud().delay;
    std::thread::sleep(delay);
}

fn pod_of(claims: &Value) -> String {
    text(&claims["kubernetes.io"]["pod"]["name"]).into()
}

fn decode(part: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(part).unwrap_or_default()
}

/// A token's claims, provided that the API server signed it and it is for this audience and has not expired.
pub fn verify(token: &str, audience: &str) -> Result<Value, &'static str> {
    static KEY: LazyLock<Value> =
        LazyLock::new(|| api::get("/openid/v1/jwks").unwrap()["keys"][0].take());
    let (signed, signature) = token.rsplit_once('.').ok_or("not a JWT")?;
    let key = RsaPublicKeyComponents {
        n: decode(text(&KEY["n"])),
        e: decode(text(&KEY["e"])),
    };
    key.verify(
        &RSA_PKCS1_2048_8192_SHA256,
        signed.as_bytes(),
        &decode(signature),
    )
    .map_err(|_| "wrong signature")?;
    let claims: Value =
        serde_json::from_slice(&decode(signed.split_once('.').ok_or("not a JWT")?.1))
            .map_err(|_| "no claims")?;
    match () {
        () if claims["iss"] != format!("https://{ADDRESS}:6443") => Err("wrong issuer"),
        () if claims["aud"] != json!([audience]) => Err("wrong audience"),
        () if claims["exp"].as_u64() < Some(UNIX_EPOCH.elapsed().unwrap().as_secs()) => {
            Err("expired")
        }
        () => Ok(claims),
    }
}

/// The name of the pod whose token this is, if the identity trusts its subject.
fn federated(identity: &str, token: &str, audience: &str) -> Result<String, &'static str> {
    let claims = verify(token, audience)?;
    let trusted = cloud()
        .trusts
        .get(identity)
        .is_some_and(|subject| claims["sub"] == **subject);
    trusted
        .then(|| pod_of(&claims))
        .ok_or("no matching federated identity record")
}

/// AKS has it at the API server's address, and tells the two apart by the name in the TLS greeting.
fn binding_proxy(request: &Request) -> Response {
    match request.server_name.as_deref() {
        Some(SNI_NAME) => exchange(request, BINDING_AUDIENCE),
        _ => Response::new(403, "this is the API server"),
    }
}

pub(crate) fn entra(request: &Request) -> Response {
    exchange(request, "api://AzureADTokenExchange")
}

/// Its access tokens read `CLIENT|POD|SCOPE|SERIAL`.
fn exchange(request: &Request, audience: &str) -> Response {
    delay_answer();
    let base = format!("https://{}/{TENANT}", request.header("host"));
    let path = request.path.split('?').next().unwrap_or_default();
    if path == format!("/{TENANT}/v2.0/.well-known/openid-configuration") {
        let token = format!("{base}/oauth2/v2.0/token");
        let authorize = format!("{base}/oauth2/v2.0/authorize");
        return Response::new(
            200,
            json!({"issuer": format!("{base}/v2.0"), "token_endpoint": token, "authorization_endpoint": authorize}),
        );
    }
    let refuse = |status, why: &str| {
        Response::new(
            status,
            json!({"error": "invalid_client", "error_description": format!("AADSTS70021: {why}")}),
        )
    };
    let client = request.form("client_id");
    // Microsoft's library for Go adds OpenID's own scopes.
    let scope = request
        .form("scope")
        .replace(" openid offline_access profile", "");
    let well_formed = request.method == "POST"
        && path == format!("/{TENANT}/oauth2/v2.0/token")
        && request.form("grant_type") == "client_credentials"
        && request.form("client_assertion_type")
            == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        && scope.ends_with("/.default");
    if !well_formed {
        return refuse(400, "not a client credentials request");
    }
    let pod = match federated(&client, &request.form("client_assertion"), audience) {
        Ok(pod) => pod,
        Err(why) => return refuse(401, why),
    };
    let mut cloud = cloud();
    let blip = cloud
        .blips
        .iter()
        .position(|id| *id == client)
        .map(|index| cloud.blips.remove(index));
    if cloud.down.contains(&client) || blip.is_some() {
        return refuse(503, "down for now");
    }
    let life = cloud.lives.get(&client).copied().unwrap_or(3600);
    let serial = cloud.exchanges.entry(client.clone()).or_default();
    *serial += 1;
    let token = format!("{client}|{pod}|{scope}|{serial}");
    let holder = Holder {
        identity: client,
        pod,
        scope,
    };
    cloud.holders.insert(token.clone(), holder);
    Response::new(
        200,
        json!({"token_type": "Bearer", "expires_in": life, "access_token": token}),
    )
}

/// It reads `ROLE|POD`.
fn session_token(role: String, pod: String) -> String {
    let token = format!("{role}|{pod}");
    let holder = Holder {
        identity: role,
        pod,
        scope: String::new(),
    };
    cloud().holders.insert(token.clone(), holder);
    token
}

fn agent(request: &Request) -> Response {
    delay_answer();
    let claims = match verify(request.header("authorization"), AGENT_AUDIENCE) {
        Ok(claims) if request.path == "/v1/credentials" => claims,
        refused => return Response::new(400, refused.err().unwrap_or("no such path")),
    };
    let Some(role) = cloud().associations.get(text(&claims["sub"])).cloned() else {
        return Response::new(404, "no association was found");
    };
    let credentials = json!({
        "AccessKeyId": "id",
        "SecretAccessKey": "key",
        "AccountId": role.split(':').nth(4),
        "Token": session_token(role.clone(), pod_of(&claims)),
        "Expiration": "2999-01-01T00:00:00Z",
    });
    Response::new(200, credentials)
}

pub(crate) fn sts(request: &Request) -> Response {
    delay_answer();
    let role = request.form("RoleArn");
    match federated(
        &role,
        &request.form("WebIdentityToken"),
        "sts.amazonaws.com",
    ) {
        Ok(pod) if request.form("Action") == "AssumeRoleWithWebIdentity" => Response::new(
            200,
            format!(
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>id</AccessKeyId>\
             <SecretAccessKey>key</SecretAccessKey><SessionToken>{}</SessionToken>\
             <Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
                session_token(role, pod)
            ),
        ),
        refused => Response::new(
            403,
            format!(
                "<ErrorResponse><Error><Code>AccessDenied</Code><Message>{refused:?}</Message></Error></ErrorResponse>"
            ),
        ),
    }
}

/// STS and IAM Credentials in one. The federated token is the pod's own, and an access token reads `EMAIL|POD`.
fn google(request: &Request) -> Response {
    const AUDIENCE: &str = "sts.googleapis.com";
    let refuse = |why: &str| {
        Response::new(
            400,
            json!({"error": "invalid_grant", "error_description": why}),
        )
    };
    if request.path == "/v1/token" {
        let token = request.form("subject_token");
        let well_formed = request.form("grant_type")
            == "urn:ietf:params:oauth:grant-type:token-exchange"
            && request.form("subject_token_type") == "urn:ietf:params:oauth:token-type:jwt"
            && request.form("audience") == format!("//iam.googleapis.com/{GOOGLE_POOL}");
        return match verify(&token, AUDIENCE) {
            Ok(_) if well_formed => Response::new(
                200,
                json!({"access_token": token, "token_type": "Bearer", "expires_in": 3600}),
            ),
            Ok(_) => refuse("not an exchange for this pool"),
            Err(why) => refuse(why),
        };
    }
    let email = request.path.strip_prefix("/v1/projects/-/serviceAccounts/");
    let Some(email) = email.and_then(|rest| rest.strip_suffix(":generateAccessToken")) else {
        return Response::new(404, "no such method");
    };
    match federated(
        email,
        request
            .header("authorization")
            .trim_start_matches("Bearer "),
        AUDIENCE,
    ) {
        Ok(pod) => Response::new(
            200,
            json!({"accessToken": format!("{email}|{pod}"), "expireTime": "2999-01-01T00:00:00Z"}),
        ),
        Err(why) => refuse(why),
    }
}
