//! What to do with a request to the metadata address, from its path and query alone.

use percent_encoding::percent_decode_str;

use crate::model::limits;

#[derive(Debug, Eq, PartialEq)]
pub enum Route {
    Token {
        client: String,
        resource: String,
    },
    Ready,
    /// Send it on to the real service, as it is.
    Pass,
    Reject(u16, &'static str),
}

/// `default_client` is the ServiceAccount's.
pub fn route(path: &str, query: &str, default_client: &str) -> Route {
    let decoded = percent_decode_str(path)
        .decode_utf8_lossy()
        .to_ascii_lowercase();
    let parts: Vec<_> = decoded.split('/').filter(|part| !part.is_empty()).collect();
    // The real service may read a path more loosely than we do. So only a path with nothing to interpret is passed,
    // and none that has the word anywhere in it.
    let plain = |part: &&str| {
        !part.ends_with('.')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match parts[..] {
        ["metadata", "identity", "oauth2", last, ..] if last.starts_with("token") => {
            token(query, default_client)
        }
        [first, ..] if first.starts_with("readyz") => Route::Ready,
        _ if decoded.contains("identity") => {
            Route::Reject(404, "only /metadata/identity/oauth2/token is served")
        }
        _ if path.starts_with('/') && !path.contains('%') && parts.iter().all(plain) => Route::Pass,
        _ => Route::Reject(400, "the path may hold only letters, digits and - _ . /"),
    }
}

fn token(query: &str, default_client: &str) -> Route {
    let parameter = |name: &str| {
        let found = url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name);
        found
            .map(|(_, value)| value.into_owned())
            .filter(|value| !value.is_empty())
    };
    let client = parameter("client_id").unwrap_or_else(|| default_client.into());
    match parameter("resource") {
        _ if client.is_empty() => Route::Reject(
            400,
            "The client_id parameter or AZURE_CLIENT_ID (the ServiceAccount's client-id annotation) must be set",
        ),
        None => Route::Reject(400, "The resource parameter is required."),
        Some(resource) if resource.len().max(client.len()) > limits::VALUE_BYTES => {
            Route::Reject(400, "client_id or resource is too long")
        }
        Some(resource) => Route::Token { client, resource },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOKEN: &str = "/metadata/identity/oauth2/token";

    #[test]
    fn token_requests_are_read_as_the_proxy_reads_them() {
        let want = |client: &str| Route::Token {
            client: client.into(),
            resource: "https://r/".into(),
        };
        for path in [
            TOKEN,
            "/METADATA/identity/oauth2/token/",
            "/metadata/identity/oauth2/tokens",
            "//metadata/Identity/oauth2/%74oken",
        ] {
            assert_eq!(
                route(
                    path,
                    "api-version=1&resource=https%3A%2F%2Fr%2F&object_id=x",
                    "own"
                ),
                want("own"),
                "{path}"
            );
        }
        assert_eq!(
            route(TOKEN, "resource=https://r/&client_id=other", "own"),
            want("other")
        );
        assert!(
            matches!(route(TOKEN, "", ""), Route::Reject(400, why) if why.contains("client_id"))
        );
        assert!(
            matches!(route(TOKEN, "resource=", "own"), Route::Reject(400, why) if why.contains("resource"))
        );
        assert_eq!(route("/readyz", "", ""), Route::Ready);
    }

    #[test]
    fn other_paths_pass_only_when_they_are_plain() {
        for path in [
            "/",
            "/metadata/instance",
            "/metadata/instance/network/interface/0/ipv4/",
            "/metadata/scheduledevents",
        ] {
            assert_eq!(
                route(path, "api-version=2021-02-01", ""),
                Route::Pass,
                "{path}"
            );
        }
        for path in [
            "/metadata/identity/info",
            "/metadata/instance/../identity/oauth2/token",
            "/metadata/%2569dentity/oauth2/token",
            "/metadata/ıdentity",
            "/metadata\\x",
            "/metadata/IDENTI~1",
            "/a;b",
            "*",
            "",
        ] {
            assert!(matches!(route(path, "", ""), Route::Reject(..)), "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_spelling_of_an_identity_path_is_passed(styles in prop::collection::vec(0..12u8, TOKEN.len())) {
            let spell = |(c, style): (char, u8)| match (c, style) {
                (_, 0) => format!("%{:02x}", c as u8),
                (_, 1) => format!("%25{:02X}", c as u8),
                (_, 2) => format!("%u00{:02x}", c as u8),
                ('/', 3) => "//".into(),
                ('/', 4) => "/./".into(),
                ('/', 5) => "/x/../".into(),
                ('/', 6) => "\\".into(),
                (_, 3..6) => c.to_ascii_uppercase().into(),
                _ => c.into(),
            };
            let path: String = TOKEN.chars().zip(styles).map(spell).collect();
            prop_assert_ne!(route(&path, "resource=r", "c"), Route::Pass);
        }
    }
}
