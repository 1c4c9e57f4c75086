SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.audit (
    id text NOT NULL,
    principal text NOT NULL,
    user_name text NOT NULL,
    worker_id text NOT NULL,
    size bigint NOT NULL,
    entry bytea NOT NULL,
    details bytea
);
CREATE TABLE public.deliveries (
    operation_id text NOT NULL,
    delivery bytea NOT NULL
);
CREATE TABLE public.enrolments (
    worker_id text NOT NULL,
    contract bytea NOT NULL,
    public_key bytea NOT NULL,
    tenant text NOT NULL,
    expires_at double precision NOT NULL,
    revoked boolean NOT NULL
);
CREATE TABLE public.format (
    version integer NOT NULL
);
CREATE TABLE public.gateways (
    id text NOT NULL,
    seen_at double precision NOT NULL,
    url text
);
CREATE TABLE public.job_cursors (
    operation_id text NOT NULL,
    "position" bigint NOT NULL
);
CREATE TABLE public.operations (
    id text NOT NULL,
    worker_id text NOT NULL,
    principal text NOT NULL,
    idempotency_key text,
    fingerprint text NOT NULL,
    via text NOT NULL,
    name text NOT NULL,
    summary text NOT NULL,
    workspace_id text NOT NULL,
    instance text NOT NULL,
    worktree text NOT NULL,
    pool text NOT NULL,
    timeout_ms bigint NOT NULL,
    durable boolean NOT NULL,
    tether text,
    created_at double precision NOT NULL,
    queue_deadline double precision NOT NULL,
    retry_deadline double precision NOT NULL,
    status text NOT NULL,
    attempt bigint NOT NULL,
    incarnation text,
    dispatched_at double precision,
    started_at double precision,
    finished_at double precision,
    cancel_requested boolean NOT NULL,
    ending text,
    output_end bigint NOT NULL,
    output_kept bigint NOT NULL,
    error bytea,
    result bytea,
    work bytea,
    by_owner boolean DEFAULT false NOT NULL,
    changes bytea,
    user_name text DEFAULT ''::text NOT NULL,
    audited_status text DEFAULT ''::text NOT NULL,
    audit_details bytea,
    is_wait_extensible boolean DEFAULT false NOT NULL
);
ALTER TABLE ONLY public.operations ALTER COLUMN result SET STORAGE EXTERNAL;
ALTER TABLE ONLY public.operations ALTER COLUMN work SET STORAGE EXTERNAL;
CREATE TABLE public.output (
    operation_id text NOT NULL,
    "position" bigint NOT NULL,
    size bigint NOT NULL,
    stream integer NOT NULL,
    data bytea NOT NULL
);
ALTER TABLE ONLY public.output ALTER COLUMN data SET STORAGE EXTERNAL;
CREATE TABLE public.pairings (
    worker_id text NOT NULL,
    code_hash text NOT NULL,
    tenant text,
    expires_at double precision NOT NULL
);
CREATE TABLE public.program_requests (
    id text NOT NULL,
    principal text NOT NULL,
    operation_id text,
    cancelled boolean DEFAULT false NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.rounds (
    operation_id text NOT NULL,
    number bigint NOT NULL,
    asked_at double precision NOT NULL,
    digest text,
    calls bytea NOT NULL,
    reply bytea
);
CREATE TABLE public.tokens (
    id text NOT NULL,
    name text NOT NULL,
    worker_id text NOT NULL,
    owner boolean NOT NULL,
    created_at double precision NOT NULL,
    hash text NOT NULL,
    user_name text,
    read_only boolean DEFAULT false NOT NULL,
    expires_at double precision,
    last_used_at double precision
);
CREATE TABLE public.upload_pieces (
    upload_id text NOT NULL,
    "position" bigint NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.uploads (
    id text NOT NULL,
    session_id text NOT NULL,
    principal text NOT NULL,
    tenant text,
    name text,
    size bigint NOT NULL,
    sha256 text,
    created_at double precision NOT NULL
);
CREATE TABLE public.workers (
    id text NOT NULL,
    public_key bytea,
    tenant text,
    holder text,
    epoch bigint DEFAULT 0 NOT NULL,
    away_since double precision,
    incarnation text,
    offer bytea,
    owner_changed_at double precision DEFAULT 0 NOT NULL
);
INSERT INTO public.audit VALUES ('66470cf327327d7d08969c8487c99', '', '', 'local', 449, '\x7b2274696d65223a22323032372d30312d30375430313a33323a31352e3536383637395a222c226576656e74223a2270616972696e675f63726561746564222c22776f726b65724964223a226c6f63616c222c226163746f72223a2261646d696e227d', NULL);
INSERT INTO public.audit VALUES ('66470cf3845200df4c3cfb63dd91e', '', '', 'local', 459, '\x7b2274696d65223a22323032372d30312d30375430313a33323a31352e3935303131325a222c226576656e74223a22776f726b65725f706169726564222c22776f726b65724964223a226c6f63616c222c2272656d6f746541646472657373223a223132372e302e302e31227d', NULL);
INSERT INTO public.format VALUES (6);
INSERT INTO public.gateways VALUES ('gw_c7dba0ce53977f0f_64b0cdb8', 1799285539.6103642, 'http://127.0.0.1:46197/v1');
INSERT INTO public.operations VALUES ('op_66470cf684b4c82bfeaa7f1cc71f4', 'local', 'owner:local', 'finished', 'f125487e558375c28b4ce14e2bd1604daabece4383b89d9b6649d55dc1f023f5', 'execute', 'execute_command', 'echo finished', 'repo', '', '', 'command', 30000, true, NULL, 1799285539.0974207, 1799285569.0974207, 1799285584.0974207, 'completed', 1, '294d5178bb53539b2f3fc7fd66405bda', 1799285539.1104636, 1799285540.0887856, 1799285540.1068614, false, 'ok', 9, 9, NULL, '\x7b226f7065726174696f6e223a22657865637574655f636f6d6d616e64222c2270726f746f636f6c56657273696f6e223a312c22776f726b73706163654964223a227265706f222c2265786974436f6465223a302c227374646f7574223a2266696e69736865645c6e222c22737464657272223a22222c227472756e6361746564223a66616c73652c2274696d65644f7574223a66616c73657d', NULL, true, NULL, '', '', '\x7b22636f6d6d616e64223a226563686f2066696e6973686564227d', true);
INSERT INTO public.operations VALUES ('op_66470cf7b49dac3d63f1f1ad90542', 'local', 'owner:local', NULL, '4231154411', 'execute', 'execute_command', 'echo unreported >> runs; echo before; until [ -e unreported.go ]; do sleep 0.05; done; echo after; touch unreported.done', 'repo', '', '', 'command', 120000, true, NULL, 1799285540.3422341, 1799289140.3422341, 'Infinity', 'running', 1, '294d5178bb53539b2f3fc7fd66405bda', 1799285540.3495283, 1799285540.3896685, NULL, false, NULL, 0, 0, NULL, NULL, '\x7b226f7065726174696f6e223a22657865637574655f636f6d6d616e64222c2270726f746f636f6c56657273696f6e223a312c22776f726b73706163654964223a227265706f222c22636f6d6d616e64223a226563686f20756e7265706f72746564203e3e2072756e733b206563686f206265666f72653b20756e74696c205b202d6520756e7265706f727465642e676f205d3b20646f20736c65657020302e30353b20646f6e653b206563686f2061667465723b20746f75636820756e7265706f727465642e646f6e65222c2274696d656f75744d73223a3132303030302c226177616974526561646572223a747275657d', true, NULL, '', '', '\x7b22636f6d6d616e64223a226563686f20756e7265706f72746564203e3e2072756e733b206563686f206265666f72653b20756e74696c205b202d6520756e7265706f727465642e676f205d3b20646f20736c65657020302e30353b20646f6e653b206563686f2061667465723b20746f75636820756e7265706f727465642e646f6e65227d', false);
INSERT INTO public.output VALUES ('op_66470cf684b4c82bfeaa7f1cc71f4', 0, 9, 1, '\x66696e69736865640a');
INSERT INTO public.output VALUES ('op_66470cf7b49dac3d63f1f1ad90542', 0, 7, 1, '\x6265666f72650a');
INSERT INTO public.workers VALUES ('local', '\xcaefc72d3415990195fed24ef4dde3052a53371b284bc26fdc6b49679e8c8ef4', NULL, 'gw_c7dba0ce53977f0f_64b0cdb8', 2, NULL, '294d5178bb53539b2f3fc7fd66405bda', '\x7b22776f726b737061636573223a5b7b226964223a227265706f222c226e616d65223a227265706f222c22696e737472756374696f6e73223a6e756c6c2c22636f6e766572736174696f6e5f776f726b7472656573223a66616c73652c226c616e6573223a66616c73652c22726f6f74223a222f746d702f746d703262307362736b782f7265706f227d5d2c22736c6f7473223a342c2264657461636865645f736c6f7473223a31362c22777269746573223a747275652c22636f6d6d616e6473223a747275652c2273616e64626f78223a22627562626c6577726170222c226665617475726573223a5b22636f6d6d616e645f696f222c22656e7669726f6e6d656e745f616374696f6e73222c22686973746f7279222c22706f727473222c227365617263685f6f7074696f6e73222c2273747265616d73222c227472616e7366657273225d2c226d616368696e65223a7b2276657273696f6e223a22302e312e30222c22686f73746e616d65223a22766d222c2273797374656d223a224c696e757820372e332e302d66632d76373933207838365f3634227d7d', 0);
ALTER TABLE ONLY public.audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (operation_id);
ALTER TABLE ONLY public.enrolments
    ADD CONSTRAINT enrolments_pkey PRIMARY KEY (worker_id);
ALTER TABLE ONLY public.gateways
    ADD CONSTRAINT gateways_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.job_cursors
    ADD CONSTRAINT job_cursors_pkey PRIMARY KEY (operation_id);
ALTER TABLE ONLY public.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.output
    ADD CONSTRAINT output_pkey PRIMARY KEY (operation_id, "position");
ALTER TABLE ONLY public.pairings
    ADD CONSTRAINT pairings_pkey PRIMARY KEY (code_hash);
ALTER TABLE ONLY public.program_requests
    ADD CONSTRAINT program_requests_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.rounds
    ADD CONSTRAINT rounds_pkey PRIMARY KEY (operation_id, number);
ALTER TABLE ONLY public.tokens
    ADD CONSTRAINT tokens_hash_key UNIQUE (hash);
ALTER TABLE ONLY public.tokens
    ADD CONSTRAINT tokens_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.upload_pieces
    ADD CONSTRAINT upload_pieces_pkey PRIMARY KEY (upload_id, "position");
ALTER TABLE ONLY public.uploads
    ADD CONSTRAINT uploads_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX audit_by_principal ON public.audit USING btree (principal, id);
CREATE INDEX audit_by_user ON public.audit USING btree (user_name, id);
CREATE INDEX audit_by_worker ON public.audit USING btree (worker_id, id);
CREATE UNIQUE INDEX operations_by_key ON public.operations USING btree (principal, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX operations_by_principal ON public.operations USING btree (principal, id);
CREATE INDEX operations_by_worker ON public.operations USING btree (worker_id, id);
CREATE INDEX operations_unaudited ON public.operations USING btree (finished_at) WHERE ((finished_at IS NOT NULL) AND (audited_status <> status));
CREATE INDEX operations_unfinished ON public.operations USING btree (worker_id, id) WHERE (finished_at IS NULL);
CREATE INDEX operations_with_output ON public.operations USING btree (finished_at, output_kept) WHERE (output_kept > 0);
CREATE INDEX tokens_by_user ON public.tokens USING btree (user_name);
CREATE INDEX uploads_by_principal ON public.uploads USING btree (principal, created_at, size);
CREATE INDEX uploads_by_session ON public.uploads USING btree (session_id);
