//! What the worker is told of the configuration, and which names it may have looked up.

use url::Url;

use crate::clients::tls;
use crate::model::config::Config;
use crate::providers::wall::messages::Settings;

/// The variables that the worker inherits. It has no other.
pub(super) const PROXY_VARIABLES: [&str; 8] = [
    "ALL_PROXY",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "all_proxy",
    "https_proxy",
    "http_proxy",
    "no_proxy",
];

/// It reads the operator's files.
pub(super) fn of(config: &Config) -> Settings {
    let paths = [
        &config.vault.ca_file,
        &config.vault.client_cert_file,
        &config.vault.client_key_file,
        &config.azure.ca_file,
        &config.aws.ca_file,
    ];
    let files = paths.into_iter().flatten().map(|path| {
        let content = tls::read(path).map_err(|error| format!("{error:#}"));
        (path.clone(), content)
    });
    Settings {
        vault: config.vault.clone(),
        azure_ca_file: config.azure.ca_file.clone(),
        aws_ca_file: config.aws.ca_file.clone(),
        files: files.collect(),
    }
}

/// Whether the configuration or the daemon's own variables name this host.
pub(super) fn names_host(config: &Config, host: &str) -> bool {
    let vault = &config.vault;
    let mut listed = vault
        .address
        .iter()
        .chain(&vault.allowed_addresses)
        .chain(&vault.allowed_proxies);
    let mut proxies = PROXY_VARIABLES
        .iter()
        .filter_map(|name| std::env::var(name).ok());
    listed.any(|address| address.url().host_str() == Some(host))
        || proxies.any(|proxy| host_of_proxy(&proxy).as_deref() == Some(host))
}

/// Its scheme may be left out.
fn host_of_proxy(proxy: &str) -> Option<String> {
    let (_scheme, rest) = proxy.split_once("://").unwrap_or(("", proxy));
    let url = Url::parse(&format!("http://{rest}")).ok()?;
    url.host_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config;

    #[test]
    fn the_settings_cross_the_wall_whole() {
        for text in [
            "",
            "vault: {address: 'https://v:8200/', allowedAddresses: ['http://w'], caFile: /none, renderInterval: 1.5s, \
             authType: jwt, defaultTemplate: json, ownReads: {secrets: [a]}, env: {enabled: true, role: r}}",
        ] {
            let sent = of(&config::parse(text.as_bytes()).unwrap());
            let json = serde_json::to_string(&sent).unwrap();
            assert!(serde_json::from_str::<Settings>(&json).unwrap() == sent);
        }
    }

    #[test]
    fn only_the_operators_hosts_are_named() {
        let text = "vault: {address: 'https://V:8200', allowedProxies: ['http://proxy']}";
        let config = config::parse(text.as_bytes()).unwrap();
        assert_eq!(
            ["v", "proxy", "v.other"].map(|host| names_host(&config, host)),
            [true, true, false]
        );
        for proxy in ["proxy:3128", "https://user:secret@Proxy/"] {
            assert_eq!(host_of_proxy(proxy).as_deref(), Some("proxy"));
        }
    }
}
