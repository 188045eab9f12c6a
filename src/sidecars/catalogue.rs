//! The containers that Bookend knows by name: the built-in ones in `catalogue.yaml`, and the operator's.

use crate::model::config::catalogue::BUILT_IN;
pub use crate::model::config::catalogue::{Entry, Kind};
use crate::model::pod::{Container, Pod};
use crate::model::{limits, text};

pub const DEFAULT_ORDER: u8 = 50;

/// How the catalogue knows a container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sign {
    Name,
    Image,
    /// It may be a sidecar, and it may be the pod's own work.
    Inconclusive,
}

/// An image's name without its tag and its digest.
fn repository(image: &str) -> &str {
    let image = image.split('@').next().unwrap_or_default();
    match image.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => name,
        _ => image,
    }
}

impl Entry {
    fn matches_image(&self, image: &str) -> bool {
        if self.images.is_empty() {
            return false;
        }
        let name = repository(image);
        let slashes = name.rmatch_indices('/').take(limits::IMAGE_PARTS);
        let mut endings = slashes.map(|(at, _)| &name[at + 1..]).chain([name]);
        endings.any(|ending| {
            self.images
                .iter()
                .any(|pattern| text::matches(pattern, ending))
        })
    }

    /// Whether the container runs this entry's program, and not some other that its image holds or that is mounted.
    fn is_run_by(&self, container: &Container) -> bool {
        let Some(program) = container.program() else {
            return true;
        };
        let image_name = repository(&container.image).rsplit('/').next();
        let mut usual_names = image_name.into_iter().chain([self.name.as_str()]);
        let mut patterns = self.programs.iter();
        usual_names.any(|name| name.replace('_', "-") == program.replace('_', "-"))
            || patterns.any(|pattern| text::matches(pattern, program))
    }

    fn matches_name(&self, pod: &Pod, container: &str) -> bool {
        let patterns = if self.containers.is_empty() {
            std::slice::from_ref(&self.name)
        } else {
            &self.containers
        };
        let marked = |marker: &String| {
            let (key, value) = marker.split_once('=').unwrap_or((marker, "*"));
            // A pod may have tens of thousands of annotations, so this looks only where the key would be.
            let stem = key.split('*').next().unwrap_or_default();
            let fits_name = |key: &str| {
                let last_part = key.rsplit('/').next().unwrap_or(key);
                let before = container.strip_suffix(last_part);
                !self.named_after_marker || before.is_some_and(|before| before.ends_with('-'))
            };
            let most = if stem == key { 1 } else { limits::MARKER_KEYS };
            [&pod.metadata.labels, &pod.metadata.annotations]
                .into_iter()
                .any(|pairs| {
                    let near = pairs
                        .range(stem.to_owned()..)
                        .take_while(|pair| pair.0.starts_with(stem));
                    near.take(most).any(|pair| {
                        fits_name(pair.0)
                            && text::matches(key, pair.0)
                            && text::matches(value, pair.1)
                    })
                })
        };
        patterns
            .iter()
            .any(|pattern| text::matches(pattern, container))
            && (self.markers.is_empty() || self.markers.iter().any(marked))
    }
}

/// The operator's entries, and then the built-in ones that they do not replace.
fn entries(operator: &[Entry]) -> impl Iterator<Item = &Entry> {
    let built_in = BUILT_IN
        .iter()
        .filter(|entry| operator.iter().all(|own| own.name != entry.name));
    operator
        .iter()
        .chain(built_in)
        .filter(|entry| !entry.disabled)
}

/// The first entry that knows the container's name, or else its image.
pub(crate) fn recognise<'a>(
    operator: &'a [Entry],
    pod: &Pod,
    container: &Container,
) -> Option<(&'a Entry, Sign)> {
    let known_by = |sign| {
        let mut entries = entries(operator);
        let entry = match sign {
            Sign::Name => entries.find(|entry| entry.matches_name(pod, &container.name)),
            _ => entries.find(|entry| entry.matches_image(&container.image)),
        }?;
        let is_in_doubt = entry.may_be_main || (sign == Sign::Image && !entry.is_run_by(container));
        let has_second_sign = container.name.contains("sidecar");
        Some((
            entry,
            if is_in_doubt && !has_second_sign {
                Sign::Inconclusive
            } else {
                sign
            },
        ))
    };
    match known_by(Sign::Name) {
        None => known_by(Sign::Image),
        in_doubt @ Some((_, Sign::Inconclusive)) => known_by(Sign::Image).or(in_doubt),
        certain => certain,
    }
}

/// The entry for a container that is known to be a sidecar, as long as it is the entry's program.
pub(crate) fn of_sidecar<'a>(
    operator: &'a [Entry],
    pod: &Pod,
    sidecar: &Container,
) -> Option<&'a Entry> {
    let (entry, sign) = recognise(operator, pod, sidecar)?;
    (sign == Sign::Name || entry.is_run_by(sidecar)).then_some(entry)
}

/// The entry for a container, unless the catalogue is in doubt about it.
pub fn find<'a>(operator: &'a [Entry], pod: &Pod, container: &str) -> Option<&'a Entry> {
    let name_only = Container {
        name: container.into(),
        ..Container::default()
    };
    let (entry, sign) = recognise(
        operator,
        pod,
        pod.container(container).unwrap_or(&name_only),
    )?;
    (sign != Sign::Inconclusive).then_some(entry)
}
