//! Applies the agent's own configuration files, from `agent-configmap`, to a pod's setup. Pure. The core never does.

mod section;

use std::net::SocketAddrV4;

use self::section::{Section, Setting};
use super::annotations::Annotations;
use super::paths::clean;
use super::plan::{self, Login};
use super::secrets::{Place, SecretFile};
use super::setup::{Files, Listener, Method, Setup, Tls, TokenUse};
use super::template::Template;
use super::view::{InEmptyDir, View};
use super::{command, hcl};
use crate::model::pod::Pod;
use crate::model::{config, limits, text};
use crate::providers::mistake::Mistake;

/// The agent keeps its token here, where no other container sees it.
const HOMES: [&str; 2] = ["/home/vault/", "/home/openbao/"];

pub(crate) enum Incomplete {
    /// Try again with these files too.
    Unread(Vec<String>),
    Wrong(Mistake),
}

/// The setup with its configuration files applied, and with the text of its template files.
pub(crate) fn complete(
    stored: &Setup,
    pod: &Pod,
    config: &config::Vault,
    files: &Files,
) -> Result<Setup, Incomplete> {
    let mut setup = stored.clone();
    require(files, stored.agent.config_files.iter())?;
    for path in &stored.agent.config_files {
        let name = path.rsplit('/').next().unwrap_or(path);
        apply(name, &files[path].0, pod, config, &mut setup).map_err(Incomplete::Wrong)?;
    }
    require(files, setup.agent.paths().into_iter())?;
    for (index, path) in &setup.agent.sources {
        let Some(file) = setup.secrets.files.get_mut(*index) else {
            continue;
        };
        let template = &mut file.template;
        template.text = template_text(&files[path].0)
            .map_err(|why| Incomplete::Wrong(format!("{}: {why}", template.name).into()))?;
    }
    let templates = setup.secrets.files.iter().map(|file| &file.template);
    let bytes: usize = templates.map(|template| template.text.len()).sum();
    let most = limits::ALL_TEMPLATES_BYTES;
    if bytes > most {
        let why = format!("the pod's templates come to {bytes} bytes, and the limit is {most}");
        return Err(Incomplete::Wrong(why.into()));
    }
    Ok(setup)
}

fn require<'a>(files: &Files, paths: impl Iterator<Item = &'a String>) -> Result<(), Incomplete> {
    let unread: Vec<_> = paths
        .filter(|path| !files.contains_key(*path))
        .cloned()
        .collect();
    if unread.is_empty() {
        Ok(())
    } else {
        Err(Incomplete::Unread(unread))
    }
}

fn template_text(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() > limits::TEMPLATE_BYTES {
        return Err(format!(
            "it is over the limit of {} bytes",
            limits::TEMPLATE_BYTES
        ));
    }
    String::from_utf8(bytes.into()).map_err(|_| "it is not UTF-8".into())
}

/// A later file overrides an earlier one, and its templates replace those with the same destinations.
fn apply(
    name: &str,
    bytes: &[u8],
    pod: &Pod,
    config: &config::Vault,
    setup: &mut Setup,
) -> Result<(), Mistake> {
    let mut file = File {
        name,
        pod,
        config,
        setup,
    };
    let applied = match hcl::parse(bytes) {
        Ok(items) => file.top(Section::new(1, &items)),
        Err(why) => Err(why.into()),
    };
    let key = Annotations(pod).key("agent-configmap");
    applied.map_err(|why| why.after(format!("{key}: {name}, ")))
}

struct File<'a> {
    name: &'a str,
    pod: &'a Pod,
    config: &'a config::Vault,
    setup: &'a mut Setup,
}

fn at<W: Into<Mistake>>(line: usize) -> impl Fn(W) -> Mistake {
    move |why| why.into().within(format!("line {line}"))
}

