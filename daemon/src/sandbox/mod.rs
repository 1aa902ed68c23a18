//! Sandboxes as the daemon holds them: planning one, booting it, keeping some ready, and choosing the backend.

mod backends;
mod blueprint;
mod cgroup;
mod handle;
mod images;
mod launcher;
mod monitor;
mod pool;
mod preload;
mod shelves;
mod startup_hooks;

pub use backends::Backends;
pub use blueprint::{Blueprint, Toolbox};
pub use handle::Sandbox;
pub use launcher::Launcher;
pub use monitor::Monitor;
pub use pool::{Lease, Pool};
pub use startup_hooks::HOOK_MODULES;
