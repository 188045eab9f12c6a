//! What a variable can hold, and all of a container's together. Pure.

use crate::model::limits;

pub(crate) fn add_size(size: usize, more: usize) -> Result<usize, String> {
    let size = size + more;
    if size > limits::ENVIRONMENT_BYTES {
        return Err(format!(
            "its secrets come to over {} KiB, and so large a container can keep plugins from registering with \
             containerd; give it large secrets as files",
            limits::ENVIRONMENT_BYTES >> 10
        ));
    }
    Ok(size)
}

pub(crate) fn check_passable(name: &str, value: &str) -> Result<(), String> {
    if value.contains('\0') {
        return Err("its value holds a NUL, which no variable can".into());
    }
    if name.len() + value.len() + 2 > limits::VARIABLE_BYTES {
        return Err(format!(
            "its value is over the {} bytes that Linux passes for a variable",
            limits::VARIABLE_BYTES
        ));
    }
    Ok(())
}
