//! Under load, interpreters are copies of one that has done the imports. No run can tell, or learn of another.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::import_ahead::{assert_same_state, capture_state, create_state_skill, use_python_release};
use crate::world::*;

const WORK: &str = include_str!("../fixtures/restored.py");

/// Selects a Python with all listed packages, and returns the statements that import them.
fn with_pandas(w: &mut World) -> Vec<String> {
    w.write("data.csv", "name,n\na,1\nb,2\na,3\n");
    use_python_release(w, "3.11")
}

/// The results of bursts of runs, up to the first with three that were restored.
fn under_load(w: &World, bursts: usize) -> Vec<Value> {
    let mut results = Vec::<Value>::new();
    for _ in 0..bursts {
        // More than the pool has in stock.
        let count = 3.max(w.client().status().unwrap().map_or(0, |status| status.pool.ready.min(6)));
        let runs = Vec::from_iter((0..count).map(|_| w.spawn("run work --json -- one")));
        results.extend(runs.into_iter().map(|run| parse(feed(run, b"input"))));
        if results.iter().filter(|result| result["from_image"] == true).count() >= 3 {
            break;
        }
        eventually("nothing boots", || w.client().status().unwrap().unwrap().pool.busy == 0);
    }
    results
}

fn restored_runs_match_fresh_ones_and_share_no_random_numbers(w: &mut World) {
    let statements = with_pandas(w);
    let last_index = statements.iter().position(|statement| statement == "import pandas\n").unwrap();
    let code = statements[..=last_index].concat() + "pass\n" + WORK;
    let folder = w.trusted("work", "", &[("scripts/work.py", &code)]);
    let expected = w.host_sh(&format!("printf input | python3 {}/scripts/work.py one 2>/dev/null", folder.display()));
    let results = under_load(w, 5);
    assert!(
        results.iter().filter(|result| result["from_image"] == true).count() >= 3,
        "{}",
        results[results.len() - 1]
    );
    let mut drawn = BTreeSet::new();
    for result in &results {
        expect!(result, "exit_code": 0, "stdout": expected);
        assert_eq!(text(&result["stderr"]).lines().count(), 9, "{result}");
        text(&result["stderr"]).lines().for_each(|line| assert!(drawn.insert(line), "{line} was drawn twice"));
    }
}

#[test]
fn in_gvisor() {
    restored_runs_match_fresh_ones_and_share_no_random_numbers(&mut World::on("gvisor"));
}

#[test]
fn in_bubblewrap() {
    restored_runs_match_fresh_ones_and_share_no_random_numbers(&mut World::on("bubblewrap"));
}

#[test]
fn in_landlock() {
    restored_runs_match_fresh_ones_and_share_no_random_numbers(&mut World::on("landlock"));
}

#[test]
fn listed_modules_have_the_same_state_restored_as_cold() {
    let mut w = World::new();
    let statements = with_pandas(&mut w);
    create_state_skill(&w, &statements);
    let (_, cold) = capture_state(&w);
    // Without input, the script fails right after its imports.
    eventually("a run starts from an image", || {
        let runs = [0; 3].map(|_| w.spawn("run state --json"));
        let results = runs.map(|run| parse(feed(run, b"")));
        results.iter().any(|result| result["from_image"] == true)
    });
    let states = std::iter::repeat_with(|| capture_state(&w));
    let (_, restored) = states.take(6).find(|(result, _)| result["from_image"] == true).unwrap();
    assert_same_state(&cold, &restored);
}

#[test]
fn spaced_runs_and_untested_modules_start_afresh_and_an_edit_drops_the_image() {
    let mut w = World::new();
    with_pandas(&mut w);
    let set = |code: &str| w.trusted("work", "", &[("scripts/work.py", code)]);
    set("import numpy\nprint(1)");
    for _ in 0..5 {
        expect!(w.json("run work"), "from_image": false);
        w.await_pool();
    }
    assert!(under_load(&w, 5).iter().any(|result| result["from_image"] == true));
    set("import numpy\nprint(2)");
    expect!(w.json("run work"), "from_image": false, "stdout": "2\n");

    set("import numpy.f2py\n");
    assert!(under_load(&w, 2).iter().all(|result| result["from_image"] == false), "with an unlisted module");
    w.trusted("work", "", &[("scripts/work.py", "import numpy\n"), ("sitecustomize.py", "import random\n")]);
    assert!(under_load(&w, 2).iter().all(|result| result["from_image"] == false), "with the skill's code");
}
