"""All that only a GPU can show, in one command of under 10 minutes. docs/internals/gpu-tests.md describes it."""
