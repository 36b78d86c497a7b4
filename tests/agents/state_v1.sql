-- A database of revision 1: a finished workflow, an open one, and one whose worker died in mid-call.
BEGIN TRANSACTION;
CREATE TABLE actions (
	number INTEGER NOT NULL,
	id TEXT NOT NULL,
	workflow_id TEXT NOT NULL,
	idempotency_key TEXT,
	tool TEXT NOT NULL,
	arguments JSON NOT NULL,
	status TEXT NOT NULL,
	claimed_at BIGINT,
	reason TEXT,
	result JSON,
	decided_by TEXT,
	PRIMARY KEY (number),
	CONSTRAINT actions_id UNIQUE (id),
	CONSTRAINT actions_idempotency_key UNIQUE (workflow_id, idempotency_key),
	FOREIGN KEY(workflow_id) REFERENCES workflows (id)
);
INSERT INTO "actions" VALUES(1,'act_0985e575c2270a819d789917','wf_f2c299088928822e2e0c0982',NULL,'shop.list_orders','{"customer": "ann"}','executed',1798280009,NULL,'{"orders": [{"id": "ann-1"}, {"id": "ann-2"}]}','oracle');
INSERT INTO "actions" VALUES(2,'act_27ae572f05cca9f2f353ca31','wf_f2c299088928822e2e0c0982',NULL,'shop.refund','{"order_id": "ann-2", "amount": 5}','executed',1798280009,NULL,'{"result": "refunded"}','oracle');
INSERT INTO "actions" VALUES(3,'act_14b3aeec89f69516176cc25b','wf_ac7a09f590352c85edacc490',NULL,'shop.list_orders','{"customer": "ann"}','executed',1798280009,NULL,'{"orders": [{"id": "ann-1"}, {"id": "ann-2"}]}','oracle');
INSERT INTO "actions" VALUES(4,'act_6bc4d606b1407ebe3e4768f5','wf_ac7a09f590352c85edacc490',NULL,'shop.refund','{"order_id": "ann-1", "amount": 1}','executed',1798280009,NULL,'{"result": "refunded"}','oracle');
INSERT INTO "actions" VALUES(5,'act_b94686d775291b0228918776','wf_c6259ba07d222765a0c723a2',NULL,'shop.misbehave','{"how": "wait"}','pending',1798280009,NULL,NULL,NULL);
INSERT INTO "actions" VALUES(6,'act_e99d56ea6da9e7787d46efcd','wf_c6259ba07d222765a0c723a2',NULL,'shop.misbehave','{"how": "later"}','pending',NULL,NULL,NULL,NULL);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE workflow_events (
	workflow_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	type TEXT NOT NULL,
	data JSON NOT NULL,
	PRIMARY KEY (workflow_id, number),
	FOREIGN KEY(workflow_id) REFERENCES workflows (id)
);
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',1,'status','{"status": "queued", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',2,'status','{"status": "running", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',3,'step','{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "supervisor", "replica": "scripted", "output": "{\"read\": [\"shop.list_orders\"], \"act\": [\"shop.refund\"]}"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',4,'step','{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "researcher", "replica": "scripted", "output": "{\"customer\": \"ann\"}"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',5,'action','{"id": "act_0985e575c2270a819d789917", "tool": "shop.list_orders", "arguments": {"customer": "ann"}, "digest": "c76ac63043f978ed228e25471a64c6ee2ee9e49c1de006d1fb61f3d1a99342fe", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',6,'action','{"id": "act_0985e575c2270a819d789917", "tool": "shop.list_orders", "arguments": {"customer": "ann"}, "digest": "c76ac63043f978ed228e25471a64c6ee2ee9e49c1de006d1fb61f3d1a99342fe", "status": "executed", "reason": null, "result": {"orders": [{"id": "ann-1"}, {"id": "ann-2"}]}, "decided_by": "oracle"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',7,'step','{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "researcher", "replica": "scripted", "output": "{\"order_id\": \"ann-2\", \"amount\": 5}"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',8,'step','{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "validator", "replica": "scripted", "output": "{\"agrees\": true}"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',9,'action','{"id": "act_27ae572f05cca9f2f353ca31", "tool": "shop.refund", "arguments": {"order_id": "ann-2", "amount": 5}, "digest": "d63fe144f4702eec39d6ad6c32db48fb1fac20d411ba9095bb1fb2f007f5c14d", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',10,'action','{"id": "act_27ae572f05cca9f2f353ca31", "tool": "shop.refund", "arguments": {"order_id": "ann-2", "amount": 5}, "digest": "d63fe144f4702eec39d6ad6c32db48fb1fac20d411ba9095bb1fb2f007f5c14d", "status": "executed", "reason": null, "result": {"result": "refunded"}, "decided_by": "oracle"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',11,'step','{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "executor", "replica": "scripted", "output": "{\"report\": \"Refunded.\"}"}');
INSERT INTO "workflow_events" VALUES('wf_f2c299088928822e2e0c0982',12,'status','{"status": "succeeded", "result": "Refunded.", "error": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',1,'status','{"status": "queued", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',2,'action','{"id": "act_14b3aeec89f69516176cc25b", "tool": "shop.list_orders", "arguments": {"customer": "ann"}, "digest": "c76ac63043f978ed228e25471a64c6ee2ee9e49c1de006d1fb61f3d1a99342fe", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',3,'status','{"status": "running", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',4,'action','{"id": "act_14b3aeec89f69516176cc25b", "tool": "shop.list_orders", "arguments": {"customer": "ann"}, "digest": "c76ac63043f978ed228e25471a64c6ee2ee9e49c1de006d1fb61f3d1a99342fe", "status": "executed", "reason": null, "result": {"orders": [{"id": "ann-1"}, {"id": "ann-2"}]}, "decided_by": "oracle"}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',5,'action','{"id": "act_6bc4d606b1407ebe3e4768f5", "tool": "shop.refund", "arguments": {"order_id": "ann-1", "amount": 1}, "digest": "082b87a7e7146d21a24829b3900f48e68b808d0e8522aafb2cad43022f617086", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',6,'action','{"id": "act_6bc4d606b1407ebe3e4768f5", "tool": "shop.refund", "arguments": {"order_id": "ann-1", "amount": 1}, "digest": "082b87a7e7146d21a24829b3900f48e68b808d0e8522aafb2cad43022f617086", "status": "executed", "reason": null, "result": {"result": "refunded"}, "decided_by": "oracle"}');
INSERT INTO "workflow_events" VALUES('wf_c6259ba07d222765a0c723a2',1,'status','{"status": "queued", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_c6259ba07d222765a0c723a2',2,'action','{"id": "act_b94686d775291b0228918776", "tool": "shop.misbehave", "arguments": {"how": "wait"}, "digest": "5e7a713f8df3fb92cc1f8c5bfb5928781a6ac55c0832360747c459f252e2e53a", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_c6259ba07d222765a0c723a2',3,'action','{"id": "act_e99d56ea6da9e7787d46efcd", "tool": "shop.misbehave", "arguments": {"how": "later"}, "digest": "fb035fde19a6922d1e5733b8589d54a8e8ac042372452f0cd7911e2bbd926986", "status": "pending", "reason": null, "result": null, "decided_by": null}');
INSERT INTO "workflow_events" VALUES('wf_c6259ba07d222765a0c723a2',4,'status','{"status": "running", "result": null, "error": null}');
INSERT INTO "workflow_events" VALUES('wf_ac7a09f590352c85edacc490',7,'status','{"status": "waiting", "result": null, "error": null}');
CREATE TABLE workflows (
	number INTEGER NOT NULL,
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	key_name TEXT,
	idempotency_key TEXT,
	submission_digest TEXT NOT NULL,
	template TEXT NOT NULL,
	task TEXT NOT NULL,
	parameters JSON NOT NULL,
	subject TEXT,
	token TEXT NOT NULL,
	open BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	steps JSON NOT NULL,
	result TEXT,
	error TEXT,
	created_at BIGINT NOT NULL,
	updated_at BIGINT NOT NULL,
	PRIMARY KEY (number),
	CONSTRAINT workflows_id UNIQUE (id),
	CONSTRAINT workflows_idempotency_key UNIQUE (tenant, idempotency_key)
);
INSERT INTO "workflows" VALUES(1,'wf_f2c299088928822e2e0c0982','acme','app',NULL,'bbdc1933979a23a982ff3dfc39ade23e604b9efec68f3e6665b2f8ac0a68c10e','refund','Refund the last order.','{"customer": "ann"}',NULL,'eyJhbGciOiJFZERTQSIsInR5cCI6IkpXVCJ9.eyJhdWQiOiJtZW1wbGFuZTp0YXNrOjEiLCJleHAiOjE3OTgzNjY0MDgsInRlbmFudCI6ImFjbWUiLCJ3b3JrZmxvdyI6IndmX2YyYzI5OTA4ODkyODgyMmUyZTBjMDk4MiIsInNjb3BlIjoiZjA3ZjJlOTBiOGQ3YThkNzM1ZWRjYjlhMWY3NWYxNTFlZDM1NDM4YzQxZThlZjQ1ZTAxYTZiYTIxYmU5MTY4YSJ9.gfTh1TdiiRRta1mmrsaDpjrBDrMre_Ezj3BMdaWs5JFZz4N2B56elrgGiEm-1pC7X91VQ3nc8TYMA3dCQ6tGAA',0,'succeeded','[{"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "supervisor", "replica": "scripted", "output": "{\"read\": [\"shop.list_orders\"], \"act\": [\"shop.refund\"]}"}, {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "researcher", "replica": "scripted", "output": "{\"customer\": \"ann\"}"}, {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "researcher", "replica": "scripted", "output": "{\"order_id\": \"ann-2\", \"amount\": 5}"}, {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "validator", "replica": "scripted", "output": "{\"agrees\": true}"}, {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 64, "role": "executor", "replica": "scripted", "output": "{\"report\": \"Refunded.\"}"}]','Refunded.',NULL,1798280008,1798280009);
INSERT INTO "workflows" VALUES(2,'wf_ac7a09f590352c85edacc490','acme','app',NULL,'0ca2685171e63ebdecffb78f8ae187ac250bba52e7fc5f09fa199043d4b49275','refund','','{"customer": "ann"}',NULL,'eyJhbGciOiJFZERTQSIsInR5cCI6IkpXVCJ9.eyJhdWQiOiJtZW1wbGFuZTp0YXNrOjEiLCJleHAiOjE3OTgzNjY0MDksInRlbmFudCI6ImFjbWUiLCJ3b3JrZmxvdyI6IndmX2FjN2EwOWY1OTAzNTJjODVlZGFjYzQ5MCIsInNjb3BlIjoiZjA3ZjJlOTBiOGQ3YThkNzM1ZWRjYjlhMWY3NWYxNTFlZDM1NDM4YzQxZThlZjQ1ZTAxYTZiYTIxYmU5MTY4YSJ9.c4eXSZdaKdzXfp978W0eEFEJK_5y1oMqLx0geNBEr7lzJCdMxmXw_pH_m2tE1Xq6kjfbAJ0mWxKzmqdI9nI8Cw',1,'waiting','[]',NULL,NULL,1798280009,1798280009);
INSERT INTO "workflows" VALUES(3,'wf_c6259ba07d222765a0c723a2','acme','app',NULL,'90e62b5296a09fe123ad40a9968d61b3df0a463d5c52774ade3b9b39dacffca0','refund','','{"customer": "ann"}',NULL,'eyJhbGciOiJFZERTQSIsInR5cCI6IkpXVCJ9.eyJhdWQiOiJtZW1wbGFuZTp0YXNrOjEiLCJleHAiOjE3OTgzNjY0MDksInRlbmFudCI6ImFjbWUiLCJ3b3JrZmxvdyI6IndmX2M2MjU5YmEwN2QyMjI3NjVhMGM3MjNhMiIsInNjb3BlIjoiZjA3ZjJlOTBiOGQ3YThkNzM1ZWRjYjlhMWY3NWYxNTFlZDM1NDM4YzQxZThlZjQ1ZTAxYTZiYTIxYmU5MTY4YSJ9.4Vvugbp6n51Mnd3n-iBMb0Y6ZwJwjVi-rp2iuV9ijlLyvlIFT_QgNcFAiF1-mUm09PrEEuua_M7iYtxPV798Bg',0,'running','[]',NULL,NULL,1798280009,1798280009);
CREATE INDEX workflows_by_status ON workflows (status, tenant);
CREATE INDEX workflows_by_tenant ON workflows (tenant, number);
COMMIT;
