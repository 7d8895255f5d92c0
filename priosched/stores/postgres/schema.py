"""The tables of a store, and how they are created or migrated. All are in the schema `priosched`."""

from ...errors import StoreError
from ..format import FAILED, VERSION, check_version, older_process_error
from ..rows import redact_failure
from .connection import Connection, lock_number
from .queue import CHANGED_IN_VERSION_3

_JOBS_A_SECOND = 1000  # that a server migrates, at the least

# An index has no room for a very long key, so keys that begin with the same 500 characters count as one.
INDEXED_KEY = 'left(key, 500) COLLATE "C"'

# Whether a row of `members` is that of a live process.
IS_ALIVE = "expires_at > clock_timestamp() AND (pid IS NULL OR pid IN (SELECT pid FROM pg_stat_activity))"

# Names, ids, data, keys and values are JSON text. Times are seconds on the database's clock.
_SCHEMA = """
CREATE TABLE format (version int NOT NULL);
INSERT INTO format VALUES (1);
CREATE TABLE batches (
    number serial PRIMARY KEY, name text NOT NULL, plan text NOT NULL DEFAULT '', takeover float8,
    revision int NOT NULL DEFAULT 0,        -- counts the calls that have brought a `plan` of settings
    run int NOT NULL DEFAULT 0,             -- counts the lists of jobs that calls have brought
    digest text,                            -- of the latest list
    total bigint NOT NULL DEFAULT 0, completed bigint NOT NULL DEFAULT 0, failed bigint NOT NULL DEFAULT 0,
    starts bigint NOT NULL DEFAULT 0,
    rank float8,                            -- of the open tier, if the batch is strict
    outstanding bigint NOT NULL DEFAULT 0,  -- its rows in the queue; with none, the batch has ended
    complaint text                          -- why nothing more may start
);
CREATE UNIQUE INDEX ON batches (md5(name));
CREATE TABLE jobs (
    number bigserial PRIMARY KEY, batch int NOT NULL, run int NOT NULL,
    id text NOT NULL, data text NOT NULL, key text NOT NULL,
    rank float8 NOT NULL, named int NOT NULL, position bigint NOT NULL,
    tier int NOT NULL,                      -- version 3 drops it
    state int NOT NULL DEFAULT 0, started bigint, value text,
    attempts int NOT NULL DEFAULT 0, failures int NOT NULL DEFAULT 0, retry_afters int NOT NULL DEFAULT 0,
    strikes int NOT NULL DEFAULT 0          -- the crash count: see stores/rows.py
) WITH (fillfactor = 70);
CREATE UNIQUE INDEX ON jobs (batch, md5(id));
CREATE INDEX ON jobs (batch, run, rank, position);
CREATE TABLE keys (
    entrypoint text PRIMARY KEY, batch int NOT NULL, key text NOT NULL, cap bigint,
    full_at float8 NOT NULL DEFAULT 0, token_at float8 NOT NULL DEFAULT 0,
    paused_until float8 NOT NULL DEFAULT 0, refused_until float8 NOT NULL DEFAULT 0,
    -- A summary of the key's rows in the queue, so that a claim need not look at every key. It holds until
    -- refresh_at.
    picked bigint NOT NULL DEFAULT 0, head_priority int, head_id bigint, refresh_at timestamptz
) WITH (fillfactor = 50);
CREATE INDEX ON keys (batch, head_priority DESC, head_id) WHERE head_id IS NOT NULL;
CREATE INDEX ON keys (batch, refresh_at);
"""


