//! What comes from a registry leads nowhere outside a skill, and eval cases read alike however they were saved.

use std::path::{Component, Path};

use blitz_policy::evals::{Content, Expected, Playbook};
use blitz_policy::registry::{Index, entry_path, is_older};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::Files;

const PATH: &[&str] = &["/", "/", ".", "..", "a", "1", "é", ".git", ".GIT", ".blitz", "C:", "\0", " ", "-"];
const TOML: &[&str] = &["name", "args", "[[case]]", " = ", "'a'", "['a']", "\n", "expect", ".", "files", "{", "}", "1"];

fn text_of(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(select(pieces), 0..7).prop_map(|pieces| pieces.concat())
}

fn is_inside(path: &str) -> bool {
    let is_plain =
        |part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git") && name != ".blitz");
    !path.is_empty() && Path::new(path).components().all(is_plain)
}

fn entry(name: &str, version: &str) -> Value {
    json!({"name": name, "version": version, "archive_url": "a", "sha256": "0".repeat(64)})
}

properties! {
    #[test]
    fn an_entry_stays_inside_and_has_one_spelling(name in text_of(PATH)) {
        if let Ok(Some(path)) = entry_path(&name) {
            prop_assert!(is_inside(&path));
            prop_assert_eq!(entry_path(&path), Ok(Some(path)));
        }
    }

    #[test]
    fn an_offered_name_or_version_is_one_harmless_part_of_a_path(name in text_of(PATH), version in text_of(PATH)) {
        let file = json!({"version": 1, "skills": [entry(&name, "1"), entry("b", &version), 7, entry("good", "1")]});
        let index = Index::parse(format!("\u{feff}{file}\r\n").as_bytes()).unwrap();
        prop_assert!(index.skills.contains_key("good"));
        for part in index.skills.values().flatten().flat_map(|offer| [&offer.name, &offer.version]) {
            prop_assert!(is_inside(part) && !part.contains(['/', '\0']));
        }
    }

    #[test]
    fn the_newest_version_goes_by_number_in_any_order(versions in prop::collection::vec((0..12u8, 0..12u8), 1..6)) {
        let spelled = |(major, minor): &(u8, u8)| format!("{major}.{minor}");
        let entries = Vec::from_iter(versions.iter().map(|each| entry("a", &spelled(each))));
        let index = Index::parse(json!({"version": 1, "skills": entries}).to_string().as_bytes()).unwrap();
        let newest = versions.iter().max().unwrap();
        prop_assert_eq!(&index.skills["a"].last().unwrap().version, &spelled(newest));
        prop_assert_eq!(is_older(&spelled(&versions[0]), &spelled(newest)), versions[0] < *newest);
    }

    #[test]
    fn a_playbook_reads_alike_with_a_bom_and_crlf(more in text_of(TOML)) {
        let text = format!("trigger = '''\na\nb'''\nscripts = ['a']\n[[case]]\n{more}");
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        prop_assert_eq!(Playbook::parse(saved.as_bytes(), "a"), Playbook::parse(text.as_bytes(), "a"));
    }

    #[test]
    fn only_equal_bytes_meet_an_exact_expectation(expected in text_of(TOML), more in text_of(PATH), cut in 0..30usize) {
        let actual = [&expected.as_bytes()[..cut.min(expected.len())], more.as_bytes()].concat();
        let verdict = Expected::Exactly(Content::Text(expected.clone())).check(&actual, &Files::new(&[]));
        prop_assert_eq!(verdict.is_ok(), actual == expected.as_bytes());
    }
}
