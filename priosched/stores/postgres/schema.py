"""The tables of a store, and how they are created or migrated. All are in the schema `priosched`."""

from ...errors import StoreError
from ...redaction import redact
from ..format import FAILED, VERSION, check_version, older_process_error, redact_stored
from .database import Database, lock_number

# An index has no room for a very long key, so keys that begin with the same 500 characters count as one.
INDEXED_KEY = 'left(key, 500) COLLATE "C"'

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
    tier int NOT NULL,                      -- its priority as a whole number, for the queue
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
# A table with no primary key needs a replica identity, or it cannot be changed under a publication. Nobody
# reads the queue's log, which would grow with every job.
_ADDED_IN_VERSION_3 = f"""
ALTER TABLE format REPLICA IDENTITY FULL;
ALTER TABLE spending REPLICA IDENTITY FULL;
ALTER TABLE batches ADD pauses bigint NOT NULL DEFAULT 0;  -- counts the pauses that processes have written
ALTER TABLE jobs ADD excused int NOT NULL DEFAULT 0,       -- failures that have spent no retry
    ADD blamed_at float8 NOT NULL DEFAULT 'infinity',      -- see throttle/history.py
    ADD has_failed bool NOT NULL DEFAULT false;            -- in an earlier call
CREATE INDEX ON jobs (batch, run, ({INDEXED_KEY}));
ALTER TABLE keys DROP cap, DROP picked, DROP token_at,
    ADD succeeded_at float8 NOT NULL DEFAULT 0,            -- its latest result in this call
    ADD reason text NOT NULL DEFAULT '',                   -- for its pause
    ADD pause_number bigint NOT NULL DEFAULT 0;            -- of the key's latest pause
DROP INDEX keys_batch_paused_until_idx;
CREATE INDEX ON keys (batch, pause_number) WHERE pause_number > 0;
-- Claims run one at a time, so they need no unique slots. No statement reads the other two indexes.
DROP INDEX queue_picked_slot_idx, queue_priority_id_id1_idx, queue_updated_id_id1_idx;
CREATE FUNCTION no_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER no_log BEFORE INSERT ON queue_log FOR EACH ROW EXECUTE FUNCTION no_row();
TRUNCATE queue_log;
UPDATE format SET version = {VERSION}"""


# Processes of format version 1 all have this name. Those of version 2 are in the table of members.
_HAS_VERSION_1_PROCESS = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'priosched' AND pid != pg_backend_pid()"""
_HAS_VERSION_2_PROCESS = """SELECT count(*) FROM members
    WHERE expires_at > now() AND (pid IS NULL OR pid IN (SELECT pid FROM pg_stat_activity))"""


async def version(db: Database) -> int:
    number: int = await db.connection.fetchval("SELECT version FROM format")
    return number


async def is_store(db: Database) -> bool:
    """False if the schema is missing or empty. One that is not ours, or is newer, is refused."""
    tables = await db.connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'priosched'")
    names = {name for (name,) in tables}
    if names and not names >= {"format", "batches"}:
        raise StoreError(f"{db.address}: the schema priosched holds other tables, and is not a store")
    if names:
        check_version(str(db.address), await version(db))
    return bool(names)


async def install(db: Database) -> None:
    """Create the schema, or bring it up to date, in a transaction of its own."""
    async with db.connection.transaction():
        await db.connection.lock(lock_number("schema"), db.address.takeover)
        if not await is_store(db):
            exists = await db.connection.fetchval(
                "SELECT count(*) FROM pg_namespace WHERE nspname = 'priosched'"
            )
            await db.queue.install(create_schema=not exists)
            await db.connection.execute(_SCHEMA + _ADDED_IN_VERSION_2 + _ADDED_IN_VERSION_3)
        elif (found := await version(db)) < VERSION:
            if await db.connection.fetchval(_HAS_VERSION_1_PROCESS if found == 1 else _HAS_VERSION_2_PROCESS):
                raise older_process_error(str(db.address))
            await _migrate(db, found)


async def _migrate(db: Database, found: int) -> None:
    """`format.py` says what each version has changed."""
    if found == 1:
        await db.connection.execute(_ADDED_IN_VERSION_2)
    for table, column, condition, clean in (
        ("jobs", "value", f"state >= {FAILED}", redact_stored),
        ("jobs", "traceback", "traceback NOTNULL", redact_stored),
        ("batches", "complaint", "complaint NOTNULL", redact),  # this one is not JSON
    ):
        rows = await db.connection.fetch(f"SELECT number, {column} FROM {table} WHERE {condition}")
        await db.connection.execute(
            f"""UPDATE {table} SET {column} = new.text FROM unnest($1::bigint[], $2::text[]) AS new (id, text)
            WHERE number = new.id""",
            [number for number, _ in rows],
            [clean(text) for _, text in rows],
        )
    await db.connection.execute(_ADDED_IN_VERSION_3)
