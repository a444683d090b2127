-- A dump of --storage in format 1. Every later release must open it: never edit it.
BEGIN TRANSACTION;
CREATE TABLE first_frames (
    id TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    pixels BLOB NOT NULL                    -- RGB bytes, row by row, at the plan's size
);
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    status TEXT NOT NULL DEFAULT 'queued',  -- or completed, or failed
    created_at REAL NOT NULL,
    completed_at REAL,
    starts INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0,      -- of the worker, while it ran this job
    fingerprint TEXT NOT NULL,
    format TEXT NOT NULL,
    error TEXT,                             -- JSON
    summary TEXT NOT NULL,                  -- JSON: the part of the job object that never changes
    plan TEXT NOT NULL                      -- JSON
);
INSERT INTO "jobs" VALUES('video_00000000000000000000000000000001','completed',1.79822537144868969914e+09,1.79822537194077920917e+09,1,0,'FINGERPRINT','mp4',NULL,'{"model": "pocket", "prompt": "a car", "seed": 1, "size": "96x64", "fps": 12.0, "seconds": "0.4167", "duration": null, "response_format": "file"}','{"output_type": "video", "prompt": "a car", "negative_prompt": "", "width": 96, "height": 64, "num_frames": 5, "requested_frames": 5, "frame_rate": 12.0, "num_inference_steps": 3, "guidance_scale": 2.0, "guidance_interval": [0.0, 1000.0], "flow_shift": 5.0, "seed": 1, "max_sequence_length": 4096, "use_duration_template": true, "use_resolution_template": true, "use_system_prompt": false, "use_guardrails": true, "prompt_text": "a car. The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "negative_text": "The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "image": null, "warnings": ["pocket was trained on 96x64 with 1 frame and 96x64 with 17 frames, so 96x64 with 5 frames may look wrong"], "guardrail": [{"stage": "blocklist", "lists": "default", "entries": 80, "sha256": "34869dc7a46ad7d8841e8e60d5ea2353c7090c8925c7724fec892e259085191b"}]}');
INSERT INTO "jobs" VALUES('video_00000000000000000000000000000002','failed',1798225371.48067,1.79822537198304891587e+09,1,0,'FINGERPRINT','mp4','{"code": "out_of_memory", "message": "out of memory: try a smaller size or fewer frames"}','{"model": "pocket", "prompt": "memory", "seed": 2, "size": "96x64", "fps": 12.0, "seconds": "0.4167", "duration": null, "response_format": "file"}','{"output_type": "video", "prompt": "memory", "negative_prompt": "", "width": 96, "height": 64, "num_frames": 5, "requested_frames": 5, "frame_rate": 12.0, "num_inference_steps": 3, "guidance_scale": 2.0, "guidance_interval": [0.0, 1000.0], "flow_shift": 5.0, "seed": 2, "max_sequence_length": 4096, "use_duration_template": true, "use_resolution_template": true, "use_system_prompt": false, "use_guardrails": true, "prompt_text": "memory. The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "negative_text": "The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "image": null, "warnings": ["pocket was trained on 96x64 with 1 frame and 96x64 with 17 frames, so 96x64 with 5 frames may look wrong"], "guardrail": [{"stage": "blocklist", "lists": "default", "entries": 80, "sha256": "34869dc7a46ad7d8841e8e60d5ea2353c7090c8925c7724fec892e259085191b"}]}');
INSERT INTO "jobs" VALUES('video_00000000000000000000000000000003','queued',1.79822537304236674312e+09,NULL,1,0,'FINGERPRINT','safetensors',NULL,'{"model": "pocket", "prompt": "a robot", "seed": 3, "size": "96x64", "fps": 12.0, "seconds": "0.4167", "duration": null, "response_format": "file"}','{"output_type": "video", "prompt": "a robot", "negative_prompt": "", "width": 96, "height": 64, "num_frames": 5, "requested_frames": 5, "frame_rate": 12.0, "num_inference_steps": 50, "guidance_scale": 2.0, "guidance_interval": [0.0, 1000.0], "flow_shift": 5.0, "seed": 3, "max_sequence_length": 4096, "use_duration_template": true, "use_resolution_template": true, "use_system_prompt": false, "use_guardrails": true, "prompt_text": "a robot. The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "negative_text": "The video is 0.4 seconds long and is of 12 FPS. This video is of 64x96 resolution.", "image": null, "warnings": ["pocket was trained on 96x64 with 1 frame and 96x64 with 17 frames, so 96x64 with 5 frames may look wrong"], "guardrail": [{"stage": "blocklist", "lists": "default", "entries": 80, "sha256": "34869dc7a46ad7d8841e8e60d5ea2353c7090c8925c7724fec892e259085191b"}]}');
CREATE TABLE results (
    receipt_id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,                    -- the id of a job, or of a synchronous request
    position INTEGER NOT NULL,
    created_at REAL NOT NULL,
    file TEXT,                              -- its name in files/, unless it left in the reply
    receipt TEXT NOT NULL                   -- JSON
);
INSERT INTO "results" VALUES('receipt_c667b2bd99654e52b458e2c634be3dba','video_00000000000000000000000000000001',0,1.79822537194098234182e+09,'video_00000000000000000000000000000001_0.mp4','{"format": 1, "id": "receipt_c667b2bd99654e52b458e2c634be3dba", "created": 1798225371, "visualgen": "0.1.0", "model": {"name": "pocket", "revision": "01fcb62296f082f6", "fingerprint": "FINGERPRINT", "distilled": false}, "request": {"task": "text-to-video", "output_type": "video", "prompt": "a car", "negative_prompt": "", "width": 96, "height": 64, "num_frames": 5, "requested_frames": 5, "frame_rate": 12.0, "num_inference_steps": 3, "guidance_scale": 2.0, "guidance_interval": [0.0, 1000.0], "flow_shift": 5.0, "seed": 1, "max_sequence_length": 4096, "use_duration_template": true, "use_resolution_template": true, "use_system_prompt": false, "use_guardrails": true}, "input_image": null, "prompt": null, "runtime": null, "kernels": null, "guardrail": [{"stage": "blocklist", "lists": "default", "entries": 80, "sha256": "34869dc7a46ad7d8841e8e60d5ea2353c7090c8925c7724fec892e259085191b"}], "flags": null, "warnings": ["pocket was trained on 96x64 with 1 frame and 96x64 with 17 frames, so 96x64 with 5 frames may look wrong"], "seconds": {}}');
CREATE INDEX jobs_by_age ON jobs (completed_at);
CREATE INDEX results_by_owner ON results (owner);
CREATE INDEX results_by_age ON results (created_at);
COMMIT;
PRAGMA user_version = 1;
