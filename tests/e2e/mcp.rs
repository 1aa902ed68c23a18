//! `blitz mcp`, driven by the official SDK's client.

use std::io::Write;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::servers::Server;
use crate::world::*;

/// The SDK's modes, and the revision of the protocol that each leads to.
const MODES: [(&str, &str); 2] = [("legacy", "2025-11-25"), ("auto", "2026-07-28")];

struct Host {
    child: Child,
    /// What the person does with each question.
    answer: Value,
    /// After how many seconds a call is cancelled.
    patience: f64,
    asked: Vec<String>,
    progress: Value,
}

impl Host {
    fn start(w: &World, (mode, revision): (&str, &str), elicits: bool, options: &[&str]) -> Self {
        let mut command = w.unconfined(tool("python/bin/python"));
        command
            .arg(repository().join("tests/fixtures/mcp_host.py"))
            .args([mode, if elicits { "elicit" } else { "plain" }]);
        command.arg(built("blitz")).arg("mcp").args(options);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(next_line(&mut child), revision);
        let answer = json!({"action": "accept", "content": {"approve": true}});
        Self { child, answer, patience: 120.0, asked: Vec::new(), progress: Value::Null }
    }

    fn new(w: &World) -> Self {
        Self::start(w, MODES[1], true, &[])
    }

    fn send(&mut self, method: &str, arguments: Value) -> Value {
        let order = json!({"method": method, "arguments": arguments, "answer": self.answer, "patience": self.patience});
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
        let mut line = String::new();
        std::io::BufRead::read_line(&mut std::io::BufReader::new(self.child.stdout.as_mut().unwrap()), &mut line)
            .unwrap();
        let mut seen: Value = line.parse().unwrap();
        self.asked = serde_json::from_value(seen["asked"].take()).unwrap();
        self.progress = seen["progress"].take();
        seen["result"].take()
    }

    /// The structured part of a tool's result.
    fn call(&mut self, name: &str, arguments: Value) -> Value {
        let mut result = self.send("call_tool", json!([name, arguments]));
        let value = result["structuredContent"].take();
        let failed = value["error"].is_object() || value["exit_code"].as_i64().is_some_and(|code| code != 0);
        assert_eq!(result["isError"] == true, failed, "{result} {value}");
        value
    }

