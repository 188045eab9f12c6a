//! Times the phases of a long command.

use std::sync::Mutex;
use std::time::{Duration, Instant};

static FINISHED: Mutex<Vec<(String, Duration)>> = Mutex::new(Vec::new());

pub fn timed<T>(name: &str, work: impl FnOnce() -> T) -> T {
    println!("{name}: starting");
    let began = Instant::now();
    let result = work();
    let phase = (name.into(), began.elapsed());
    FINISHED.lock().unwrap().push(phase);
    result
}

/// In the order in which they ended.
pub fn print() {
    println!("\nPhases, of which some overlap:");
    for (name, time) in FINISHED.lock().unwrap().iter() {
        println!("{:6} s  {name}", time.as_secs());
    }
}
