//! Limits on a request that loads every skill, so that the costs of many unreviewed skills do not add up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_policy::settings::Size;

use super::{Found, Loaded, Source};
use crate::daemon::Daemon;
use crate::error::{Code, Result};

/// The skills of one request that stay in the cache.
const MAX_CACHED_BYTES: usize = 64 << 20;
/// Beyond this, only skills of up to `SMALL_SKILL_BYTES` stay, so that large ones cannot displace the ordinary ones.
const SMALL_CACHE_THRESHOLD_BYTES: usize = 32 << 20;
const SMALL_SKILL_BYTES: usize = 64 << 10;
const MAX_LOADED_BYTES: usize = 1 << 30;
const TIMEOUT: Duration = Duration::from_secs(20);

/// The user's own skills are exempt, so a project cannot keep them from being listed.
pub(super) struct ListingBudget {
    started_at: Instant,
    cached_bytes: usize,
    loaded_bytes: usize,
}

impl ListingBudget {
    pub fn new() -> Self {
        Self { started_at: Instant::now(), cached_bytes: 0, loaded_bytes: 0 }
    }

    /// Returns `Code::TooLarge` if no more work may be done for `found`.
    pub fn check_remaining(&self, found: &Found) -> Result {
        if found.source == Source::User
            || (self.loaded_bytes <= MAX_LOADED_BYTES && self.started_at.elapsed() <= TIMEOUT)
        {
            return Ok(());
        }
        let (size, seconds) = (Size(MAX_LOADED_BYTES as u64), TIMEOUT.as_secs());
        let message = format!(
            "it was not read in full, because one request may spend {size} and {seconds} s on a project's skills"
        );
        Err(Code::TooLarge.error(message, "Check it alone, with `blitz skills check SKILL`."))
    }

    pub fn load_skill(&mut self, daemon: &Daemon, found: &Found) -> Result<Arc<Loaded>> {
        self.check_remaining(found)?;
        let loaded = daemon.folders.load(&found.path)?;
        if found.source != Source::User {
            let cost = loaded.skill.load_cost_bytes;
            let limit = if cost <= SMALL_SKILL_BYTES { MAX_CACHED_BYTES } else { SMALL_CACHE_THRESHOLD_BYTES };
            self.loaded_bytes += cost;
            if self.cached_bytes + cost <= limit {
                self.cached_bytes += cost;
            } else {
                daemon.folders.forget(&found.path);
            }
        }
        Ok(loaded)
    }
}