_ADDED_IN_VERSION_2 = """
CREATE TABLE members (                      -- the processes that work on a batch
    id uuid PRIMARY KEY, name text NOT NULL, is_caller bool NOT NULL, expires_at timestamptz NOT NULL,
    pid int,                                -- of its server process, unless it comes through a pooler
    worker text NOT NULL                    -- its host and its own process id
);
CREATE TABLE spending (                     -- the shared rates of each key, as limits/shared.py writes them
    key text NOT NULL, record text NOT NULL, written_at float8 NOT NULL, expires_at float8 NOT NULL
);
CREATE UNIQUE INDEX ON spending (md5(key));
CREATE INDEX ON spending (expires_at);
ALTER TABLE jobs ADD cost text NOT NULL DEFAULT '1', ADD traceback text,
    ADD is_added bool NOT NULL DEFAULT false;  -- by `add_jobs`, and so part of every later call
ALTER TABLE keys DROP full_at,
    ADD outers text[] NOT NULL DEFAULT '{}';  -- the entrypoints of the keys that it is inside
CREATE INDEX ON keys (batch, paused_until);
"""
# A table with no primary key needs a replica identity, or it cannot be changed under a publication. A stop
# reason may quote a URL, and the next call needs to know only that there was one.
_ADDED_IN_VERSION_3 = f"""
ALTER TABLE format REPLICA IDENTITY FULL;
ALTER TABLE spending REPLICA IDENTITY FULL;
ALTER TABLE batches ADD pauses bigint NOT NULL DEFAULT 0;  -- counts the pauses that processes have written
ALTER TABLE jobs DROP tier,
    ADD excused int NOT NULL DEFAULT 0,                    -- failures that have spent no retry
    ADD blamed_at float8 NOT NULL DEFAULT 'infinity',      -- see throttle/records.py
    ADD has_failed bool NOT NULL DEFAULT false;            -- in an earlier call
CREATE INDEX ON jobs (batch, run, ({INDEXED_KEY}));
ALTER TABLE keys DROP cap, DROP picked, DROP token_at, ALTER head_priority TYPE bigint,
    ADD succeeded_at float8 NOT NULL DEFAULT 0,            -- its latest result in this call
    ADD reason text NOT NULL DEFAULT '',                   -- for its pause
    ADD pause_number bigint NOT NULL DEFAULT 0;            -- of the key's latest pause
DROP INDEX keys_batch_paused_until_idx;
CREATE INDEX ON keys (batch, pause_number) WHERE pause_number > 0;
UPDATE keys SET refresh_at = '-infinity';
UPDATE batches SET complaint = 'it was stopped' WHERE complaint NOTNULL;
{CHANGED_IN_VERSION_3}"""
_STEPS = (_SCHEMA, _ADDED_IN_VERSION_2, _ADDED_IN_VERSION_3)  # `format.py` says what each version has changed

# By format version. Processes of version 1 all have the same name.
_COUNT_OLDER_PROCESSES = {
    1: """SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'priosched' AND pid != pg_backend_pid()""",
    2: f"SELECT count(*) FROM members WHERE {IS_ALIVE}",
}


async def version(db: Connection) -> int:
    """The format version, or 0 if the schema is missing or empty. One that is not ours is refused."""
    sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'priosched'"
    tables = {name for (name,) in await db.fetch(sql)}
    if tables and not tables >= {"format", "batches"}:
        raise StoreError(f"{db.address}: the schema priosched holds other tables, and is not a store")
    found: int = await db.fetchval("SELECT version FROM format") if tables else 0
    check_version(str(db.address), found)
    return found


async def install(db: Connection) -> None:
    """Create the schema, or bring it up to date, in a transaction of its own."""
    async with db.transaction():
        await db.lock(lock_number("schema"))
        if (found := await version(db)) == VERSION:
            return
        if not found:
            needs_schema = await db.fetchval("SELECT to_regnamespace('priosched') ISNULL")
            await db.queue.install(create_schema=needs_schema)
        elif await db.fetchval(_COUNT_OLDER_PROCESSES[found]):
            raise older_process_error(str(db.address))
        else:  # a migration may rewrite the row of every job
            db.timeout += await db.fetchval("SELECT coalesce(max(number), 0) FROM jobs") / _JOBS_A_SECOND
        await db.execute("".join(_STEPS[found:]) + f"UPDATE format SET version = {VERSION}")
        errors = await db.fetch(f"SELECT value, traceback, number FROM jobs WHERE state >= {FAILED}")
        sql = "UPDATE jobs SET value = $1, traceback = $2 WHERE number = $3"
        await db.executemany(sql, map(redact_failure, errors))
