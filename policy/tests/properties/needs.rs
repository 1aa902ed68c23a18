//! What manifests and scripts, as people write them, are taken to need.

mod restrictions;

use blitz_policy::imports::{Imports, Runner};
use blitz_policy::skill::Skill;

use crate::Files;

const SKILL: (&str, &str) = ("SKILL.md", "---\nname: tool\n---\n");

fn packages(name: &str, text: &str) -> Result<Vec<String>, String> {
    let skill = Skill::load("tool", &Files::new(&[SKILL, ("scripts/a.py", ""), (name, text)]));
    (*skill.scripts[0].packages).as_ref().map(|packages| packages.list()).map_err(|refusal| refusal.message.clone())
}

#[test]
fn poetrys_table_means_what_the_same_requirements_do() {
    for (poetry, plain) in [
        ("a = '*'", "# why\ra"),
        ("a = '^1.2'\nb = '^0.3.1'\nc = '~1.2.3'", "a>=1.2,<2\nb>=0.3.1,<0.4\nc>=1.2.3,<1.3"),
        ("a = '1.2'\nb = '>=1, <3'\nc = '~=1.4'", "a==1.2\nb>=1,<3\nc~=1.4"),
        ("a = {version = '1', extras = ['x'], platform = 'linux'}", "a[x]==1; sys_platform == 'linux'"),
        ("python = '^3.9'\na = [{version = '1', python = '<3.10'}]", "a==1; python_full_version < '3.10'"),
        ("a = '1'\nb = {version = '1', optional = true}", "a==1"),
    ] {
        let expected = packages("requirements.txt", plain).unwrap();
        assert_eq!(packages("pyproject.toml", &format!("[tool.poetry.dependencies]\n{poetry}")), Ok(expected));
    }
}

#[test]
fn a_package_from_elsewhere_is_never_swapped_for_its_namesake() {
    for source in ["{git = 'x'}", "{path = 'x'}", "[{url = 'x'}]", "{workspace = true}"] {
        for start in ["[project]\ndependencies = ['own-lib']\n[tool.uv.sources]", "[tool.poetry.dependencies]"] {
            let refusal = packages("pyproject.toml", &format!("{start}\nOwn_Lib = {source}")).unwrap_err();
            assert!(refusal.contains("its source"), "{refusal}");
        }
    }
}

#[test]
fn typescript_gets_the_least_that_runs_it() {
    for (code, runner) in [
        ("import fs from 'fs'", Runner::TypeStripping),
        ("const fs = require('fs'); __dirname", Runner::TypeStripping),
        ("import fs from 'fs'\nconst __dirname = import.meta.dirname", Runner::TypeStripping),
        ("import fs from 'fs'\nconsole.log(__dirname)", Runner::Tsx),
        ("export const a = require.main === module", Runner::Tsx),
        ("#!/usr/bin/env -S npx tsx\n", Runner::Tsx),
        ("#!/usr/bin/env bun\n", Runner::Bun),
    ] {
        let files = Files::new(&[SKILL, ("scripts/a.ts", code)]);
        assert_eq!(Imports::of(&Skill::load("tool", &files).scripts[0], &files).runner(true), runner, "{code}");
    }
}
