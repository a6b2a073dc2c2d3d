-- Written through the first release's PostgresStore, then pg_dump --inserts, less its settings and schema name.
CREATE TABLE agentloop_conversations (
    key bytea NOT NULL,
    tenant text NOT NULL,
    id text NOT NULL,
    written double precision,
    token text,
    expires double precision NOT NULL
);
CREATE TABLE agentloop_format (
    version integer NOT NULL
);
CREATE TABLE agentloop_records (
    key bytea NOT NULL,
    "position" integer NOT NULL,
    record text NOT NULL
);
INSERT INTO agentloop_conversations VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 'acme', 'done\x00', 1798227981.317035, NULL, 0);
INSERT INTO agentloop_conversations VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', '', 'waiting', 1798227981.756909, NULL, 0);
INSERT INTO agentloop_conversations VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', '', 'stopped', 1798227981.788795, NULL, 0);
INSERT INTO agentloop_format VALUES (1);
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 0, '{"v":1,"message":{"role":"user","content":["NUL \u0000 and \ud800",{"type":"document","data":"YSxi","media_type":"text/csv","name":"a.csv"}]}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 1, '{"v":1,"run":{"id":"40bb3d7924f690f5","steps":0,"usage":{"model_calls":0,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.0,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 2, '{"v":1,"message":{"role":"assistant","text":"Looking.","tool_calls":[{"id":"c0","name":"look","arguments":{},"provider_id":"toolu_1"}],"thinking":"Hm.","state":{"provider":"anthropic","model":"m","data":{"signature":"abc"}}}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 3, '{"v":1,"run":{"id":"40bb3d7924f690f5","steps":1,"usage":{"model_calls":1,"input_tokens":6,"output_tokens":4,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":0.5},"seconds":0.004,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 4, '{"v":1,"result":{"tool_call_id":"c0","tool":"look","content":["A",{"type":"image","data":"R0lGODlh","media_type":"image/gif"}],"is_error":false}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 5, '{"v":1,"run":{"id":"40bb3d7924f690f5","steps":1,"usage":{"model_calls":1,"input_tokens":6,"output_tokens":4,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":0.5},"seconds":0.006,"prompted":true,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 6, '{"v":1,"message":{"role":"assistant","text":"Done."}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 7, '{"v":1,"run":{"id":"40bb3d7924f690f5","steps":2,"usage":{"model_calls":2,"input_tokens":18,"output_tokens":6,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":1.0},"seconds":0.007,"prompted":true,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x4aca39426bdc0646e9445b119016c4b44ae75533eac02b906bedf6ffe50f13e3', 8, '{"v":1,"run":{"id":"40bb3d7924f690f5","steps":2,"usage":{"model_calls":2,"input_tokens":18,"output_tokens":6,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":1.0},"seconds":0.008,"prompted":true,"called_tools":true,"ended":true,"stop_reason":"completed","error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 0, '{"v":1,"message":{"role":"user","content":"Pay"}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 1, '{"v":1,"run":{"id":"938a7d351b0e85b8","steps":0,"usage":{"model_calls":0,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.0,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 2, '{"v":1,"message":{"role":"assistant","text":"","tool_calls":[{"id":"c1","name":"pay","arguments":{"dollars":5},"needs_approval":true}]}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 3, '{"v":1,"run":{"id":"938a7d351b0e85b8","steps":1,"usage":{"model_calls":1,"input_tokens":1,"output_tokens":5,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.001,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 4, '{"v":1,"run":{"id":"938a7d351b0e85b8","steps":1,"usage":{"model_calls":1,"input_tokens":1,"output_tokens":5,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.002,"prompted":true,"called_tools":true,"ended":true,"stop_reason":"awaiting_approval","error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 5, '{"v":1,"approved":"c1"}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 6, '{"v":1,"run":{"id":"af4a4ec269264cc7","steps":0,"usage":{"model_calls":0,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.0,"prompted":false,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 7, '{"v":1,"result":{"tool_call_id":"c1","tool":"pay","content":"paid 5","is_error":false}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 8, '{"v":1,"run":{"id":"af4a4ec269264cc7","steps":0,"usage":{"model_calls":0,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.001,"prompted":false,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 9, '{"v":1,"message":{"role":"assistant","text":"","tool_calls":[{"id":"c2","name":"pay","arguments":{"dollars":7},"needs_approval":true}]}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 10, '{"v":1,"run":{"id":"af4a4ec269264cc7","steps":1,"usage":{"model_calls":1,"input_tokens":7,"output_tokens":5,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.003,"prompted":false,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\xe79fc283e6382762dde12cfdcf0f307d5bef711ac4d9b5d274e6054b9cb0fda9', 11, '{"v":1,"run":{"id":"af4a4ec269264cc7","steps":1,"usage":{"model_calls":1,"input_tokens":7,"output_tokens":5,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.003,"prompted":false,"called_tools":true,"ended":true,"stop_reason":"awaiting_approval","error":null}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 0, '{"v":1,"message":{"role":"user","content":"Go"}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 1, '{"v":1,"run":{"id":"9d09f9a6d4f7527d","steps":0,"usage":{"model_calls":0,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.0,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 2, '{"v":1,"message":{"role":"assistant","text":"","tool_calls":[{"id":"call_b787c11dacb7d357a6c4da49","name":"fail","arguments":{}}]}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 3, '{"v":1,"run":{"id":"9d09f9a6d4f7527d","steps":1,"usage":{"model_calls":1,"input_tokens":1,"output_tokens":2,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.001,"prompted":true,"called_tools":false,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 4, '{"v":1,"result":{"tool_call_id":"call_b787c11dacb7d357a6c4da49","tool":"fail","content":"UnfixableError: revoked","is_error":true,"error_type":"UnfixableError","severity":"unfixable"}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 5, '{"v":1,"run":{"id":"9d09f9a6d4f7527d","steps":1,"usage":{"model_calls":1,"input_tokens":1,"output_tokens":2,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.017,"prompted":true,"called_tools":true,"ended":false,"stop_reason":null,"error":null}}');
INSERT INTO agentloop_records VALUES ('\x7177e885dcc02bd9090ab896d3d78bd502da61385d47fe1d23b4b7aa52072b29', 6, '{"v":1,"run":{"id":"9d09f9a6d4f7527d","steps":1,"usage":{"model_calls":1,"input_tokens":1,"output_tokens":2,"cached_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"cost":null},"seconds":0.019,"prompted":true,"called_tools":true,"ended":true,"stop_reason":"unfixable_error","error":{"tool":"fail","error_type":"UnfixableError","message":"UnfixableError: revoked","severity":"unfixable","rule":"the tool raised an UnfixableError","retry_after":null,"advice":"For another verdict, call errors.register(''UnfixableError'', Severity.FIXABLE, tool=''fail'') on the agent''s ErrorRegistry."}}}');
ALTER TABLE ONLY agentloop_conversations
    ADD CONSTRAINT agentloop_conversations_pkey PRIMARY KEY (key);
ALTER TABLE ONLY agentloop_format
    ADD CONSTRAINT agentloop_format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY agentloop_records
    ADD CONSTRAINT agentloop_records_pkey PRIMARY KEY (key, "position");
CREATE INDEX agentloop_conversations_tenant ON agentloop_conversations USING btree (tenant);
ALTER TABLE ONLY agentloop_records
    ADD CONSTRAINT agentloop_records_key_fkey FOREIGN KEY (key) REFERENCES agentloop_conversations(key) ON DELETE CASCADE;
