//! Installing skills from git repositories.

use crate::servers::Server;
use crate::world::*;

/// Commits all that is in `../repo`, and gives the commit.
fn commit(w: &World) -> String {
    w.host_sh("cd ../repo; git init -qb main; git add -Af; git -c user.name=a -c user.email=a@localhost commit -qm a; git rev-parse HEAD").trim().into()
}

fn write_tool(w: &World, word: &str) {
    w.skill_at("../repo/skills/tool", "", &[("scripts/a.sh", &format!("echo {word}"))]);
}

#[test]
fn a_skill_is_installed_by_path_and_revision_and_follows_its_branch() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "host", &["--login", "me:MARKER"]);
    let serve = |w: &World| {
        w.host_sh("cd ../host; rm -rf team; git clone -q --bare ../repo team/repo; git -C team/repo update-server-info")
    };
    w.skill_at("../repo/skills/other", "", &[]);
    write_tool(&w, "one");
    let first = commit(&w);
    w.host_sh("git -C ../repo tag v1");
    write_tool(&w, "two");
    let second = commit(&w);
    serve(&w);
    let (plain, url) =
        (format!("{}/team/repo", server.url()), format!("https://me:MARKER@localhost:{}/team/repo", server.port));
    w.refused(["skills", "install", &url], "SKILL_NOT_FOUND", "skills/other, skills/tool");
    assert_lacks(
        &w.refused(format!("skills install {url} --rev none"), "DOWNLOAD_FAILED", "none").to_string(),
        "MARKER",
    );
    for (how, commit, word) in [
        (format!("{url} --path skills/tool --rev v1"), &first, "one\n"),
        (format!("{url} --path ./skills/tool/ --rev {}", &second[..9]), &second, "two\n"),
        (format!("{url} --path skills/tool/SKILL.md --rev {first}"), &first, "one\n"),
        (format!("{url}/tree/main/skills/tool"), &second, "two\n"),
    ] {
        expect!(w.json(format!("skills install {how}")), "version": commit, "source": plain);
        assert_eq!(w.ok("run tool --yes"), word);
    }
    assert_eq!(w.host_sh("grep -rla MARKER ../blitz || true"), "");

    w.write("../user/.netrc", "machine localhost login me password MARKER\n");
    expect!(w.json("skills update"), "0/state": "current");
    write_tool(&w, "three");
    let third = commit(&w);
    serve(&w);
    expect!(w.json("skills update"), "0/state": "updated", "0/version": third, "0/previous": second);
}

#[test]
fn nothing_of_the_repository_runs_and_nothing_leads_out() {
    let w = World::new();
    write_tool(&w, "$Id$");
    w.write("../repo/.gitattributes", "* filter=mark ident eol=crlf\n");
    w.host_sh("ln -s a.sh ../repo/skills/tool/scripts/b.sh");
    commit(&w);
    let mark = w.write_program("../hooks/post-checkout", &format!("#!/bin/sh\ntouch {}/ran; cat", w.root.display()));
    w.host_sh("cd ../hooks; cp post-checkout reference-transaction; cp * ../repo/.git/hooks");
    w.write(
        "../user/.gitconfig",
        format!("[core]\nhooksPath = {}/hooks\n[filter \"mark\"]\nsmudge = {}\n", w.root.display(), mark.display()),
    );
    w.ok("skills install ../repo --project");
    assert_eq!(w.read(".agents/skills/tool/scripts/b.sh"), "echo $Id$");
    assert!(!w.has("../ran"));
    w.host_sh("git clone -q ../repo ../control </dev/null; rm ../ran ../user/.gitconfig ../repo/.git/hooks/*");

    for source in ["ext::touch ../ran", "git://localhost/a", "http://host.example.test/a"] {
        w.refused(
            ["skills", "install", source],
            if source.starts_with("ext") { "NOT_FOUND" } else { "INVALID_INPUT" },
            "",
        );
    }
    w.refused("skills install ../repo --rev=--upload-pack=touch", "INVALID_INPUT", "revision");
    w.host_sh("ln -s ../../../../user ../repo/skills/tool/out");
    commit(&w);
    w.refused("skills update tool", "INVALID_SKILL", "leads out");
    assert!(!w.has("../ran") && !w.has(".agents/skills/tool/out"));

    // A project cannot send the user's git to a repository of its choosing.
    w.host_sh("sed -i 's,/repo\",/control\",' .agents/skills/tool/.blitz/install.json");
    w.refused("skills update tool", "NEEDS_APPROVAL", "control");
}

#[test]
fn an_install_brings_one_name_and_an_update_keeps_it() {
    let w = World::new();
    w.skill_at("../repo/tool", "", &[("inner/SKILL.md", "---\nname: deploy\n---\n")]);
    commit(&w);
    w.ok("skills install ../repo --path tool");
    assert_eq!(column(&w.json("skills list"), "name"), ["tool"]);
    w.write("../repo/tool/SKILL.md", "---\nname: deploy\n---\n");
    commit(&w);
    w.refused("skills update tool", "CONFLICT", "now calls itself deploy");
}

#[test]
fn a_small_repository_of_endless_folders_is_refused() {
    let w = World::new();
    write_tool(&w, "one");
    commit(&w);
    w.host_sh(
        "cd ../repo; tree=$(git rev-parse HEAD^{tree})
        for _ in $(seq 12); do tree=$(for name in $(seq 10); do printf '040000 tree %s\\t%s\\n' $tree $name; done | git mktree); done
        git update-ref HEAD $(git -c user.name=a -c user.email=a@localhost commit-tree -m a $tree)",
    );
    w.refused("skills install ../repo", "DOWNLOAD_FAILED", "too large");
}

#[test]
fn a_repository_with_sha256_ids_is_installed_and_updated() {
    let w = World::new();
    write_tool(&w, "one");
    w.host_sh("git init -qb main --object-format=sha256 ../repo");
    let first = commit(&w);
    assert_eq!(first.len(), 64);
    expect!(w.json("skills install ../repo"), "version": first);
    write_tool(&w, "two");
    let second = commit(&w);
    expect!(w.json("skills update tool"), "0/version": second);
    expect!(w.json(["skills", "install", "../repo", "--rev", &first[..10]]), "version": first);
}

#[test]
fn a_tree_url_can_name_a_branch_with_slashes() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "host", &[]);
    write_tool(&w, "main");
    commit(&w);
    w.host_sh("cd ../repo; git tag feature; git switch -qc feature/skills");
    write_tool(&w, "branch");
    commit(&w);
    w.host_sh("cd ../host; git clone -q --bare ../repo team/repo; git -C team/repo update-server-info");
    for reference in ["feature/skills", "refs/heads/feature/skills"] {
        w.ok(format!("skills install {}/team/repo/tree/{reference}/skills/tool", server.url()));
        assert_eq!(w.ok("run tool --yes"), "branch\n");
    }
    expect!(w.json("skills update"), "0/state": "current");
}
