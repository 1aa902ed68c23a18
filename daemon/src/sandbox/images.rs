//! When a shelf's sandboxes start from an image of an interpreter that has done their imports.
//!
//! Copies of one image share its hash seed and memory layout, so one is made only once requests outrun the pool.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::Plan;
use blitz_bundles::layout::PYTHON_IMAGE;

use super::preload::{SourceFiles, get_module_name};

/// These take long enough to be worth it.
const HEAVY: [&str; 2] = ["numpy", "pandas"];

const MAX_AGE: Duration = Duration::from_secs(300);
const MAX_COPIES: u32 = 256;
/// The next one may be begun this many copies before the end.
const LEAD: u32 = 48;
/// How many requests must have found the shelf empty, each this soon after the last.
const MISSES: u32 = 2;
const MISS_MEMORY: Duration = Duration::from_secs(10);
const MAX_FAILURES: u32 = 3;
/// Now and then a new process has the image's addresses by chance. So many times in a row, it is the image's fault.
const MAX_REFUSALS: u32 = 3;

/// `statements` import only listed modules.
pub fn may_have(statements: &[String]) -> bool {
    let mut packages = statements.iter().filter_map(|statement| get_module_name(statement).split('.').next());
    packages.any(|package| HEAVY.contains(&package))
}

pub struct Image {
    pub file: File,
    pub source_files: Arc<SourceFiles>,
}

pub struct Images {
    /// With when it was made, and how often it has been used.
    current: Option<(Arc<Image>, Instant, u32)>,
    misses: u32,
    last_miss: Instant,
    is_making: bool,
    /// Since one was last restored.
    failures: u32,
    /// How often in a row the current one could not be restored.
    refusals: u32,
}

impl Images {
    pub fn new(plan: &Plan) -> Self {
        let is_possible = plan.entries.iter().any(|entry| entry.target() == PYTHON_IMAGE);
        let failures = if is_possible { 0 } else { MAX_FAILURES };
        Self { current: None, misses: 0, last_miss: Instant::now(), is_making: false, failures, refusals: 0 }
    }

    pub fn expire(&mut self) {
        if self.current.take_if(|(_, made, copies)| made.elapsed() > MAX_AGE || *copies >= MAX_COPIES).is_some() {
            self.misses = 0;
        }
    }

    /// Notes a request that found no sandbox, and says whether there is an image to start one from.
    pub fn miss(&mut self) -> bool {
        self.misses = if self.last_miss.elapsed() < MISS_MEMORY { self.misses + 1 } else { 1 };
        self.last_miss = Instant::now();
        self.current.is_some()
    }

    pub fn take(&mut self) -> Option<Arc<Image>> {
        self.expire();
        let (file, _, copies) = self.current.as_mut()?;
        *copies += 1;
        // Only misses from now on call for a successor.
        if *copies == MAX_COPIES - LEAD {
            self.misses = 0;
        }
        Some(file.clone())
    }

    /// True if the caller is now to make one, and to say how that went.
    pub fn begin(&mut self) -> bool {
        let is_due = self.current.as_ref().is_none_or(|(.., copies)| *copies >= MAX_COPIES - LEAD);
        let begins = is_due && self.misses >= MISSES && self.failures < MAX_FAILURES && !self.is_making;
        self.is_making |= begins;
        begins
    }

    /// Then the shelf is not filled, since that would soon be quicker.
    pub fn is_awaited(&self) -> bool {
        self.is_making && self.current.is_none()
    }

    pub fn made(&mut self, image: Option<Image>) {
        self.failures += u32::from(image.is_none());
        self.current = image.map(|file| (Arc::new(file), Instant::now(), 0)).or(self.current.take());
        (self.misses, self.is_making) = (0, false);
    }

    /// One that cannot be restored may be out of date, and is dropped.
    pub fn used(&mut self, image: &Arc<Image>, worked: bool) {
        if worked {
            (self.failures, self.refusals) = (0, 0);
        } else if self.current.as_ref().is_some_and(|(current, ..)| Arc::ptr_eq(current, image)) {
            self.refusals += 1;
            if self.refusals == MAX_REFUSALS {
                (self.current, self.refusals, self.failures) = (None, 0, self.failures + 1);
            }
        }
    }

    pub fn has_one(&self) -> bool {
        self.current.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_image() -> Images {
        let (last_miss, current) = (Instant::now(), None);
        let mut images = Images { current, misses: 0, last_miss, is_making: false, failures: 0, refusals: 0 };
        assert_eq!([images.miss(), images.begin(), images.miss(), images.begin()], [false, false, false, true]);
        images.made(Some(Image { file: tempfile::tempfile().unwrap(), source_files: Arc::default() }));
        images
    }

    #[test]
    fn under_load_a_successor_is_begun_before_the_last_copy_and_otherwise_none_is() {
        let mut images = with_image();
        let begun = (1..=MAX_COPIES).find(|_| images.miss() && images.take().is_some() && images.begin());
        assert!(begun.is_some_and(|copies| (MAX_COPIES - LEAD..MAX_COPIES).contains(&copies)));

        let mut images = with_image();
        assert_eq!(std::iter::from_fn(|| images.take()).count(), MAX_COPIES as usize);
        assert!(!images.begin());
    }

    #[test]
    fn an_image_outlasts_chance_failures_but_not_a_row_of_them() {
        let mut images = with_image();
        for worked in [false, false, true, false, false, false] {
            let image = images.take().unwrap();
            images.used(&image, worked);
        }
        assert!(!images.has_one());
    }
}
