//! Seeded property tests of the parsers and the policy.

/// Runs each function on the same few hundred random inputs, unless `SEED` and `PROPTEST_CASES` ask for others.
macro_rules! properties {
    ($($tests:tt)*) => {
        proptest::proptest! {
            #![proptest_config(proptest::test_runner::Config {
                rng_seed: proptest::test_runner::RngSeed::Fixed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap())),
                failure_persistence: None,
                ..Default::default()
            })]
            $($tests)*
        }
    };
}

mod hosts;
mod limits;
mod needs;
mod parsers;
mod sharing;
mod stricter;

use blitz_policy::skill::{Folder, Skill};
use blitz_policy::{Digest, Manifest, ManifestEntry};

/// A skill's folder in memory.
pub struct Files(Vec<(String, String)>, Manifest);

impl Files {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let entry = |text: &str| ManifestEntry::File { sha256: Digest::of(text), executable: false };
        let manifest = Manifest { files: files.iter().map(|(path, text)| (path.to_string(), entry(text))).collect() };
        Self(files.iter().map(|(path, text)| (path.to_string(), text.to_string())).collect(), manifest)
    }
}

impl Folder for Files {
    fn manifest(&self) -> &Manifest {
        &self.1
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        self.0.iter().find(|(each, _)| each == path).map(|(_, text)| text.clone().into()).ok_or("missing".into())
    }
}

pub fn skill(text: &str) -> Skill {
    Skill::load("tool", &Files::new(&[("SKILL.md", text), ("scripts/a.py", "print(1)")]))
}
