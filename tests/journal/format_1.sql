-- A journal of format version 1, as a killed host left it. Every release must open it: never regenerate it.
PRAGMA application_id = 1416778860;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    agent TEXT,
    parent_id TEXT,
    created REAL NOT NULL,
    holder TEXT
);
INSERT INTO sessions VALUES(1,'closed',NULL,NULL,1798884726.4775984287,NULL);
INSERT INTO sessions VALUES(2,'crashed','build',NULL,1798884726.5528140067,'26881-ebcc03504228ea78');
INSERT INTO sessions VALUES(3,'crashed/helper-dfce4bc1dffe','helper','crashed',1798884726.6258769035,'26881-ebcc03504228ea78');
CREATE TABLE messages (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (session, number)
);
INSERT INTO messages VALUES(2,0,'{"format":"openai_chat","kind":"prompt","messages":[{"role":"user","content":"Ship it."}]}');
INSERT INTO messages VALUES(2,1,'{"format":"openai_chat","kind":"reply","messages":[{"role":"assistant","tool_calls":[{"id":"c1","function":{"name":"add","arguments":"{\"a\": 1, \"b\": 1}"},"type":"function"}]}],"calls":[["c1","add"]],"stop":"end"}');
INSERT INTO messages VALUES(2,2,'{"format":"openai_chat","kind":"results","messages":[{"role":"tool","tool_call_id":"c1","content":"2"}]}');
INSERT INTO messages VALUES(2,3,'{"format":"openai_chat","kind":"reply","messages":[{"role":"assistant","tool_calls":[{"id":"c1","function":{"name":"task","arguments":"{\"agent\": \"helper\", \"prompt\": \"Deploy.\"}"},"type":"function"}]}],"calls":[["c1","task"]],"stop":"end"}');
INSERT INTO messages VALUES(3,0,'{"format":"openai_chat","kind":"prompt","messages":[{"role":"user","content":"Deploy."}]}');
INSERT INTO messages VALUES(3,1,'{"format":"openai_chat","kind":"reply","messages":[{"role":"assistant","content":"Checking first.","tool_calls":[{"id":"k1","function":{"name":"add","arguments":"{\"a\": 2, \"b\": 2}"},"type":"function"}]}],"calls":[["k1","add"]],"stop":"end"}');
INSERT INTO messages VALUES(3,2,'{"format":"openai_chat","kind":"results","messages":[{"role":"tool","tool_call_id":"k1","content":"4"}]}');
INSERT INTO messages VALUES(3,3,'{"format":"openai_chat","kind":"reply","messages":[{"role":"assistant","tool_calls":[{"id":"k2","function":{"name":"deploy","arguments":"{\"target\": \"staging\"}"},"type":"function"},{"id":"k3","function":{"name":"add","arguments":"{\"a\": 0, \"b\": 0}"},"type":"function"}]}],"calls":[["k2","deploy"],["k3","add"]],"stop":"end"}');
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
INSERT INTO calls VALUES(1,0,NULL,NULL,0,1798884726.4818992614,1798884726.4820697307,'ok','{"id":"c1","name":"chart","kind":"tool","arguments":null}',NULL,'{"text":"drawing\n\nResult:\nA chart.\n\nWarning: no legend\nWarning: Still running: a preview server\nThe call had started, and some of its work is still running and may yet take effect.","value":{"points":[1.5,null]},"elapsed":0.0,"output":"drawing\n","images":[{"media_type": "image/png", "data": "iVBORw=="}],"warnings":["no legend","Still running: a preview server"],"still_running":true,"metadata":{"unit":"°C"}}');
INSERT INTO calls VALUES(1,1,1,0,0,1798884726.4872450827,1798884726.4873430728,'ok','{"id":"c1.1","name":"add","kind":"tool","arguments":{"a":1,"b":2}}',NULL,'{"text":"3","value":3,"elapsed":0.0}');
INSERT INTO calls VALUES(1,2,NULL,NULL,0,1798884726.5152449608,1798884726.5153365135,'failed','{"id":"c2","name":"parse","kind":"tool","arguments":null}',NULL,'{"text":"Bad input.","value":null,"elapsed":0.0,"error":{"kind":"syntax","message":"Bad input.","line":3}}');
INSERT INTO calls VALUES(1,3,NULL,NULL,0,1798884726.5336315632,1798884726.5337376594,'timeout','{"id":"c3","name":"wait","kind":"tool","arguments":null}',NULL,'{"text":"wait timed out after 5 s.\n\nThe call had started, so part of its work may be done.\nDo not repeat the same call: try a different way, such as a smaller piece of work.","value":null,"elapsed":5.0,"error":{"kind":"timeout","message":"wait timed out after 5 s.","line":null},"metadata":{"timeout":true}}');
INSERT INTO calls VALUES(1,4,NULL,NULL,0,1798884726.5417349337,NULL,'failed','{"id":"c4","name":"add","kind":"tool","arguments":"{\"a\":"}',NULL,'{"text":"Invalid arguments for add: the arguments are not valid JSON (EOF while parsing a value at line 1 column 5)\n\nThe call never started: nothing ran.","value":null,"elapsed":0.0,"error":{"kind":"invalid_input","message":"Invalid arguments for add: the arguments are not valid JSON (EOF while parsing a value at line 1 column 5)","line":null},"started":false}');
INSERT INTO calls VALUES(2,0,NULL,NULL,2,1798884726.5779571533,1798884726.5780603885,'ok','{"id":"c1","name":"add","kind":"tool","arguments":"{\"a\": 1, \"b\": 1}"}',NULL,'{"text":"2","value":2,"elapsed":0.0}');
INSERT INTO calls VALUES(2,1,NULL,NULL,4,1798884726.618004322,1798884726.6180922984,NULL,'{"id":"c1","name":"task","kind":"task","arguments":"{\"agent\": \"helper\", \"prompt\": \"Deploy.\"}"}','{"output":"Checking first.\n","notes":["To continue this task, call task with task_id=\"helper-dfce4bc1dffe\"."],"sessions":["crashed/helper-dfce4bc1dffe"]}',NULL);
INSERT INTO calls VALUES(3,0,2,1,2,1798884726.6457941531,1798884726.6458549499,'ok','{"id":"k1","name":"add","kind":"tool","arguments":"{\"a\": 2, \"b\": 2}"}',NULL,'{"text":"4","value":4,"elapsed":0.0}');
INSERT INTO calls VALUES(3,1,2,1,4,1798884726.6652271747,1798884726.6653149128,NULL,'{"id":"k2","name":"deploy","kind":"tool","arguments":"{\"target\": \"staging\"}"}','{"output":"uploading\n","notes":[],"sessions":[]}',NULL);
INSERT INTO calls VALUES(3,2,2,1,4,1798884726.6652622222,NULL,NULL,'{"id":"k3","name":"add","kind":"tool","arguments":"{\"a\": 0, \"b\": 0}"}',NULL,NULL);
CREATE INDEX nested_calls ON calls (parent_session, parent_number)
    WHERE parent_session IS NOT NULL;
COMMIT;
