CREATE TABLE registries (name TEXT PRIMARY KEY COLLATE NOCASE, url TEXT NOT NULL UNIQUE, has_token INTEGER NOT NULL);

-- `id` is the SHA-256 of `data`.
CREATE TABLE snapshots (id TEXT PRIMARY KEY, data TEXT NOT NULL);

-- A skill is a workspace and a name, and its head is its highest number. Only `status` ever changes.
CREATE TABLE versions (
    workspace BLOB NOT NULL,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    number INTEGER NOT NULL,
    status TEXT NOT NULL,
    is_playbook INTEGER NOT NULL,
    created TEXT NOT NULL,
    content_hash TEXT NOT NULL,
    folder BLOB NOT NULL,
    source TEXT NOT NULL,
    PRIMARY KEY (workspace, id),
    UNIQUE (workspace, name, number),
    UNIQUE (workspace, source)
);

CREATE TABLE evidence (workspace BLOB NOT NULL, id TEXT NOT NULL, data TEXT NOT NULL);
CREATE INDEX evidence_by_version ON evidence (workspace, id);

CREATE TABLE signatures (id TEXT NOT NULL, signer TEXT NOT NULL, signature TEXT NOT NULL, PRIMARY KEY (id, signer));

-- Each playbook's last attempt at its gates, and the version that it was last converted into.
CREATE TABLE playbooks (workspace BLOB NOT NULL, id TEXT NOT NULL, data TEXT NOT NULL, version TEXT, PRIMARY KEY (workspace, id));

CREATE TABLE releases (
    workspace BLOB NOT NULL,
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    created TEXT NOT NULL,
    pins TEXT NOT NULL,
    PRIMARY KEY (workspace, name)
)