    #[track_caller]
    fn was_asked(&self, needle: &str) {
        assert_eq!(self.asked.len(), 1, "{:?}", self.asked);
        assert_has(&self.asked[0], needle);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

fn world() -> World {
    let w = World::new();
    w.policy("sandbox = 'os'");
    w
}

fn with_examples() -> World {
    let w = world();
    w.host_sh(&format!("cp -r {}/examples/. .", repository().display()));
    w
}

#[test]
fn a_whole_task_is_found_activated_approved_run_shown_applied_and_undone() {
    for mode in MODES {
        let w = with_examples();
        w.policy("sandbox = 'gvisor'");
        let (mut host, before) = (Host::start(&w, mode, true, &[]), w.read("notes.txt"));
        let tools = host.send("list_tools", json!([]));
        assert_has(text(&tools["tools"][1]["description"]), "csv-summary, tidy-text");
        expect!(host.call("list_or_search_skills", json!({"query": "Tidy up my TEXT"})), "skills/0/name": "tidy-text");
        let skill = host.call("activate_skill", json!({"skill": "tidy-text"}));
        expect!(skill, "scripts/0/name": "tidy", "scripts/0/allowed": true, "asks_the_person": true);

        let run = host.call("run_skill_script", json!({"skill": "tidy-text", "script": "tidy", "args": ["notes.txt"]}));
        host.was_asked("has not been reviewed");
        expect!(run, "exit_code": 0, "sandbox": "gvisor", "changes/0/path": "notes.txt");
        let id = json!({"run_id": run["run_id"]});
        assert_has(text(&host.call("show_diff", id.clone())["text"]), "+++ b/notes.txt");
        assert_eq!(w.read("notes.txt"), before);

        expect!(host.call("apply_changes", id.clone()), "changes/0/kind": "modified");
        host.was_asked("| +++ b/notes.txt");
        assert_ne!(w.read("notes.txt"), before);
        host.call("undo_changes", id);
        host.was_asked("undo");
        assert_eq!(w.read("notes.txt"), before);
    }
}

#[test]
fn nothing_goes_ahead_without_the_persons_yes() {
    let refusals = [
        json!({"action": "decline"}),
        json!({"action": "accept", "content": {"approve": false}}),
        json!({"action": "cancel"}),
    ];
    for mode in MODES {
        let mut w = world();
        let index = Server::start_index(&mut w);
        w.skill("new", "", &[("scripts/a.sh", "echo ran")]);
        w.trusted("grave", "execution_hints: {hitl_tier: TIER_3_MANDATORY_APPROVAL}", &[("scripts/a.sh", "echo ran")]);
        w.write("../outside", "ran");
        let (held, applied) = (w.change("echo 1 > held"), w.change("echo 1 > applied"));
        w.ok(["apply", &applied]);
        let mut host = Host::start(&w, mode, true, &[]);
        let calls = [
            ("run_skill_script", json!({"skill": "new"}), "reviewed"),
            ("run_skill_script", json!({"skill": "grave"}), "tier 3"),
            ("run_command", json!({"command": "echo ran", "packages": ["alpha"]}), "install alpha"),
            ("run_command", json!({"command": "echo ran", "allow_hosts": ["a.example.test"]}), "a.example.test"),
            ("run_command", json!({"command": "cat ../outside", "read": ["../outside"]}), "outside"),
            ("apply_changes", json!({"run_id": held}), "added: held"),
            ("undo_changes", json!({"run_id": applied}), "added: applied"),
        ];
        for (answer, (name, arguments, needle)) in
            refusals.iter().flat_map(|answer| calls.iter().map(move |call| (answer, call)))
        {
            host.answer = answer.clone();
            let result = host.call(name, arguments.clone());
            host.was_asked(needle);
            expect!(result, "stdout": null, "error/code": (if answer["action"] == "accept" { "APPROVAL_DENIED" } else { "NEEDS_APPROVAL" }));
        }
        for word in ["yes", "keep", "approved", "env", "workspace"] {
            assert_refused(&host.call("run_skill_script", json!({"skill": "new", word: true})), "INVALID_INPUT", word);
        }
        assert!(!w.has("held") && w.has("applied") && index.requests().is_empty());
    }
}

#[test]
fn apply_question_shows_the_selected_paths_and_is_not_asked_before_a_refusal() {
    let w = world();
    let mut host = Host::new(&w);
    let failed = w.sh("echo x > half; false")["run_id"].clone();
    let run = w.change("seq 3000 > first; echo CHOSEN > middle; seq 3000 > last");
    w.write("last", "from the host");
    let refused_calls = [
        ("apply_changes", json!({"run_id": failed}), "CONFLICT"),
        ("apply_changes", json!({"run_id": run}), "CONFLICT"),
        ("apply_changes", json!({"run_id": run, "paths": ["missing"]}), "NOT_FOUND"),
        ("undo_changes", json!({"run_id": run}), "CONFLICT"),
    ];
    for (tool_name, arguments, code) in refused_calls {
        expect!(host.call(tool_name, arguments), "error/code": code);
        assert!(host.asked.is_empty(), "{:?}", host.asked);
    }
    host.call("apply_changes", json!({"run_id": run, "paths": ["middle"]}));
    host.was_asked("+CHOSEN");
    assert_lacks(&host.asked[0], "first");
    host.call("apply_changes", json!({"run_id": failed, "force": true}));
    host.was_asked("may be half done");
    assert!(w.has("middle") && w.has("half") && !w.has("first"));
}

#[test]
fn a_yes_counts_once_unless_the_person_trusts_the_content() {
    for mode in MODES {
        let w = world();
        let folder = w.skill("new", "", &[("scripts/a.sh", "cat \"$1\"")]);
        w.write("../outside", "read");
        let (mut host, call) =
            (Host::start(&w, mode, true, &[]), json!({"skill": "new", "args": ["../outside"], "read": ["../outside"]}));
        for (remember, questions) in [(false, 2), (true, 2), (false, 1)] {
            host.answer["content"]["remember"] = remember.into();
            expect!(host.call("run_skill_script", call.clone()), "stdout": "read");
            assert_eq!(host.asked.len(), questions, "{:?}", host.asked);
        }
        w.write(folder.join("scripts/a.sh"), "echo other");
        host.call("run_skill_script", json!({"skill": "new", "args": ["\u{1b}[2K\ncontent: harmless"]}));
        host.was_asked(r"\u{1b}[2K\ncontent");
    }
}

#[test]
fn without_elicitation_a_question_waits_for_the_command_line() {
    let w = world();
    w.skill("new", "", &[("scripts/a.sh", "echo 1 > made")]);
    let mut host = Host::start(&w, MODES[0], false, &[]);
    let mut approved = |name: &str, arguments: Value| {
        let asking = host.call(name, arguments.clone());
        host.call(name, arguments.clone());
        assert_refused(&asking, "NEEDS_APPROVAL", "blitz approvals approve");
        assert!(!w.has("made"));
        assert_eq!(column(&w.json("approvals list"), "id"), [text(&asking["approval"]["id"])]);
        w.ok(["approvals", "approve", text(&asking["approval"]["id"])]);
        host.call(name, arguments)
    };
    let run = approved("run_skill_script", json!({"skill": "new"}));
    approved("apply_changes", json!({"run_id": run["run_id"]}));
    assert_eq!(w.read("made"), "1\n");
}

#[test]
fn a_reply_without_an_explicit_answer_leaves_the_question_to_the_command_line() {
    for mode in MODES {
        let w = world();
        w.skill("new", "", &[("scripts/a.sh", "echo ran")]);
        let mut host = Host::start(&w, mode, true, &[]);
        for answer in [
            json!({"action": "accept"}),
            json!({"action": "accept", "content": {}}),
            json!({"action": "accept", "content": {"remember": true}}),
            json!({"action": "accept", "content": {"approve": "yes"}}),
            json!({"action": "decline"}),
        ] {
            host.answer = answer;
            let pending = host.call("run_skill_script", json!({"skill": "new"}));
            assert_refused(&pending, "NEEDS_APPROVAL", "blitz approvals approve");
            w.ok(["approvals", "approve", text(&pending["approval"]["id"])]);
            expect!(host.call("run_skill_script", json!({"skill": "new"})), "stdout": "ran\n");
        }
    }
}

#[test]
fn a_skill_with_disable_model_invocation_is_only_invoked_by_the_person() {
    let w = world();
    let files = [("scripts/a.sh", "echo deployed")];
    w.trusted("deploy", "", &files);
    let version = w.json("skills cut deploy")["id"].clone();
    w.write("playbooks/round.toml", "trigger = 'Always'\nscripts = ['deploy@1']\n[[case]]");
    for command in [
        "playbook promote round",
        "playbook convert round",
        "skills promote deploy@1",
        "release create r --pin deploy@1",
    ] {
        w.ok(command);
    }
    w.trusted("deploy", "disable-model-invocation: true", &files);
    w.skill("main", "skills: [deploy]", &[]);
    let mut host = Host::new(&w);

    for output in [
        host.send("list_tools", json!([])),
        host.call("list_or_search_skills", json!({})),
        host.call("list_skill_versions", json!({})),
        host.call("activate_skill", json!({"skill": "main"})),
        host.call("activate_skill", json!({"skill": "deplay"})),
        w.json("skills list --agent any"),
    ] {
        assert_lacks(&output.to_string(), "deploy");
    }
    for (tool, arguments) in [
        ("activate_skill", json!({"skill": "deploy"})),
        ("activate_skill", json!({"skill": "DEPLOY"})),
        ("read_skill_file", json!({"skill": "deploy", "path": "SKILL.md"})),
        ("run_skill_script", json!({"skill": "deploy"})),
        ("run_skill_script", json!({"skill": "deploy@1"})),
        ("run_skill_script", json!({"skill": "deploy", "release": "r"})),
        ("run_skill_script", json!({"skill": "playbook-round@1"})),
        ("run_command", json!({"skill": "deploy", "command": "true"})),
        ("cut_skill_version", json!({"skill": "deploy"})),
        ("promote_skill_version", json!({"version": version})),
        ("promote_skill_version", json!({"version": "playbook-round@1"})),
        ("retire_skill_version", json!({"version": "deploy@1"})),
        ("create_agent_release", json!({"name": "other", "skillVersionIds": [version]})),
    ] {
        assert_refused(&host.call(tool, arguments), "POLICY_DENIED", "disable-model-invocation");
    }

    assert_eq!(w.ok("run deploy"), "deployed\n");
    assert_eq!(column(&host.send("list_prompts", json!([]))["prompts"], "name"), ["deploy", "main"]);
    assert_has(&host.send("get_prompt", json!(["deploy"])).to_string(), "About deploy.");
    expect!(host.call("read_skill_file", json!({"skill": "deploy", "path": "scripts/a.sh"})), "text": "echo deployed");
    expect!(host.call("run_skill_script", json!({"skill": "deploy"})), "stdout": "deployed\n");
    host.was_asked("disable-model-invocation");
    host.answer = json!({"action": "accept", "content": {"approve": false}});
    expect!(host.call("run_skill_script", json!({"skill": "deploy"})), "error/code": "APPROVAL_DENIED");
}

#[test]
fn results_fit_a_context_and_the_rest_can_be_read() {
    let w = world();
    let mut host = Host::new(&w);
    let code = r"seq 30000 | sed s/$/é/; cd $SKILL_OUTPUT; printf '\211PNG\r\n\32\n0000' > a.png; printf 'a\0' > b; seq 9000 > c";
    let whole = host.send("call_tool", json!(["run_command", {"command": format!("touch f{{1..300}}; {code}")}]));
    let run = &whole["structuredContent"];
    expect!(whole, "content/1/mimeType": "image/png", "structuredContent/truncated": true, "structuredContent/changes_total": 300);
    assert!(run.to_string().len() < 30_000 && text(&run["stdout"]).ends_with("30000é\n"));
    let mut pages = |name: &str, mut arguments: Value| {
        let (mut all, mut offset) = (String::new(), json!(0));
        while offset.is_number() {
            (arguments["run_id"], arguments["offset"]) = (run["run_id"].clone(), offset);
            let page = host.call(name, arguments.clone());
            all += text(&page["text"]);
            offset = page["next_offset"].clone();
        }
        all
    };
    assert_eq!(pages("read_run_output", json!({})), w.host_sh("seq 30000 | sed s/$/é/"));
    assert_eq!(pages("read_output_file", json!({"path": "c"})), w.host_sh("seq 9000"));
    assert_eq!(pages("show_diff", json!({})), w.ok(["diff", text(&run["run_id"])]));
    let file = |path: &str| json!({"run_id": run["run_id"], "path": path});
    expect!(host.send("call_tool", json!(["read_output_file", file("a.png")])), "content/0/data": "iVBORw0KGgowMDAw");
    expect!(host.call("read_output_file", file("b")), "binary": true, "total_bytes": 2);

    let (secret, folder) = (w.write(".env", "MARKER"), text(&run["output_dir"]));
    w.host_sh(&format!("ln -s {} {folder}/link; mkfifo {folder}/pipe", secret.display()));
    for path in ["../../../../.env", secret.to_str().unwrap(), "link", "pipe", ""] {
        assert_refused(&host.call("read_output_file", file(path)), "NOT_FOUND", "no output file");
    }
    w.host_sh(&format!("rm -r {folder}; ln -s $PWD {folder}"));
    assert_refused(&host.call("read_output_file", file(".env")), "NOT_FOUND", "no output file");
    let missing = host.call("run_skill_script", json!({"skill": "nothing"}));
    assert_has(text(&missing["next"][0]), "list_or_search_skills");
}

#[test]
fn an_activation_has_all_that_the_agent_is_offered_and_no_more() {
    let w = world();
    let resources = "resources:\n  - {id: a, inline_content: INLINED, auto_inject_context: True}\n  - {id: b, inline_content: ON-DEMAND}";
    let files =
        [("scripts/a.sh", "echo $1 $2"), ("scripts/b.cmd", ""), ("references/more.md", "MORE"), (".env", "MARKER")];
    w.trusted("main", &format!("skills: [part, private]\n{resources}"), &files);
    w.skill("part", "agents: [writer]", &[]);
    w.trusted("private", "agents: [reviewer]", &[("scripts/a.sh", "true")]);
    let version = w.json("skills cut private")["id"].clone();
    w.write("playbooks/round.toml", "trigger = 'Always'\nscripts = ['private']\n[[case]]");
    ["playbook promote round", "playbook convert round"].iter().for_each(|words| drop(w.ok(*words)));
    let mut host = Host::start(&w, MODES[0], true, &["--agent", "writer"]);

    let skill = host.call("activate_skill", json!({"skill": "main"}));
    expect!(skill, "resources/0/content": "INLINED", "resources/1/content": null, "scripts/1/allowed": false);
    assert_has(text(&skill["scripts"][1]["reason"]), "Windows");
    assert_eq!(column(&skill["combined_skills"], "instructions"), ["About part."]);
    let prompt = host.send("get_prompt", json!(["main", {"task": "Do it"}]));
    ["About main.", "About part.", "INLINED", "may not run"]
        .iter()
        .for_each(|part| assert_has(text(&prompt["messages"][0]["content"]["text"]), part));
    expect!(prompt, "messages/1/content/text": "Do it");
    for (path, content) in [("b", "ON-DEMAND"), ("references/more.md", "MORE")] {
        expect!(host.call("read_skill_file", json!({"skill": "main", "path": path})), "text": content);
    }
    assert_refused(&host.call("read_skill_file", json!({"skill": "main", "path": ".env"})), "POLICY_DENIED", "blocked");
    expect!(host.call("run_skill_script", json!({"skill": "main", "script": "a", "args": [1, "$x"], "stdin": null})), "stdout": "1 $x\n");

    assert_eq!(column(&host.send("list_prompts", json!([]))["prompts"], "name"), ["main", "part"]);
    assert_eq!(column(&host.call("list_or_search_skills", json!({}))["skills"], "name"), ["main", "part"]);
    assert_eq!(column(&host.call("list_skill_versions", json!({}))["versions"], "name"), ["playbook-round"]);
    let elsewhere = json!({"skill": w.skill_at("../elsewhere", "", &[]), "path": "SKILL.md"});
    assert_refused(&host.call("read_skill_file", elsewhere), "INVALID_INPUT", "not a path");
    for (name, arguments) in [
        ("activate_skill", json!({"skill": "private"})),
        ("read_skill_file", json!({"skill": "private", "path": "SKILL.md"})),
        ("run_skill_script", json!({"skill": "private@1"})),
        ("run_skill_script", json!({"skill": "playbook-round@1"})),
        ("run_command", json!({"skill": "private", "command": "true"})),
        ("cut_skill_version", json!({"skill": "private"})),
        ("promote_skill_version", json!({"version": "private@1"})),
        ("retire_skill_version", json!({"version": version})),
        ("create_agent_release", json!({"name": "r", "skillVersionIds": [version]})),
    ] {
        assert_refused(&host.call(name, arguments), "POLICY_DENIED", "not offered");
    }
    assert_has(text(&host.send("get_prompt", json!(["private"]))["failure"]), "not offered");
}

#[test]
fn versions_are_cut_promoted_converted_pinned_and_retired() {
    let w = with_examples();
    w.write("skills/csv-summary/evals.toml", "[[case]]\nargs = ['a.csv']\nfiles.'a.csv' = \"a\\n1\\n\"");
    let mut host = Host::new(&w);
    let id = host.call("cut_skill_version", json!({"skill": "csv-summary"}))["id"].clone();
    expect!(host.call("promote_skill_version", json!({"version": id})), "status": "ELIGIBLE", "gates/cases": 1);
    host.was_asked("has not been reviewed");
    assert_refused(&host.call("convert_playbook_to_skill", json!({"playbook": "sales-report"})), "CONFLICT", "promote");
    w.ok("playbook promote sales-report --yes");
    expect!(host.call("convert_playbook_to_skill", json!({"playbook": "sales-report"})), "origin": "playbook");
    expect!(host.call("create_agent_release", json!({"name": "one", "skillVersionIds": [id]})), "pins/0/id": id);
    let run = host.call("run_skill_script", json!({"skill": "csv-summary", "release": "one", "args": ["sales.csv"]}));
    expect!(run, "exit_code": 0, "skill_version": id);
    host.call("retire_skill_version", json!({"version": id}));
    expect!(host.call("list_skill_versions", json!({"skill": "csv-summary"})), "versions/0/status": "RETIRED");
    for (pin, code) in [(text(&id), "CONFLICT"), ("0123456789abcdef", "INVALID_INPUT")] {
        assert_refused(&host.call("create_agent_release", json!({"name": "two", "skillVersionIds": [pin]})), code, pin);
    }
}

#[test]
fn a_host_sees_progress_cancels_and_hears_of_new_skills() {
    for mode in MODES {
        let w = world();
        let mut host = Host::start(&w, mode, true, &[]);
        host.call("run_command", json!({"command": "sleep 1.5"}));
        ["has started", " s\""].iter().for_each(|part| assert_has(&host.progress.to_string(), part));
        host.patience = 1.0;
        assert!(host.send("call_tool", json!(["run_command", {"command": "sleep 600"}])).is_null());
        eventually("the run is cancelled", || w.json("runs list")[0]["status"] == "cancelled");
        host.patience = 120.0;

        assert_lacks(&host.send("notices", json!([])).to_string(), "Changed");
        w.skill_at("skills/late", "", &[]);
        eventually("the host is told", || host.send("notices", json!([])).to_string().contains("Prompt"));
        expect!(host.send("list_prompts", json!([])), "prompts/0/name": "late");
        // An idle host does not bring a stopped daemon back, and its next call does.
        w.ok("daemon stop");
        std::thread::sleep(std::time::Duration::from_millis(1200));
        expect!(w.json("daemon status"), "running": false);
        expect!(host.call("run_command", json!({"command": ["echo", "a b"]})), "stdout": "a b\n");
    }
}
