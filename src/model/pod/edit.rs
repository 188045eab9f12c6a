//! Changes to a copy of a pod: what a webhook has put in is taken out, and what the daemon has seen is noted.

use super::{Container, Pod};

impl Pod {
    pub(crate) fn all_containers_mut(&mut self) -> impl Iterator<Item = &mut Container> {
        let init = self.spec.init_containers.iter_mut();
        init.chain(&mut self.spec.containers)
    }

    /// Marks the containers that kubelet may restart for a new image, given the last version of the pod that was seen.
    pub(crate) fn note_changed_images(&mut self, earlier: Option<&Self>) {
        let generation = std::mem::take(&mut self.metadata.generation);
        let mut statuses = self.status.container_statuses.iter();
        let has_run = statuses.any(|status| !status.container_id.is_empty());
        for (index, container) in self.spec.containers.iter_mut().enumerate() {
            let before = earlier.and_then(|pod| pod.spec.containers.get(index));
            container.image_may_have_changed = match before {
                Some(before) => before.image_may_have_changed || before.image != container.image,
                None => has_run && generation != 1,
            };
        }
    }

    /// Says whether it had any of them.
    pub(crate) fn remove_containers(&mut self, names: &[&str]) -> bool {
        let before = self.all_containers().count();
        for list in [&mut self.spec.init_containers, &mut self.spec.containers] {
            list.retain(|container| !names.contains(&container.name.as_str()));
        }
        self.all_containers().count() < before
    }

    /// Removes the volumes with such a name, their mounts, and these variables from the containers that had a mount.
    /// Says whether it had such a volume.
    pub(crate) fn remove_volumes(
        &mut self,
        is_named: impl Fn(&str) -> bool,
        variables: &[&str],
    ) -> bool {
        for container in self.all_containers_mut() {
            if container.mounts_volume(&is_named) {
                container
                    .volume_mounts
                    .retain(|mount| !is_named(&mount.name));
                container
                    .env
                    .retain(|variable| !variables.contains(&variable.name.as_str()));
            }
        }
        let before = self.spec.volumes.len();
        self.spec.volumes.retain(|volume| !is_named(&volume.name));
        self.spec.volumes.len() < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    fn is_marked(pod: &Pod) -> bool {
        pod.spec.containers[0].image_may_have_changed
    }

    #[test]
    fn a_change_of_image_is_remembered_even_if_it_is_undone() {
        let mut earlier = None;
        for (image, want) in [
            ("a", false),
            ("a", false),
            ("b", true),
            ("a", true),
            ("a", true),
        ] {
            let mut pod: Pod = from_yaml(&format!("spec: {{containers: [{{image: {image}}}]}}"));
            pod.note_changed_images(earlier.as_ref());
            assert_eq!(is_marked(&pod), want);
            earlier = Some(pod);
        }
    }

    #[test]
    fn a_pod_that_has_run_unseen_may_have_changed_unless_its_spec_is_the_first() {
        for (generation, id, want) in [
            (1, "id", false),
            (2, "id", true),
            (0, "id", true),
            (2, "''", false),
        ] {
            let mut pod: Pod = from_yaml(&format!(
                "{{metadata: {{generation: {generation}}}, spec: {{containers: [{{}}]}},
                  status: {{containerStatuses: [{{containerID: {id}}}]}}}}"
            ));
            pod.note_changed_images(None);
            assert_eq!(is_marked(&pod), want, "{generation} {id}");
        }
    }
}
