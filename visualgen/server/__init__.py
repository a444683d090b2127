"""trtllm-serve's HTTP API. This process imports no torch: a worker process holds the model.

A request passes through app.py (who may call), routes.py, serving.py (read and check it), request_queue.py,
supervisor.py and worker.py. A job stops in jobs.py and storage.py on its way to the queue. run.py starts them all, and
shutdown.py ends them.
"""
