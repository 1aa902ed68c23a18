-- One row: the number of durable transactions, which state/revision.json repeats.
CREATE TABLE commits (commit_count INTEGER NOT NULL);
INSERT INTO commits VALUES (0)
