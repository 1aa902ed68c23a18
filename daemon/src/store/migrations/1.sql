-- Each record's hash covers its other columns and the hash of the record before.
CREATE TABLE audit (
    seq INTEGER PRIMARY KEY,
    time TEXT NOT NULL,
    event TEXT NOT NULL,
    run_id TEXT,
    data TEXT NOT NULL,
    hash TEXT NOT NULL
);
CREATE INDEX audit_by_run ON audit (run_id) WHERE run_id IS NOT NULL;

-- One row: the last record that retention removed, the newest record, and how far interrupted runs were looked for.
CREATE TABLE chain (
    pruned_seq INTEGER NOT NULL,
    pruned_hash TEXT NOT NULL,
    head_seq INTEGER NOT NULL,
    head_hash TEXT NOT NULL,
    recovered_seq INTEGER NOT NULL
);
INSERT INTO chain VALUES (0, '', 0, '', 0);

CREATE TABLE logs (
    run_id TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    truncated INTEGER NOT NULL,
    stdout BLOB NOT NULL,
    stderr BLOB NOT NULL
);

-- `data` is NULL once the changes are discarded or expired. `applied` orders applies, and is NULL if none stands.
CREATE TABLE held (
    run_id TEXT PRIMARY KEY,
    workspace BLOB NOT NULL,
    state TEXT NOT NULL,
    touched INTEGER NOT NULL,
    applied INTEGER,
    size INTEGER NOT NULL,
    data TEXT
);
CREATE INDEX held_sizes ON held (size) WHERE data IS NOT NULL;

-- Applies and undos that are under way.
CREATE TABLE journal (id TEXT PRIMARY KEY, phase TEXT NOT NULL);
CREATE TABLE journal_steps (id TEXT PRIMARY KEY, data TEXT NOT NULL);

-- Trust that came with a project's holds only in that project, under those settings.
CREATE TABLE trust (
    content_hash TEXT NOT NULL,
    path BLOB NOT NULL,
    name TEXT NOT NULL,
    project BLOB,
    project_settings TEXT,
    manifest TEXT NOT NULL
);
CREATE INDEX trust_by_hash ON trust (content_hash, project, project_settings);
CREATE INDEX trust_by_name ON trust (name);

CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);

-- The lists of packages that the user has agreed to install.
CREATE TABLE installs (hash TEXT PRIMARY KEY);

-- Who last used each environment. `folder` is empty for `blitz exec`.
CREATE TABLE env_uses (
    env TEXT NOT NULL,
    folder BLOB NOT NULL,
    name TEXT NOT NULL,
    content_hash TEXT NOT NULL,
    time TEXT NOT NULL,
    PRIMARY KEY (env, folder)
)
