-- A journal of format version 1, as a killed host of release 0.2.0 left it. Never regenerate it.
PRAGMA application_id = 1416778860;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE calls (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    parent_session INTEGER,
    parent_number INTEGER,
    messages INTEGER NOT NULL,
    queued REAL NOT NULL,
    started REAL,
    status TEXT,
    call TEXT NOT NULL,
    progress TEXT,
    result TEXT,
    PRIMARY KEY (session, number)
);
INSERT INTO "calls" VALUES(1,0,NULL,NULL,1,1.79908548223288154602e+09,1.79908548223329758648e+09,'ok','{"id":"call_1","name":"blob","kind":"tool","arguments":null}',NULL,'{"text":"[\"<1 bytes of binary data>\",{\"$bytes\":\"aGk=\"}]","value":[{"$bytes":"/w=="},{"$$bytes":"aGk="}],"bytes":true,"elapsed":0.003924573}');
INSERT INTO "calls" VALUES(1,1,NULL,NULL,1,1.79908548224478507041e+09,1.79908548224508118631e+09,'timeout','{"id":"call_2","name":"stubborn","kind":"tool","arguments":null}','{"sessions":[],"ended":{"time":1799085485.2594073,"status":"ok","result":"{\"text\":\"late\",\"value\":\"late\",\"elapsed\":3.014396792}"}}','{"text":"stubborn timed out after 0.1 s.\n\nThe call had started, and some of its work is still running and may yet take effect.\nDo not repeat the same call: try a different way, such as a smaller piece of work.","value":null,"elapsed":1.102049854,"error":{"kind":"timeout","message":"stubborn timed out after 0.1 s.","line":null},"still_running":true,"metadata":{"timeout":true}}');
INSERT INTO "calls" VALUES(1,2,NULL,NULL,1,1.79908548636314916612e+09,1.79908548636345505715e+09,NULL,'{"id":"call_3","name":"asking","kind":"tool","arguments":null}','{"output":"waiting\n","notes":[],"sessions":[],"paused":true}',NULL);
CREATE TABLE messages (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (session, number)
);
INSERT INTO "messages" VALUES(1,0,'{"text":"\u00e9\u0000\udcff"}');
CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    agent TEXT,
    parent_id TEXT,
    created REAL NOT NULL,
    holder TEXT
);
INSERT INTO "sessions" VALUES(1,'s',NULL,NULL,1.7990854822245774269e+09,'2657-4ec83c512b19b2be');
CREATE INDEX nested_calls ON calls (parent_session, parent_number)
    WHERE parent_session IS NOT NULL;
COMMIT;
