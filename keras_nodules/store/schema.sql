-- docs/formats.md describes these tables. None of them holds a patient's name or birth date, or an absolute path.
PRAGMA application_id = 0x4b4e4f44;
PRAGMA user_version = 1;

CREATE TABLE properties (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
INSERT INTO properties VALUES ('revision', 0);

-- Every input, also one that failed, was skipped or has not run. `position` is its row order in the tables.
CREATE TABLE scans (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL,
    reason TEXT NOT NULL,
    identifiers TEXT NOT NULL,
    metadata TEXT NOT NULL,
    manifest_patient TEXT AS (metadata ->> 'manifest_patient') STORED,
    header_patient TEXT AS (metadata ->> 'header_patient') STORED,
    date TEXT AS (coalesce(metadata ->> 'manifest_date', metadata ->> 'header_date')) STORED,
    study TEXT,
    is_primary INTEGER NOT NULL DEFAULT 0,
    follow_up_due INTEGER NOT NULL DEFAULT 0,
    follow_up_problem TEXT NOT NULL DEFAULT '',
    content_hash TEXT NOT NULL DEFAULT '',
    exported_hash TEXT NOT NULL DEFAULT '',
    export_problem TEXT NOT NULL DEFAULT '',
    revision INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX scans_by_manifest_patient ON scans (manifest_patient, date);
CREATE INDEX scans_by_header_patient ON scans (header_patient, date);
CREATE INDEX scans_by_study ON scans (study);
CREATE INDEX scans_due ON scans (date, position) WHERE follow_up_due;
CREATE INDEX scans_stale ON scans (position) WHERE content_hash != exported_hash;
CREATE INDEX scans_unindexed ON scans (position) WHERE metadata ->> 'needs_indexing';

-- Observations.
CREATE TABLE results (
    scan_id TEXT PRIMARY KEY REFERENCES scans (id) ON DELETE CASCADE,
    written INTEGER NOT NULL,
    geometry_hash TEXT NOT NULL,
    settings TEXT NOT NULL,
    findings TEXT NOT NULL,
    cache TEXT NOT NULL
);
CREATE INDEX results_by_time ON results (written);
CREATE TABLE comparisons (
    scan_id TEXT PRIMARY KEY REFERENCES scans (id) ON DELETE CASCADE,
    prior_id TEXT NOT NULL,
    selection TEXT NOT NULL,
    is_stale INTEGER NOT NULL,
    changes TEXT NOT NULL
);
CREATE INDEX comparisons_by_prior ON comparisons (prior_id);
CREATE TABLE pinned_priors (
    scan_id TEXT PRIMARY KEY REFERENCES scans (id) ON DELETE CASCADE,
    prior_id TEXT NOT NULL REFERENCES scans (id) ON DELETE CASCADE,
    days NUMERIC NOT NULL
);
CREATE INDEX pinned_priors_by_prior ON pinned_priors (prior_id);
CREATE TABLE images (
    scan_id TEXT REFERENCES scans (id) ON DELETE CASCADE,
    kind TEXT,
    content BLOB NOT NULL,
    PRIMARY KEY (scan_id, kind)
);

-- Readings are append-only: each action adds a full copy of that reader's reading of that scan.
CREATE TABLE saves (
    id INTEGER PRIMARY KEY, seriesuid TEXT NOT NULL, reader TEXT NOT NULL, folded TEXT NOT NULL, saved TEXT NOT NULL,
    search TEXT NOT NULL, fully_read INTEGER NOT NULL, finished INTEGER NOT NULL, blind INTEGER NOT NULL
);
CREATE INDEX saves_by_reading ON saves (seriesuid, folded);
CREATE TABLE marks (
    save INTEGER NOT NULL REFERENCES saves, coordX REAL NOT NULL, coordY REAL NOT NULL, coordZ REAL NOT NULL,
    diameter_mm REAL, verdict TEXT NOT NULL, malignancy INTEGER, note TEXT NOT NULL, finding TEXT
);
CREATE INDEX marks_by_save ON marks (save);

-- The reading room's sign-ins. `account` is a hash of the reader's salted password hash, and `expires` is Unix time.
CREATE TABLE sessions (id_hash TEXT PRIMARY KEY, account TEXT NOT NULL, expires REAL NOT NULL) WITHOUT ROWID;

-- Caches of conclusions. A fragment is valid while its `revision` is that of its scan.
CREATE TABLE worklist (
    position INTEGER PRIMARY KEY REFERENCES scans ON DELETE CASCADE,
    is_secondary INTEGER NOT NULL,
    is_read INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    risk INTEGER NOT NULL,
    malignancy REAL NOT NULL,
    date TEXT NOT NULL,
    reader_risk INTEGER NOT NULL,
    disagreement_count INTEGER NOT NULL,
    finished_readers TEXT NOT NULL,
    search_text TEXT NOT NULL,
    summary TEXT NOT NULL
);
CREATE INDEX worklist_by_urgency ON worklist (
    is_secondary, is_read, priority, risk, malignancy, date, reader_risk, disagreement_count, finished_readers, search_text
);
CREATE TABLE fragments (
    position INTEGER PRIMARY KEY REFERENCES scans ON DELETE CASCADE,
    revision INTEGER NOT NULL,
    content TEXT NOT NULL,
    entry TEXT NOT NULL
);

-- The files that were written. After a kill, a file has either of the two hashes.
CREATE TABLE exports (name TEXT PRIMARY KEY, scan_id TEXT, sha256 TEXT, previous_sha256 TEXT) WITHOUT ROWID;
CREATE INDEX exports_by_scan ON exports (scan_id);

-- The service: the received series with their files, and the fingerprints of the watched files that were copied.
CREATE TABLE series (
    key TEXT PRIMARY KEY, id TEXT NOT NULL, study TEXT NOT NULL,
    state TEXT NOT NULL, reason TEXT NOT NULL DEFAULT '', arrived REAL NOT NULL
);
CREATE INDEX series_by_state ON series (state, arrived);
CREATE INDEX series_by_study ON series (study);
CREATE TABLE files (
    series TEXT, name TEXT, sha256 TEXT NOT NULL, syntax TEXT, pixel_hash TEXT, PRIMARY KEY (series, name)
) WITHOUT ROWID;
CREATE TABLE watched (stamp TEXT PRIMARY KEY) WITHOUT ROWID;
-- The task that the inference process is running, and those on which it has crashed.
CREATE TABLE tasks (
    name TEXT PRIMARY KEY, is_running INTEGER NOT NULL DEFAULT 1, crash_count INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE retrievals (
    study TEXT PRIMARY KEY, scan_id TEXT, awaited_study TEXT,
    is_prior INTEGER NOT NULL DEFAULT 0, is_done INTEGER NOT NULL DEFAULT 0,
    due REAL NOT NULL DEFAULT 0, attempt_count INTEGER NOT NULL DEFAULT 0, problem TEXT NOT NULL DEFAULT ''
);
CREATE INDEX retrievals_outstanding ON retrievals (due) WHERE NOT is_done;

-- The scans whose conclusions are sent, the versions of those, and their unsent objects: .pacs/outbox/NUMBER.dcm.
CREATE TABLE deliveries (
    scan_id TEXT PRIMARY KEY REFERENCES scans (id) ON DELETE CASCADE, series TEXT NOT NULL,
    is_due INTEGER NOT NULL DEFAULT 1, needs_reading INTEGER NOT NULL DEFAULT 0, problem TEXT NOT NULL DEFAULT ''
);
CREATE INDEX deliveries_due ON deliveries (scan_id) WHERE is_due;
CREATE INDEX deliveries_failed ON deliveries (scan_id) WHERE problem != '';
CREATE TRIGGER schedule_delivery AFTER UPDATE OF content_hash ON scans WHEN new.content_hash != old.content_hash BEGIN
    UPDATE deliveries SET is_due = true WHERE scan_id = new.id;
END;
CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT, scan_id TEXT NOT NULL, number INTEGER NOT NULL,
    content_hash TEXT NOT NULL, header_study TEXT, report TEXT, is_sent INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX versions_by_scan ON versions (scan_id);
CREATE TABLE outbox (
    number INTEGER PRIMARY KEY AUTOINCREMENT, series TEXT NOT NULL, version INTEGER REFERENCES versions ON DELETE CASCADE,
    due REAL NOT NULL, tries INTEGER NOT NULL DEFAULT 0, problem TEXT NOT NULL DEFAULT '',
    is_rejected INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX outbox_by_version ON outbox (version);
