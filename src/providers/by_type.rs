//! Values that all of a process's pods share, such as pools of connections.

use std::sync::Arc;

use hyper::http::Extensions;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct ByType(Mutex<Extensions>);

impl ByType {
    /// The one value of this type. It outlives a reload of the configuration.
    pub(crate) fn get<T: Send + Sync + 'static>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let mut values = self.0.lock();
        values.get_or_insert_with(|| Arc::new(make())).clone()
    }
}
