//! The messages of ttrpc and NRI, generated from `proto/`.

include!(concat!(env!("OUT_DIR"), "/nri.rs"));

impl Sandbox {
    /// The host's path of the pod's network namespace, if it has one of its own.
    pub fn network_namespace(&self) -> Option<&str> {
        let network = self
            .linux
            .as_ref()?
            .namespaces
            .iter()
            .find(|namespace| namespace.kind == "network")?;
        Some(network.path.as_str()).filter(|path| !path.is_empty())
    }
}

impl Container {
    /// Its size in NRI's messages. It is known only at its creation.
    pub(crate) fn bytes(&self) -> usize {
        self.encoded_bytes.try_into().unwrap_or(usize::MAX >> 1)
    }

    /// Each variable's name and value.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.env.iter().filter_map(|pair| {
            let pair = String::from_utf8_lossy(pair);
            let (name, value) = pair.split_once('=')?;
            Some((name.into(), value.into()))
        })
    }

    /// Whether this variable names a file in one of the container's mounts.
    pub fn has_mounted_file(&self, variable: &str) -> bool {
        let file = self.env.iter().find_map(|pair| {
            str::from_utf8(pair)
                .ok()?
                .strip_prefix(variable)?
                .strip_prefix('=')
        });
        file.is_some_and(|file| {
            self.mounts
                .iter()
                .any(|mount| std::path::Path::new(file).starts_with(&mount.destination))
        })
    }
}