impl File<'_> {
    fn top(&mut self, mut top: Section<'_>) -> Result<(), Mistake> {
        top.ignore(
            "exit_after_auth pid_file telemetry disable_idle_connections disable_keep_alives",
        );
        top.ignore("log_level log_format log_file log_rotate_bytes log_rotate_duration log_rotate_max_files");
        let tls = self.vault(top.block("vault")?)?;
        self.auto_auth(top.block("auto_auth")?, tls)?;
        self.template_config(top.block("template_config")?)?;
        let mut commands = Vec::new();
        for mut template in top.blocks("template")? {
            let line = template.line;
            let words = command_of(&mut template)?;
            commands.push((line, self.template(template)?, words));
        }
        // A `chmod` may name a file that comes later.
        for (line, index, words) in commands.into_iter().filter(|(.., words)| !words.is_empty()) {
            command::add(self.setup, index, &words, self.pod, self.config)
                .map_err(|why| at(line)(why.within("command")))?;
        }
        self.listener(&mut top)?;
        top.finish()
    }

    /// The injector passes the address and the annotations on TLS as variables, and those override this block.
    fn vault(&mut self, mut block: Section<'_>) -> Result<Tls, Mistake> {
        block.ignore("address tls_skip_verify retry");
        self.setup.secrets.target.namespace = block.text("namespace")?.unwrap_or_default();
        let annotated = plan::annotated_tls(Annotations(self.pod))?;
        let folder = block.text("ca_path")?.map(|folder| format!("{folder}/"));
        let tls = Tls {
            authority: annotated.authority.or(block.text("ca_cert")?).or(folder),
            certificate: annotated.certificate.or(block.text("client_cert")?),
            key: annotated.key.or(block.text("client_key")?),
            server_name: annotated.server_name.or(block.text("tls_server_name")?),
            trusts_only_ca_file: false,
        };
        block.finish().map(|()| tls)
    }

    fn auto_auth(&mut self, mut block: Section<'_>, tls: Tls) -> Result<(), Mistake> {
        let method = block.typed_blocks("method")?.pop();
        let (kind, method) =
            method.ok_or_else(|| at(block.line)("there is no auto_auth with a method"))?;
        self.method(&kind, method, tls)?;
        for (kind, sink) in block
            .typed_blocks("sink")?
            .into_iter()
            .chain(block.typed_blocks("sinks")?)
        {
            self.sink(&kind, sink)?;
        }
        block.finish()
    }

    fn method(&mut self, kind: &str, mut block: Section<'_>, mut tls: Tls) -> Result<(), Mistake> {
        let line = block.line;
        Method::check_kind(kind).map_err(at(line))?;
        block.ignore("min_backoff max_backoff exit_on_err");
        if let Some(namespace) = block.text("namespace")? {
            self.setup.secrets.target.namespace = namespace;
        }
        let mount = block.parsed("mount_path", "a path such as auth/kubernetes", clean)?;
        let mount = plan::listed_auth_path(mount.unwrap_or(format!("auth/{kind}")), self.config);
        self.setup.secrets.auth_path =
            mount.map_err(|why| at(line)(format!("mount_path: {why}")))?;

        let mut options = block.block("config")?;
        options.ignore("remove_jwt_after_reading remove_secret_id_file_after_reading reload");
        let mut login = Login::new(kind, |key| key.into());
        for key in Login::options_of(kind) {
            login
                .options
                .extend(options.text(key)?.map(|value| (*key, value)));
        }
        login.add_certificate_to(&mut tls);
        login.apply(self.pod, self.setup).map_err(at(line))?;
        let names_authority = tls.authority.is_some();
        plan::apply_tls(tls, self.pod, self.config, self.setup).map_err(at(line))?;
        self.setup.agent.tls.trusts_only_ca_file =
            names_authority && self.setup.agent.tls.authority.is_none();
        options.finish()?;
        block.finish()
    }

    fn sink(&mut self, kind: &str, mut block: Section<'_>) -> Result<(), Mistake> {
        let mut options = block.block("config")?;
        let path = options.setting("path")?.filter(|_| kind == "file");
        let path = path.ok_or_else(|| at(block.line)("a sink has to be a file, with a path"))?;
        let mode = options.mode("mode")?;
        let is_in_home = HOMES.iter().any(|home| path.text.starts_with(home));
        match self.place(path) {
            Err(_) if is_in_home => {}
            place => self
                .add_sink(place?, mode)
                .map_err(|why| path.mistake(&why))?,
        }
        options.finish()?;
        block.finish()
    }

    fn add_sink(&mut self, place: Place, mode: Option<u32>) -> Result<(), String> {
        let agent = &mut self.setup.agent;
        let known = agent.token_files.iter().position(|file| *file == place);
        let index = known.unwrap_or(agent.token_files.len());
        if index >= limits::VAULT_FOLDERS {
            return Err(format!(
                "there are more than {} sinks, the limit",
                limits::VAULT_FOLDERS
            ));
        }
        if known.is_none() {
            agent.token_files.push(place);
        }
        agent.token_modes.remove(&index);
        agent.token_modes.extend(mode.map(|mode| (index, mode)));
        Ok(())
    }

    /// Where a file that the agent writes goes: in an emptyDir that it shares with a container, or in a secrets folder.
    fn place(&mut self, path: Setting<'_>) -> Result<Place, String> {
        let secrets = &self.setup.secrets;
        let view = View {
            pod: self.pod,
            secrets,
        };
        if let Some(place) = self.setup.place_in_secrets(path.text) {
            return Ok(place);
        }
        let Some(InEmptyDir { at, folder, name }) = view.in_empty_dir(path.text) else {
            return Err(path.mistake(&format!(
                "must be inside {}, or in an emptyDir that agent-copy-volume-mounts gives the agent; see secret-volume-path",
                secrets.folders.join(" or ")
            )));
        };
        view.check_size(&folder.volume)
            .map_err(|why| path.mistake(&why))?;
        let known = secrets.folders.iter().position(|known| *known == at);
        let index = known.unwrap_or(secrets.folders.len());
        if index >= limits::VAULT_FOLDERS {
            return Err(path.mistake(&format!(
                "there are more than {} folders, the limit",
                limits::VAULT_FOLDERS
            )));
        }
        if known.is_none() {
            self.setup.secrets.folders.push(at);
            self.setup.agent.empty_dirs.insert(index, folder);
        }
        Ok(Place {
            folder: index,
            path: name,
        })
    }

    fn template_config(&mut self, mut block: Section<'_>) -> Result<(), Mistake> {
        block.ignore("exit_on_retry_failure max_connections_per_host");
        let secrets = &mut self.setup.secrets;
        let interval = block.parsed("static_secret_render_interval", "a duration", |value| {
            text::duration(value).ok()
        })?;
        if let Some(interval) = interval.filter(|interval| !interval.is_zero()) {
            secrets.interval = interval.max(limits::VAULT_INTERVAL);
        }
        let threshold = block.parsed("lease_renewal_threshold", "from 0 to 1", plan::fraction)?;
        secrets.threshold = threshold
            .filter(|share| *share > 0.0)
            .unwrap_or(secrets.threshold);
        block.finish()
    }

    /// Gives the file's index.
    fn template(&mut self, mut block: Section<'_>) -> Result<usize, Mistake> {
        let line = block.line;
        block.ignore("create_dest_dirs command_timeout wait");
        let destination = block
            .setting("destination")?
            .ok_or_else(|| at(line)("the template has no destination"))?;
        let place = self.place(destination)?;
        let source = block.text("source")?;
        let text = match (block.long_text("contents")?, &source) {
            (Some(contents), None) => {
                template_text(contents.text.as_bytes()).map_err(|why| contents.mistake(&why))?
            }
            (None, Some(_)) => String::new(),
            _ => {
                return Err(at(line)("the template needs either contents or a source"));
            }
        };
        let file = SecretFile {
            mode: block.mode("perms")?,
            template: Template {
                name: format!(
                    "{}: {}, line {line}",
                    Annotations(self.pod).key("agent-configmap"),
                    self.name
                ),
                text,
                left: block.text("left_delimiter")?,
                right: block.text("right_delimiter")?,
                strict: block.flag("error_on_missing_key")? == Some(true),
                dot: None,
            },
            place,
        };
        let has_backup = block.flag("backup")? == Some(true);
        block.finish()?;

        let Setup { secrets, agent } = &mut *self.setup;
        let index = secrets
            .files
            .iter()
            .position(|earlier| earlier.place == file.place)
            .unwrap_or(secrets.files.len());
        if index >= limits::VAULT_FILES {
            return Err(at(line)(format!(
                "there are more than {} templates, the limit",
                limits::VAULT_FILES
            )));
        }
        match secrets.files.get_mut(index) {
            Some(earlier) => *earlier = file,
            None => secrets.files.push(file),
        }
        agent.commands.retain(|command| command.file != index);
        agent.backups.remove(&index);
        agent.backups.extend(has_backup.then_some(index));
        agent.sources.remove(&index);
        agent.sources.extend(source.map(|path| (index, path)));
        Ok(index)
    }

    fn listener(&mut self, top: &mut Section<'_>) -> Result<(), Mistake> {
        let mut token = TokenUse::Never;
        for mut block in [top.block("cache")?, top.block("api_proxy")?] {
            token = block
                .parsed(
                    "use_auto_auth_token",
                    "true, false or force",
                    TokenUse::parse,
                )?
                .unwrap_or(token);
            block.finish()?;
        }
        self.setup.agent.listener = None;
        for (kind, mut block) in top.typed_blocks("listener")? {
            let line = block.line;
            block.ignore("agent_api");
            let on_loopback = |address: &str| {
                address
                    .replace("localhost", "127.0.0.1")
                    .parse()
                    .ok()
                    .filter(|at: &SocketAddrV4| at.ip().octets() == [127, 0, 0, 1])
            };
            let port = block
                .parsed("address", "a port of 127.0.0.1", on_loopback)?
                .map_or(plan::LISTENER_PORT, |address| address.port());
            if kind != "tcp"
                || block.flag("tls_disable")? != Some(true)
                || self.setup.agent.listener.is_some()
            {
                return Err(at(line)(
                    "there can be one listener, of the type tcp and with tls_disable",
                ));
            }
            block.finish()?;
            self.setup.agent.listener =
                plan::listener(self.pod, self.setup, Listener { port, token }).map_err(at(line))?;
        }
        Ok(())
    }
}

fn command_of<'a>(template: &mut Section<'a>) -> Result<Vec<&'a str>, Mistake> {
    let mut exec = template.block("exec")?;
    exec.ignore("timeout");
    let words = [template.words("command")?, exec.words("command")?]
        .into_iter()
        .rfind(|words| !words.is_empty());
    exec.finish().map(|()| words.unwrap_or_default())
}

#[cfg(test)]
mod tests;
